"""The cgroup beneath which one kubelet keeps its pods, under cgroup v1 or v2."""

import errno
import fcntl
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
PREFIX = "sandgate-lab-kubelet-"
UNIFIED = (ROOT / "cgroup.controllers").exists()
# Under cgroup v1, some hierarchies have several names.
HIERARCHIES = (
    [ROOT] if UNIFIED else sorted({path.parent.resolve() for path in ROOT.glob("*/cgroup.procs")})
)


class Cgroup:
    """Cgroups belong to no namespace. Each is locked while in use, so that those of a lab that was
    killed can be told apart, and removed by the next."""

    def __init__(self) -> None:
        self.name = PREFIX + secrets.token_hex(4)
        turn = _lock(HIERARCHIES[0], fcntl.LOCK_EX)
        try:
            for old in HIERARCHIES[0].glob(f"{PREFIX}*"):
                with suppress(BlockingIOError, FileNotFoundError):
                    os.close(_lock(old, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    _remove(old.name)
            for hierarchy in HIERARCHIES:
                _make(hierarchy / self.name)
            self._held = _lock(HIERARCHIES[0] / self.name, fcntl.LOCK_EX)
        finally:
            os.close(turn)

    def processes(self, pod_uid: str) -> list[int]:
        """Their pids in the lab, for all the pod's containers."""
        top = (ROOT if UNIFIED else ROOT / "pids") / self.name / "kubepods"
        pids: list[int] = []
        for quality in ["", "burstable", "besteffort"]:
            for container, _, _ in os.walk(top / quality / f"pod{pod_uid}"):
                with suppress(OSError):
                    pids += map(int, Path(container, "cgroup.procs").read_text().split())
        return pids

    def thaw(self) -> None:
        _thaw(self.name)

    def remove(self) -> None:
        _remove(self.name)
        os.close(self._held)


def _lock(directory: Path, how: int) -> int:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _make(path: Path) -> None:
    path.mkdir()
    if UNIFIED:
        controllers = (path / "cgroup.controllers").read_text().split()
        (path / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in controllers))
    elif (path.parent / "cpuset.mems").exists():
        for name in ["cpuset.cpus", "cpuset.mems"]:
            (path / name).write_text((path.parent / name).read_text())


def _thaw(name: str) -> None:
    """Under cgroup v1, a frozen process does not die."""
    for cgroup, _, _ in os.walk(ROOT / "freezer" / name):
        with suppress(OSError):
            Path(cgroup, "freezer.state").write_text("THAWED")


def _remove(name: str) -> None:
    _thaw(name)
    deadline = time.monotonic() + 60
    # The first hierarchy goes last, because leftovers are looked for there.
    for hierarchy in reversed(HIERARCHIES):
        for cgroup, _, _ in os.walk(hierarchy / name, topdown=False):
            while os.path.exists(cgroup):
                try:
                    os.rmdir(cgroup)
                except OSError as error:
                    if error.errno != errno.EBUSY or time.monotonic() > deadline:
                        raise
                    time.sleep(0.05)
