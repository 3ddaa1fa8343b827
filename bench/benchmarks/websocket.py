"""A WebSocket echo service, and a client for it. Neither parses frames, so both cost little.

Run as a program, it is the service, at the address and port given.
"""

import selectors
import socket
import sys
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

UPGRADE = b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
MESSAGE = b"\x82\xc0" + bytes(4 + 64)
"""One masked binary frame of 64 bytes."""


def round_trips(url: str, connections: int, seconds: float) -> int:
    """Keeps one message in flight on each connection, and counts those that come back."""
    parts = urlsplit(url)
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        peers = {}
        for _ in range(connections):
            peer = stack.enter_context(socket.create_connection((parts.hostname, parts.port), 10))
            peer.sendall(
                f"GET {parts.path} HTTP/1.1\r\nHost: {parts.netloc}\r\n".encode() + UPGRADE
            )
            if not (head := peer.recv(4096)).startswith(b"HTTP/1.1 101"):
                raise RuntimeError(f"the upgrade was refused: {head!r}")
            peers[selector.register(peer, selectors.EVENT_READ).fd] = peer
        for peer in peers.values():
            peer.sendall(MESSAGE)
        count, end = 0, time.monotonic() + seconds
        while time.monotonic() < end:
            for key, _ in selector.select(1):
                if peers[key.fd].recv(4096) != MESSAGE:
                    raise RuntimeError("a message did not come back whole")
                peers[key.fd].sendall(MESSAGE)
                count += 1
    return count


def serve(address: str, port: int) -> None:
    listener, selector = socket.create_server((address, port)), selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ, listener)
    while True:
        for key, _ in selector.select():
            peer = key.data
            if peer is listener:
                peer = listener.accept()[0]
                peer.recv(4096)
                peer.sendall(b"HTTP/1.1 101 Switching Protocols\r\n" + UPGRADE)
                selector.register(peer, selectors.EVENT_READ, peer)
            elif not _echo(peer):
                selector.unregister(peer)
                peer.close()


def _echo(peer: socket.socket) -> bool:
    try:
        return peer.send(peer.recv(4096)) > 0
    except ConnectionError:
        return False


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
