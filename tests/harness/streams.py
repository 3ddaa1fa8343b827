"""Responses that stay open until a test lets them end, and load that must never fail."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

FIRST, LAST = b"first\n", b"last\n"


class Paused:
    """Makes the origin's /paused send `FIRST`, and `LAST` only after `release`."""

    def __init__(self, origin):
        self.origin, self._released = origin, threading.Event()
        origin.routes["/paused"] = lambda exchange: exchange.stream(self._chunks())

    def open(self, connection):
        """Returns the response, with `FIRST` read."""
        connection.request("GET", "/paused")
        reply = connection.getresponse()
        assert reply.read(len(FIRST)) == FIRST
        return reply

    def release(self):
        self._released.set()

    def _chunks(self):
        yield FIRST
        self._released.wait(300)
        yield LAST


@contextmanager
def repeating(*steps):
    """Runs each step over and over during the block, and once more after it. None may fail."""
    done = threading.Event()

    def repeat(step):
        while not done.is_set():
            step()
        step()

    with ThreadPoolExecutor(len(steps)) as pool:
        running = [pool.submit(repeat, step) for step in steps]
        try:
            yield
        finally:
            done.set()
        for outcome in running:
            outcome.result()
