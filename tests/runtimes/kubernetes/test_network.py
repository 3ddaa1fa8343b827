"""A pod's traffic, in both directions, on a bridge and on a routed CNI."""

import socket
from contextlib import contextmanager

import pytest

from harness.bpf import compile_program
from harness.chart_values import SERVICE, SERVICE_ADDRESS
from harness.checks import serve
from harness.lab.cluster import core
from harness.lab.cluster_cgroups import ROOT, UNIFIED
from harness.lab.cluster_control import APISERVER_SERVICE, DNS_SERVICE
from harness.lab.network import sh
from harness.lab.node import GATEWAY
from harness.lab.world import ECHO_PORT, OTHER, SITE
from harness.observe import capture
from harness.sandboxes import allow
from harness.sockets import client, echoes
from harness.vault import BEARER, bind, received
from harness.wait import eventually

HEADLESS = "peers.shop.svc.cluster.local"
# What Cilium's socket load balancer does for two Services, in a pod's namespace and in the host's.
BALANCER = """
SEC("cgroup/connect4")
int balance(struct bpf_sock_addr *to)
{
    if (bpf_ntohl(to->user_ip4) == SERVICE) {
        to->user_ip4 = bpf_htonl(BACKEND);
        to->user_port = bpf_htons(80);
    } else if (bpf_ntohl(to->user_ip4) == APISERVER) {
        to->user_ip4 = bpf_htonl(CONTROL_PLANE);
        to->user_port = bpf_htons(6443);
    }
    return 1;
}
"""


@contextmanager
def cluster_rule(node, hook, rule):
    """Stands for what a CNI writes for a NetworkPolicy or an egress address."""
    with node.namespace.entered():
        sh("nft", "-f", "-", stdin=f"table ip cni {{\nchain own {{\ntype {hook}\n{rule}\n}}\n}}\n")
    try:
        yield
    finally:
        with node.namespace.entered():
            sh("nft", "delete table ip cni")


@pytest.fixture(scope="module")
def shop(shared_platform, world):
    """An ordinary pod behind a Service, and a function that runs a command in it."""
    cluster, command = shared_platform.cluster, "echo -n for sale >/tmp/index.html; httpd -fh /tmp"
    container = {"name": "web", "image": shared_platform.image, "command": ["sh", "-c", command]}
    pod = core("Pod", "shop", "web", spec={"containers": [container]})
    pod["metadata"]["labels"] = {"app": "web"}
    pod["spec"]["terminationGracePeriodSeconds"] = 1
    ports = [{"name": "web", "port": 80}, {"name": "other", "port": 81, "targetPort": 80}]
    service = {"clusterIP": SERVICE_ADDRESS, "selector": {"app": "web"}, "ports": ports}
    cluster.apply(core("Namespace", "", "shop"), core("Service", "shop", "web", spec=service))
    cluster.wait("an account", lambda: cluster.get("serviceaccounts", "shop", "default"))
    cluster.apply(pod)
    world.zone.add(SERVICE, "A", service["clusterIP"])
    cluster.kubectl(
        "wait", "--for=condition=Ready", "--timeout=120s", "--namespace=shop", "pod/web"
    )

    def run(command):
        argv = ["exec", "--namespace=shop", "web", "--", "sh", "-c", f"{command}; echo $?"]
        return cluster.kubectl(*argv).strip()

    eventually(lambda: run("curl -s --max-time 2 web.shop") == "for sale0", 60)
    yield run
    cluster.kubectl("delete", "pod", "--namespace=shop", "web", "--wait=false")


def test_every_lane_works_and_nothing_else_gets_out(either_node, create_on, origin):
    sandbox = create_on(either_node, allow("allowed.example"), allow(origin.name))
    for url in [
        "http://allowed.example",
        "https://allowed.example",
        "https://allowed.example:8443",
    ]:
        assert sandbox.fetch(f"-4 {url}")["client"] == either_node.address
    assert received(bind(sandbox, origin), origin).authorization == BEARER
    with capture(either_node) as reached:
        assert "resolve" in sandbox.curl_fails("https://denied.example")
        for port in [80, 443, ECHO_PORT]:
            assert sandbox.is_refused(OTHER, port)
        assert sandbox.is_refused(OTHER, ECHO_PORT, socket.SOCK_DGRAM)
    assert OTHER not in reached

    stream = sandbox.connect(SITE, ECHO_PORT)
    assert echoes(stream)
    sandbox.sdk.delete_egress_rules(["allowed.example", origin.name])
    with pytest.raises(ConnectionError):
        echoes(stream)


def test_a_pod_hears_the_gateway_but_no_other_pod_and_no_node(either_node, create_on, node, shop):
    sandbox = create_on(either_node, default="allow")
    serve(sandbox, "hello")
    assert client().get(f"http://{GATEWAY}/{sandbox.id}/8000/").text == "hello"

    eventually(lambda: "podIPs" in either_node.pod(sandbox.id)["status"], 60)
    addresses = [item["ip"] for item in either_node.pod(sandbox.id)["status"]["podIPs"]]
    sandbox.output("httpd -vv -f -p 8001 -h /tmp/site >/tmp/heard 2>&1 &")
    eventually(lambda: sandbox.run("curl -s 127.0.0.1:8001/own")[0] == 0)
    for address in addresses:
        host = f"[{address}]" if ":" in address else address
        assert shop(f"curl -s --max-time 1 {host}:8001/stranger") in ("7", "28")
        for source in {node, either_node}:
            for port in [8001, 44772]:
                with source.namespace.entered(), pytest.raises(OSError):
                    socket.create_connection((address, port), 0.3)
    heard = sandbox.output("cat /tmp/heard")
    assert ("/own" in heard, "/stranger" in heard) == (True, False)


def test_default_allow_reaches_nothing_of_the_cluster(either_node, create_on, node, release, shop):
    sandbox = create_on(either_node, default="allow")
    assert sandbox.fetch("https://example.com")["server"] == SITE
    for address, port in [
        (APISERVER_SERVICE, 443),
        (SERVICE_ADDRESS, 80),
        (node.address, 10250),
        (either_node.address, 10250),
        (either_node.address, 28893),
        (release.pods("api")[0]["status"]["podIP"], 8080),
        (node.pod("web")["status"]["podIP"], 80),
    ]:
        sandbox.curl_fails(f"-k {'https' if port in (443, 10250) else 'http'}://{address}:{port}")
    sandbox.curl_fails(SERVICE)


def test_a_service_is_found_through_the_search_domains(either_node, create_on, shop, world):
    rules = map(allow, [SERVICE, SERVICE_ADDRESS, "allowed.example"])
    sandbox = create_on(either_node, *rules)
    asked = len(world.zone.queries)
    for name in [SERVICE, "web.shop.svc", "web.shop"]:
        assert sandbox.output(f"curl -fsS --max-time 10 {name}") == "for sale"
    assert sandbox.fetch("https://allowed.example")["path"] == "/"
    assert "resolve" in sandbox.curl_fails("till.shop")
    assert set(world.zone.queries[asked:]) <= {SERVICE, "allowed.example"}


def test_the_web_lanes_and_dns_meet_the_cluster_s_rules_for_the_pod(
    either_node, create_on, origin, world
):
    sandbox = bind(create_on(either_node, allow("*.example")), origin)
    pod, forward = sandbox.address, "filter hook forward priority -1"
    with cluster_rule(either_node, forward, f"ip saddr {pod} tcp dport 443 reject with tcp reset"):
        for url in ["https://allowed.example", origin.url]:
            sandbox.curl_fails(f"-4 {url}")
        assert sandbox.fetch("-4 http://allowed.example")["path"] == "/"

    name = f"{sandbox.id}.sites.example"
    world.zone.add(name, "A", SITE)
    with cluster_rule(
        either_node, forward, f"ip saddr {pod} ct original ip daddr {DNS_SERVICE} drop"
    ):
        assert SITE not in sandbox.run(f"nslookup -type=a -timeout=1 -retry=1 {name}.")[1]
    assert name not in world.zone.queries
    eventually(lambda: SITE in sandbox.run(f"nslookup -type=a {name}.")[1])
    # Its answer does not serve a pod that the cluster keeps from DNS.
    other = create_on(either_node, allow("*.example"))
    with cluster_rule(either_node, forward, f"ip saddr {other.address} udp dport 53 drop"):
        assert SITE not in other.run(f"nslookup -type=a -timeout=1 -retry=1 {name}.")[1]

    with cluster_rule(
        either_node, "nat hook postrouting priority 90", f"ip saddr {pod} snat to {pod}"
    ):
        assert sandbox.fetch("-4 https://allowed.example")["client"] == pod
        assert received(sandbox, origin).peer[0] == pod

    with sandbox.new_socket(SITE) as own, pytest.raises(ConnectionRefusedError):
        own.bind((pod, 9999))
        own.connect((SITE, ECHO_PORT))


def test_a_delete_ends_the_connections_that_were_opened_in_the_pod_s_name(
    node, sandboxes, origin, world, held
):
    def established():
        with world.namespace.entered():
            return sh(
                "ss", "-Htn", "state", "established", f"src {OTHER}:443 or src {origin.address}:443"
            )

    sandbox = bind(sandboxes.create(allow("other.example"), allow(origin.name)), origin)
    before = set(established().splitlines())
    held(sandbox.tls("other.example", OTHER))
    received(sandbox, origin)
    opened = set(established().splitlines()) - before
    assert len(opened) == 2
    sandbox.sdk.kill()
    eventually(lambda: not opened & set(established().splitlines()))


def test_a_service_is_reached_by_name_where_sockets_are_balanced(node, sandboxes, shop, tmp_path):
    addresses = {"SERVICE": SERVICE_ADDRESS, "BACKEND": node.pod("web")["status"]["podIP"]}
    addresses |= {"APISERVER": APISERVER_SERVICE, "CONTROL_PLANE": node.address}
    numbers = {name: int.from_bytes(socket.inet_aton(it)) for name, it in addresses.items()}
    program, pin = compile_program(BALANCER, tmp_path / "balance.o", **numbers), tmp_path / "pins"
    cgroup = (ROOT if UNIFIED else ROOT / "unified") / node.worker.cgroup.name
    attachment = [str(cgroup), "connect4", "pinned", f"{pin}/balance"]
    sandbox = sandboxes.create(*map(allow, [SERVICE, SERVICE_ADDRESS, HEADLESS]))
    pin.mkdir()
    sh("mount", "-t", "bpf", "bpf", str(pin))
    sh("bpftool", "prog", "load", program, f"{pin}/balance")
    sh("bpftool", "cgroup", "attach", *attachment, "multi")
    try:
        sandbox.curl_fails(f"{SERVICE_ADDRESS}:81")
        node.stop()
        node.start()
        assert sandbox.output(f"curl -fsS --max-time 10 {SERVICE}:81") == "for sale"
        sandbox.curl_fails(f"{addresses['BACKEND']}:80")
        # A headless Service has the addresses of its pods, which no socket replaces.
        node.world.zone.add(HEADLESS, "A", addresses["BACKEND"])
        assert addresses["BACKEND"] in sandbox.output(f"nslookup -type=a {HEADLESS}.")
        assert "socketLB.hostNamespaceOnly" in node.log.read_text()
    finally:
        sh("bpftool", "cgroup", "detach", *attachment)
        sh("umount", str(pin))
        node.stop()
        node.start()
