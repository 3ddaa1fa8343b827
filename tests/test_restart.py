"""What holds while the server is down, and after it comes back."""

import os
import signal
import socket
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from lab.network import sh
from lab.world import ECHO_PORT, OTHER, SITE
from support import Sandboxes, allow, capture, cgroups, echoes, eventually, footprint


@pytest.fixture
def sandbox(own_node):
    own_node.start()
    return Sandboxes(own_node).create(allow("allowed.example"))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_denied_stays_denied_and_all_that_was_acknowledged_comes_back(own_node, sandbox, how):
    sandbox.sdk.patch_egress_rules([allow("shared.example")])
    expiry = sandbox.sdk.renew(timedelta(hours=2)).expires_at
    sandbox.resolve("allowed.example")
    stream, key = sandbox.connect(SITE, ECHO_PORT), own_node.key
    own_node.stop(how)

    with capture(own_node) as reached:
        assert sandbox.is_refused(OTHER, ECHO_PORT)
        assert sandbox.is_refused(OTHER, 443)
        assert sandbox.is_refused(OTHER, 53, socket.SOCK_DGRAM)
    assert OTHER not in reached
    assert echoes(stream)

    own_node.start()
    assert own_node.key == key
    assert echoes(stream)
    assert sandbox.fetch("https://shared.example")["path"] == "/"
    assert sandbox.sdk.get_info().expires_at == expiry
    sandbox.sdk.delete_egress_rules(["allowed.example", "shared.example"])
    assert sandbox.is_refused(SITE, ECHO_PORT)
    sandbox.sdk.kill()
    assert cgroups(sandbox.id) == []


def test_a_sandbox_with_no_record_is_removed_at_the_next_start(own_node, sandbox):
    own_node.stop(signal.SIGKILL)
    with closing(sqlite3.connect(own_node.state / "sandgate.db")) as database, database:
        database.execute("DELETE FROM sandboxes")
    own_node.start()
    assert cgroups(sandbox.id) == []
    assert footprint(own_node)["processes"] == []


@pytest.mark.parametrize("reason", ["EXITED", "NETWORK_LOST"])
def test_a_sandbox_that_lost_its_process_or_network_shows_its_true_state(own_node, sandbox, reason):
    own_node.stop(signal.SIGKILL)
    if reason == "EXITED":
        os.kill(own_node.pid(sandbox.id), signal.SIGKILL)
        eventually(lambda: footprint(own_node)["processes"] == [])
    sh("umount", *(str(own_node.state / "node/network" / name) for name in ["namespace", "pins"]))
    own_node.start()
    assert sandbox.sdk.get_info().status.reason == reason
    assert cgroups(sandbox.id) == []
    assert (
        Sandboxes(own_node).create(allow("example.com")).fetch("https://example.com")["server"]
        == SITE
    )
