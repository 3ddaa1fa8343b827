"""Sandboxes flood a small node, inside their quotas. A neighbour and the API carry on, and the node
returns to how it was."""

import ctypes
import os
import re
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from harness import flooder
from harness.floods import FLOODS, REQUEST, SINK, Guest, flood_together, sink_in
from harness.lab.network import Namespace, sh
from harness.lab.node import Node
from harness.lab.world import ECHO_PORT, SITE
from harness.observe import capture, held_by_server, metric
from harness.sandboxes import Sandboxes, allow
from harness.sockets import read_all
from harness.wait import eventually

DESCRIPTORS = 2000
PORTS = range(40_000, 42_000)
MACHINE_PERCENT = 2
"""The machine's own limits must never be reached, so the shares of them are made small."""
SECONDS = 3
COUNT = 1500
SYS_PIDFD_GETFD = 438
SO_BUF_LOCK = 72


@pytest.fixture(scope="module")
def small_node(world):
    node = Node(world)
    node.configure(
        {"quota": {"machine_percent": MACHINE_PERCENT}, "docker": {"pids_limit": 1_000_000}}
    )
    with node.namespace.entered():
        Path("/proc/sys/net/ipv4/ip_local_port_range").write_text(f"{PORTS[0]} {PORTS[-1]}")
    with sink_in(world):
        node.start()
        yield node
        node.close()


@pytest.fixture(scope="module")
def neighbour(small_node):
    guest = Guest(small_node)
    # Its first lookup adds entries to the kernel's maps, which stay.
    with guest.working():
        pass
    return guest


@pytest.fixture
def node(small_node, neighbour):
    with small_node.namespace.entered():
        yield small_node


def level(node, name, share):
    return metric(node, f'share_{name}{{share="{share}"}}')


def logged(guest, text):
    flows = guest.call("GET", f"/sandboxes/{guest.id}/flows?limit=1000").json()["items"]
    return any(text in (flow["rule"] + flow.get("error", "")) for flow in flows)


def conntrack(*filters):
    return sh("conntrack", "-L", *filters).count("\n")


def time_wait():
    return sh("ss", "-Htn", "state", "time-wait", "dst", SINK).count("\n")


@contextmanager
def few_descriptors(node):
    """Sandboxes inherit the server's hard limit, so only its soft one is lowered."""
    before = resource.prlimit(node.server.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(node.server.pid, resource.RLIMIT_NOFILE, (DESCRIPTORS, before[1]))
    try:
        eventually(lambda: level(node, "capacity", "descriptors") < DESCRIPTORS)
        yield
    finally:
        resource.prlimit(node.server.pid, resource.RLIMIT_NOFILE, before)


@contextmanager
def creating_and_deleting(node):
    done = threading.Event()

    def cycle():
        with node.namespace.entered(), node.api() as api:
            while True:
                made = api.post("/sandboxes", json=REQUEST).raise_for_status().json()
                api.delete(f"/sandboxes/{made['id']}").raise_for_status()
                if done.wait(0.3):
                    return

    with ThreadPoolExecutor(1) as pool:
        cycles = pool.submit(cycle)
        try:
            yield
        finally:
            done.set()
        cycles.result()


@contextmanager
def flooders(node, count):
    """Once they are deleted, the node must hold nothing for them."""
    before = held_by_server(node)
    with ThreadPoolExecutor(4) as pool:
        guests = list(pool.map(lambda _: Guest(node), range(count)))
    try:
        yield guests
    finally:
        for guest in guests:
            guest.delete()
    # The neighbour's idle connections to origins may stay.
    eventually(lambda: len(os.listdir(f"/proc/{node.server.pid}/fd")) < before["descriptors"] + 40)
    after = held_by_server(node)
    assert after["links"] == before["links"] and after["entries"] < before["entries"] + 10
    eventually(lambda: level(node, "used", "descriptors") < 10)
    eventually(lambda: level(node, "used", "socket_memory") < 1 << 20)
    eventually(lambda: time_wait() < 50 and conntrack("-p", "tcp", "--orig-dst", SINK) < 200, 30)


@contextmanager
def undisturbed(node, neighbour):
    with few_descriptors(node), neighbour.working() as times, creating_and_deleting(node):
        yield
    assert all(times.values())


@pytest.mark.parametrize(
    ("flood", "share"),
    [
        ("kernel_flows", "conntrack"),
        ("held_connections", "descriptors"),
        ("unread_downloads", "socket_memory"),
    ],
)
def test_what_a_sandbox_holds_stops_at_its_share_which_is_named(node, neighbour, flood, share):
    before = level(node, "refusals_total", share)
    with flooders(node, 1) as [noisy]:
        with undisturbed(node, neighbour), ThreadPoolExecutor(1) as pool:
            flooding = pool.submit(noisy.flood, flood, SECONDS + 2, COUNT)
            eventually(lambda: level(node, "refusals_total", share) > before or flooding.done())
            assert level(node, "used", share) <= level(node, "capacity", share)
            if share == "conntrack":
                assert conntrack("-p", "udp", "--orig-dst", SINK) <= level(node, "capacity", share)
            flooding.result()
        eventually(lambda: logged(noisy, f"share: {share}"))


def test_closed_kernel_lane_connections_leave_the_node_s_table(node, neighbour):
    with flooders(node, 1) as [noisy]:
        with undisturbed(node, neighbour):
            done = noisy.flood("kernel_churn", SECONDS)["done"]
        assert done > 200
        eventually(lambda: conntrack("-p", "tcp", "--dport", str(flooder.KERNEL_PORT)) < 100)


def test_short_tls_connections_give_the_node_s_ports_back_and_are_not_refused(node, neighbour):
    with flooders(node, 1) as [noisy], undisturbed(node, neighbour):
        done = 0
        while done <= len(PORTS):
            result = noisy.flood("tls_churn", SECONDS)
            assert result["refused"] == 0 and time_wait() <= len(PORTS) / 2
            done += result["done"]


def test_abandoned_requests_make_room_for_new_ones(node, neighbour):
    with flooders(node, 1) as [noisy]:
        with undisturbed(node, neighbour):
            noisy.flood("abandoned_requests", SECONDS, COUNT)
            with noisy.working():
                pass
        eventually(lambda: logged(noisy, "quota: half-closed connections"))


def test_a_sandbox_s_threads_stop_at_its_share(node, neighbour):
    capacity = level(node, "capacity", "pids")
    with flooders(node, 1) as [noisy], undisturbed(node, neighbour):
        result = noisy.flood("threads", SECONDS, capacity)
    assert result["refused"] and result["done"] < capacity
    assert "share: pids" in node.log.read_text()


def test_a_sandbox_that_outgrows_its_share_of_memory_is_the_one_that_loses(node, neighbour):
    steps = level(node, "capacity", "memory") // (4 << 20) + 32
    grow = f"import time; [(b'x' * (4 << 20), time.sleep(0.01)) for _ in range({steps})]"
    with flooders(node, 1) as [noisy], neighbour.working():
        assert noisy.run(f'python3 -c "{grow}"; echo $?').strip() == "137"


def test_a_large_policy_is_charged_and_changes_beside_a_neighbour_s_work(node, neighbour):
    before = level(node, "used", "policy_entries")
    with flooders(node, 1) as [noisy], undisturbed(node, neighbour):
        noisy.allow_addresses(10_000)
        noisy.allow("patched.example")
        assert 10_000 <= level(node, "used", "policy_entries") - before < 11_000
    assert level(node, "used", "policy_entries") == before


def test_sixteen_sandboxes_flood_at_once(node, neighbour):
    with flooders(node, 16) as guests, undisturbed(node, neighbour):
        results = flood_together(guests, FLOODS, SECONDS + 2, COUNT // 2)
    assert all(result["done"] for result in results)


def test_a_half_closed_request_is_answered_while_its_room_is_not_needed(node, neighbour):
    inside = Namespace(f"/proc/{node.pid(neighbour.id)}/ns/net")
    with inside.entered(), socket.create_connection((SINK, 80), 30) as connection:
        connection.sendall(flooder.request("brief"))
        connection.shutdown(socket.SHUT_WR)
        assert read_all(connection).startswith(flooder.REPLY)
    inside.close()


def test_one_destination_s_ports_for_masquerading_are_shared(own_node):
    # A fast machine would reach the quota of new connections first.
    own_node.configure({"quota": {"kernel_connections": 0, "connections_per_second": 0}})
    own_node.start()
    noisy, quiet = (Sandboxes(own_node).create(allow(SITE)) for _ in range(2))
    with noisy.network():
        # Fewer than the ports that masquerading has, and nothing listens there.
        for port in range(2000, 50_000):
            with socket.socket(type=socket.SOCK_DGRAM) as flow:
                flow.bind(("", port))
                flow.sendto(b"", (SITE, 9))
    eventually(lambda: level(own_node, "used", "nat_ports") > 25_000)

    def is_forwarded(sandbox, port):
        with capture(own_node) as reached, sandbox.connect(SITE, port, socket.SOCK_DGRAM) as flow:
            flow.send(b"")
        return SITE in reached

    eventually(
        lambda: not is_forwarded(noisy, 9) and level(own_node, "refusals_total", "nat_ports")
    )
    assert is_forwarded(quiet, 9) and is_forwarded(noisy, ECHO_PORT)

    # The kernel's search for a free port is short, so a single flow may just be lucky.
    with capture(own_node) as reached:
        for _ in range(50):
            with quiet.connect(SITE, 9, socket.SOCK_DGRAM) as flow:
                flow.send(b"")
    assert reached.count(SITE) == 50


def is_resizable(pid, descriptor):
    """Whether the kernel may grow the buffers of a socket of that process."""
    with open(os.pidfd_open(pid), "rb", buffering=0) as process:
        copy = ctypes.CDLL(None).syscall(SYS_PIDFD_GETFD, process.fileno(), descriptor, 0)
    with socket.socket(fileno=copy) as upstream:
        return upstream.getsockopt(socket.SOL_SOCKET, SO_BUF_LOCK) == 0


def test_under_default_settings_unread_downloads_take_little_and_read_ones_get_room(own_node, node):
    def buffers():
        """The bytes that each upstream socket holds, by its descriptor."""
        listing = sh("ss", "-HOtmp", "dst", SINK)
        return {int(fd): int(used) for fd, used in re.findall(r"fd=(\d+).*\(r(\d+),", listing)}

    def connect(port, opening):
        with inside.entered():
            connection = held.enter_context(socket.create_connection((SINK, port), 30))
        connection.sendall(opening)
        return connection

    own_node.start()
    guest = Guest(own_node)
    inside = Namespace(f"/proc/{own_node.pid(guest.id)}/ns/net")
    with ExitStack() as held, closing(inside), own_node.namespace.entered():
        # A sandbox's first few connections are left to the kernel.
        for _ in range(20):
            connect(80, flooder.request("silent"))
        eventually(lambda: len(buffers()) == 20)
        first = buffers().keys()

        openings = [(80, flooder.request("endless")), (443, flooder.hello("endless"))]
        downloads = [connect(*opening) for opening in openings * 50]
        eventually(lambda: sum(used > 100_000 for used in buffers().values()) == 100, 60)
        assert sum(buffers().values()) < 32 << 20

        def resizable():
            return sum(is_resizable(own_node.server.pid, fd) for fd in buffers().keys() - first)

        assert resizable() == 0
        for download in downloads[:2]:
            download.makefile("rb").read(16 << 20)
        # How far it then grows depends on the machine's speed.
        assert resizable() == 2


def test_one_sandbox_cannot_take_the_node_s_terminals(node):
    count = "python3 -c 'import os\nwhile os.openpty(): print()' 2>/dev/null | wc -l"
    assert 250 <= int(Sandboxes(node).create().output(count)) <= 256
