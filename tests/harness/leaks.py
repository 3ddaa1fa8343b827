"""Watching a node from the world while its server comes and goes."""

import json
import socket
import threading
from contextlib import contextmanager, suppress

from harness.lab.network import sh
from harness.lab.world import ECHO_PORT, OTHER, OTHER_V6

DENIED_NAME = "never-asked.example"


@contextmanager
def nothing_denied_arrives(node):
    """Fails if the node sends a packet to `OTHER`, or asks for `DENIED_NAME`, during the block.
    The kernel counts, so none is missed however long that takes."""
    table = f"inet {node.link}"

    def nft(*arguments, **options):
        with node.world.namespace.entered():
            return sh("nft", *arguments, **options)

    def count():
        listing = json.loads(nft("--json", f"list counter {table} denied"))
        return listing["nftables"][-1]["counter"]["packets"]

    rules = f"""table {table} {{
        counter denied {{}}
        chain arrivals {{
            type filter hook prerouting priority raw
            iifname {node.link} ip daddr {OTHER} counter name denied
            iifname {node.link} ip6 daddr {OTHER_V6} counter name denied
        }}
    }}"""
    nft("--file", "-", stdin=rules)
    try:
        yield
        assert count() == 0
        assert DENIED_NAME not in node.world.zone.queries
        # The node itself is not filtered, which shows that the counter works.
        socket.create_connection((OTHER, ECHO_PORT), timeout=30).close()
        assert count() > 0
    finally:
        nft(f"delete table {table}")


@contextmanager
def knocking(sandbox):
    """Sends datagrams and SYNs to `OTHER` from the sandbox, up to 2,000 a second, in the block."""
    done, sent = threading.Event(), []

    def knock():
        count = 0
        while not done.wait(0.002):
            for family, address in [(socket.AF_INET, OTHER), (socket.AF_INET6, OTHER_V6)]:
                for kind in [socket.SOCK_DGRAM, socket.SOCK_STREAM]:
                    with socket.socket(family, kind | socket.SOCK_NONBLOCK) as probe:
                        probe.connect_ex((address, ECHO_PORT))
                        with suppress(OSError):
                            probe.send(b"knock")
                    count += 1
        sent.append(count)

    thread = threading.Thread(target=knock)
    with sandbox.network():
        thread.start()
    try:
        yield sent
    finally:
        done.set()
        thread.join()
    assert sent[0] > 0
