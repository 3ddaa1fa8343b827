"""A node forwards what it did before Sandgate ran, and the kernel lane, and nothing else."""

import select
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from harness.lab.docker import Dockerd
from harness.lab.network import Namespace, ip, sh
from harness.lab.node import BINARY
from harness.lab.world import ECHO_PORT, SITE, SITE_V6, family
from harness.sandboxes import Sandboxes, allow
from harness.wait import eventually

SYSCTLS = Path("/proc/sys/net")
NOTHING, BOTH = set(), {SITE, SITE_V6}


def set_sysctl(key, value):
    (SYSCTLS / key).write_text(str(value))


def settings():
    names = ["forwarding", "force_forwarding", "accept_ra", "accept_redirects"]
    files = [path for name in names for path in SYSCTLS.glob(f"ipv[46]/conf/*/{name}")]
    return {str(path): path.read_text() for path in files}, sh("nft", "list", "ruleset")


class Lan:
    """A machine behind another link of the node, which it takes for its router."""

    def __init__(self, node, link="eth1", number=1):
        self.world, self.namespace = node.world, Namespace.create()
        v4, v6 = f"192.168.{number}.", f"fd00:{number}::"
        ip(f"link add {link} type veth peer name eth0 netns {self.namespace.path}")
        set_sysctl(f"ipv6/conf/{link}/accept_dad", 0)
        ip(f"link set {link} up", f"address add {v4}1/24 dev {link}")
        ip(f"address add {v6}1/64 dev {link}")
        with self.namespace.entered():
            set_sysctl("ipv6/conf/eth0/accept_dad", 0)
            ip("link set eth0 up", f"address add {v4}2/24 dev eth0")
            ip(f"address add {v6}2/64 dev eth0 nodad")
            ip(f"route add default via {v4}1", f"route add default via {v6}1")
        with node.world.namespace.entered():
            ip(f"route replace {v4}2 via {node.address}")

    def reaches(self, expected):
        """Whether datagrams get through to these addresses of the world, and not to the other."""
        with ExitStack() as stack:
            listeners = {}
            for address in BOTH:
                with self.world.namespace.entered():
                    listener = stack.enter_context(
                        socket.socket(family(address), socket.SOCK_DGRAM)
                    )
                listener.bind((address, 0))
                listeners[address] = listener
                with self.namespace.entered():
                    sender = stack.enter_context(socket.socket(family(address), socket.SOCK_DGRAM))
                sender.sendto(b"through", listener.getsockname())
            wanted = [listeners.pop(address) for address in expected]
            arrived = all(select.select([listener], [], [], 2)[0] for listener in wanted)
            return arrived and not (listeners and select.select(listeners.values(), [], [], 0.3)[0])


@pytest.fixture
def lan(own_node):
    lan = Lan(own_node)
    yield lan
    lan.namespace.close()


def has_kernel_lane(sandbox):
    try:
        return not any(sandbox.is_refused(address, ECHO_PORT) for address in BOTH)
    except TimeoutError:
        return False


def open_sandbox(node):
    node.start()
    sandbox = Sandboxes(node).create(allow(SITE), allow(SITE_V6))
    assert has_kernel_lane(sandbox)
    return sandbox


def stop_cleanly(node, sandbox):
    sandbox.sdk.kill()
    assert node.stop() == 0


@contextmanager
def a_run(node):
    """After the block, it must still reach the world."""
    reach = "; ".join(f"echo >/dev/tcp/{address}/{ECHO_PORT}" for address in BOTH)
    allows = ["--allow", f"{SITE}:{ECHO_PORT}", "--allow", f"[{SITE_V6}]:{ECHO_PORT}"]
    command = ["timeout", "100", "bash", "-ec", f"echo ready; read; {reach}"]
    argv = [BINARY, "run", "--config", node.config, *allows, "--", *command]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"ready\n"
        yield
        run.communicate(b"\n", timeout=60)
    assert run.returncode == 0


def test_a_node_does_not_route_while_the_server_runs_is_dead_or_has_stopped(own_node, lan):
    before = settings()
    sandbox = open_sandbox(own_node)
    assert lan.reaches(NOTHING)
    # It is still a host, which takes its routes from advertisements.
    for key in ["forwarding", "accept_ra"]:
        path = SYSCTLS / "ipv6/conf/eth0" / key
        assert path.read_text() == before[0][str(path)]

    sh("nft", "flush", "ruleset")
    eventually(lambda: "masquerade" in sh("nft", "list", "ruleset"))
    assert has_kernel_lane(sandbox) and lan.reaches(NOTHING)

    own_node.stop(signal.SIGKILL)
    assert has_kernel_lane(sandbox) and lan.reaches(NOTHING)
    own_node.start()
    assert has_kernel_lane(sandbox) and lan.reaches(NOTHING)
    stop_cleanly(own_node, sandbox)
    assert lan.reaches(NOTHING)
    assert settings() == before


def test_whichever_instance_stops_last_puts_forwarding_back(own_node, lan):
    before = settings()
    with a_run(own_node):
        sandbox = open_sandbox(own_node)
    assert has_kernel_lane(sandbox) and lan.reaches(NOTHING)
    with a_run(own_node):
        stop_cleanly(own_node, sandbox)
        assert lan.reaches(NOTHING)
    assert settings() == before


def test_a_link_that_comes_later_carries_the_kernel_lane_and_nothing_else(own_node):
    own_node.start()
    sandbox = Sandboxes(own_node).create(allow("192.168.1.2"))
    lan = Lan(own_node)
    with lan.namespace.entered(), socket.create_server(("", 9000)):
        sandbox.connect("192.168.1.2", 9000).close()
    assert lan.reaches(NOTHING)


@pytest.mark.parametrize(
    ("switches", "routed"),
    [
        (["ipv4/ip_forward", "ipv6/conf/all/forwarding"], BOTH),
        (["ipv4/conf/eth1/forwarding"], {SITE}),
    ],
)
@pytest.mark.parametrize("turned_on", ["before", "meanwhile"])
def test_forwarding_that_someone_else_turns_on_works_and_stays(
    own_node, lan, switches, routed, turned_on
):
    sandbox = open_sandbox(own_node) if turned_on == "meanwhile" else None
    for switch in switches:
        set_sysctl(switch, 1)
    sandbox = sandbox or open_sandbox(own_node)
    eventually(lambda: lan.reaches(routed))
    stop_cleanly(own_node, sandbox)
    assert lan.reaches(routed)


@pytest.mark.parametrize("server", ["running", "dead"])
def test_a_docker_that_starts_later_has_its_network(own_node, lan, server):
    sandbox = open_sandbox(own_node)
    if server == "dead":
        own_node.stop(signal.SIGKILL)
    docker = Dockerd(own_node.namespace, own_node.directory / "docker")
    container = Namespace.create()
    try:
        ip(f"link add veth0 up master docker0 type veth peer name eth0 netns {container.path}")
        with container.entered():
            ip("link set eth0 up", "address add 172.17.0.2/16 dev eth0")
            ip("route add default via 172.17.0.1")

        def check_container():
            with container.entered():
                socket.create_connection((SITE, ECHO_PORT), 10).close()
            assert lan.reaches(NOTHING)

        check_container()
        if server == "dead":
            own_node.start()
        eventually(lambda: has_kernel_lane(sandbox))
        stop_cleanly(own_node, sandbox)
        check_container()
    finally:
        container.close()
        docker.close()
