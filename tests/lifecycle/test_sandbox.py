"""The built-in image. What every sandbox has in common is in `runtimes/conformance`."""

import os

import pytest


@pytest.fixture
def sandbox(sandboxes):
    return sandboxes.create()


def test_the_host_image_is_private_and_shows_little_of_the_node(sandboxes, sandbox, node):
    sandbox.output("touch /usr/bin/mine /etc/mine /mine && rm /usr/bin/curl")
    assert not any(map(os.path.exists, ["/usr/bin/mine", "/etc/mine", "/mine"]))
    assert sandboxes.create().run("test -x /usr/bin/curl && ! test -e /usr/bin/mine")[0] == 0
    assert sandbox.output("find /root /home /var/lib -mindepth 1") == "/root/.pki"
    for hidden in ["/etc/shadow", "/etc/ssl/private", "/etc/machine-id", "/etc/apt", node.state]:
        assert sandbox.run(f"test -e {hidden}")[0] == 1
    assert "SANDGATE" not in sandbox.output("env")


def test_commands_start_in_the_workspace(sandbox):
    assert sandbox.output("pwd") == "/workspace"


def test_only_the_ordinary_kinds_of_socket_can_be_opened(sandbox):
    opens = "python3 -c 'from socket import *; socket({})'".format
    assert sandbox.run(opens("AF_INET"))[0] == 0
    for kind in ["AF_INET, SOCK_RAW, 17", "AF_ALG, SOCK_SEQPACKET"]:
        assert sandbox.run(opens(kind))[0] == 1, kind
