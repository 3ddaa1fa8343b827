"""Inbound packets that skip the node's end of a pod's veth, as Cilium and Calico deliver them."""

import json
import socket
from contextlib import contextmanager

import pytest

from harness.bpf import compile_program
from harness.checks import serve
from harness.gateway import Route
from harness.lab.network import sh
from harness.lab.world import ECHO_PORT, OTHER, SITE
from harness.sandboxes import allow
from harness.sockets import echoes

PROGRAM = """
SEC("tc")
int deliver(struct __sk_buff *skb)
{
    __be32 destination;

    if (bpf_skb_load_bytes(skb, 14 + 16, &destination, 4) || bpf_ntohl(destination) != POD)
        return TC_ACT_OK;
    return bpf_redirect_peer(VETH, 0);
}
"""
# Such a CNI keeps the node's connection tracking out of it too, and so its masquerading.
UNTRACKED = """
table ip untracked {{
    chain leaving {{
        type filter hook prerouting priority raw
        ip saddr {address} notrack
    }}
}}
"""


@contextmanager
def delivered_by_redirect(sandbox, scratch):
    """What comes from the world for the sandbox goes straight to the pod's own end."""
    with sandbox.network():
        [link] = json.loads(sh("ip", "-j", "link", "show", "eth0"))
    number = int.from_bytes(socket.inet_aton(sandbox.address))
    program = compile_program(PROGRAM, scratch / "deliver.o", POD=number, VETH=link["link_index"])
    sh("nft", "-f", "-", stdin=UNTRACKED.format(address=sandbox.address))
    sh("tc", "qdisc", "add", "dev", "eth0", "clsact")
    try:
        attach = "tc filter add dev eth0 ingress protocol ip bpf direct-action object-file"
        sh(*attach.split(), program, "section", "tc")
        yield
    finally:
        sh("tc", "qdisc", "delete", "dev", "eth0", "clsact")
        sh("nft", "delete table ip untracked")


def test_only_replies_and_the_gateway_get_in(world, node, sandboxes, tmp_path):
    sandbox = sandboxes.create(allow(SITE), allow("allowed.example"))
    serve(sandbox, "hello")
    address = sandbox.address

    def check():
        with sandbox.new_socket(SITE, socket.SOCK_DGRAM) as inside, world.namespace.entered():
            inside.bind((address, 9000))
            for source in [SITE, OTHER]:
                with socket.socket(type=socket.SOCK_DGRAM) as stranger:
                    stranger.bind((source, 0))
                    stranger.sendto(b"unasked", (address, 9000))
                with pytest.raises(TimeoutError):
                    socket.create_connection((address, 8000), 0.3, (source, 0))
            inside.connect((SITE, ECHO_PORT))
            assert echoes(inside)
        with sandbox.connect(SITE, ECHO_PORT) as stream:
            assert echoes(stream)
        # The proxy's replies come that way too.
        assert sandbox.fetch(f"http://{SITE} -H 'Host: allowed.example'")["client"] == address
        assert Route.of(sandbox, "path").get().text == "hello"

    with delivered_by_redirect(sandbox, tmp_path):
        check()
        node.stop()
        node.start()
        check()
