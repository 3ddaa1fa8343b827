"""The stories of egress, secrets and ingress, told through the SDK alone. They suit a sandbox whose
network the lab cannot enter: one on another machine, or with a network stack of its own."""

import socket
from datetime import timedelta

import pytest
from opensandbox import SandboxSync
from opensandbox.config import ConnectionConfigSync
from opensandbox.models.sandboxes import NetworkPolicy

from harness.lab.node import API, GATEWAY
from harness.lab.world import ECHO_PORT, OTHER, PRIVATE, SITE
from harness.observe import capture
from harness.sandboxes import Sandbox, allow
from harness.sockets import client
from harness.vault import BEARER, STEM, bind, curl, received
from harness.wait import eventually

PATIENCE = timedelta(minutes=5)
"""The processor is emulated."""


def create(node, image="host", **options):
    config = ConnectionConfigSync(domain=API, api_key=node.key, request_timeout=PATIENCE)
    rules = [allow("allowed.example"), allow("*.sites.example"), allow(SITE, [ECHO_PORT])]
    policy = NetworkPolicy(defaultAction="deny", egress=rules)
    options |= {"timeout": timedelta(hours=1), "ready_timeout": PATIENCE}
    sdk = SandboxSync.create(image, connection_config=config, network_policy=policy, **options)
    return Sandbox(node, sdk)


def has_kernel_lane(sandbox):
    return "ping" in sandbox.run(f"echo ping | busybox nc -w 5 {SITE} {ECHO_PORT}")[1]


def egress(sandbox, source):
    """`source` is the address that the world is to see."""
    for url in [
        "http://allowed.example",
        "https://allowed.example",
        "https://allowed.example:8443",
    ]:
        assert sandbox.fetch(f"-4 {url}")["client"] == source
    with capture(sandbox.node) as reached:
        assert "resolve" in sandbox.curl_fails("https://denied.example")
        for target in [f"{OTHER}:{ECHO_PORT}", OTHER, PRIVATE, f"{source}:22"]:
            sandbox.curl_fails(target)
    assert not {OTHER, PRIVATE} & set(reached)


def secret(sandbox, origin):
    assert received(bind(sandbox, origin), origin).authorization == BEARER
    origin.routes["/echo"] = lambda exchange: exchange.answer(BEARER.encode())
    assert STEM not in curl(sandbox, f"{origin.url}/echo")[1]


def ingress(sandbox):
    sandbox.output("mkdir /tmp/site; echo hello >/tmp/site/index.html")
    sandbox.output("busybox httpd -p 8000 -h /tmp/site")
    assert client(timeout=60).get(f"http://{GATEWAY}/{sandbox.id}/8000/").text == "hello\n"


def revocation(sandbox):
    assert has_kernel_lane(sandbox)
    sandbox.sdk.delete_egress_rules([SITE, "allowed.example"])
    assert not has_kernel_lane(sandbox)
    sandbox.curl_fails("https://allowed.example")


def a_pod_hears_no_stranger(sandbox, address):
    """Its own stack counts what reaches it, so a packet that is heard and not answered shows."""

    def heard():
        lines = sandbox.output("grep ^Udp: /proc/net/snmp").splitlines()
        return int(dict(zip(*map(str.split, lines), strict=True))["NoPorts"])

    before = heard()
    with sandbox.node.world.namespace.entered():
        with socket.socket(type=socket.SOCK_DGRAM) as stranger:
            stranger.bind((SITE, 0))
            for _ in range(10):
                stranger.sendto(b"unasked", (address, 20000))
        with pytest.raises(TimeoutError):
            socket.create_connection((address, 8000), 2, (SITE, 0))
    assert heard() == before
    # The count does work.
    sandbox.run("busybox nslookup -timeout=1 -retry=1 own.example 127.0.0.1")
    eventually(lambda: heard() > before)
