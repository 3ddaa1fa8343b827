"""Network namespaces, entered by one thread at a time."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

MARKER = "SANDGATE_LAB"
CURRENT = "/proc/thread-self/ns/net"
CLONE_NEWNET = 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)


def sh(*argv: str, stdin: str | None = None) -> str:
    """Runs a command in the calling thread's namespace, and returns its output."""
    done = subprocess.run(argv, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(argv)} failed: {done.stdout}{done.stderr}")
    return done.stdout


def ip(*commands: str) -> None:
    sh("ip", "-batch", "-", stdin="\n".join(commands))


class Namespace:
    def __init__(self, path: str = CURRENT) -> None:
        if MARKER not in os.environ:
            raise RuntimeError("this must run inside the lab: use `make test` or `python -m lab`")
        self._fd = os.open(path, os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    @classmethod
    def create(cls) -> Self:
        with _returning():
            _check(_libc.unshare(CLONE_NEWNET))
            ip("link set lo up")
            return cls()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets, threads and processes that start in the block stay in this namespace."""
        with _returning():
            _check(_libc.setns(self._fd, CLONE_NEWNET))
            yield

    def close(self) -> None:
        os.close(self._fd)


@contextmanager
def _returning() -> Iterator[None]:
    home = os.open(CURRENT, os.O_RDONLY)
    try:
        yield
    finally:
        _check(_libc.setns(home, CLONE_NEWNET))
        os.close(home)


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
