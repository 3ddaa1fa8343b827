"""What holds while the server is down, and after it comes back."""

import os
import signal
import socket
import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from lab.network import sh
from lab.node import GATEWAY
from lab.world import ECHO_PORT, OTHER, SITE
from support import Sandboxes, allow, capture, cgroups, client, echoes, eventually, footprint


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


def test_a_paused_sandbox_stands_still_and_keeps_its_vault_through_a_restart(own_node, sandbox):
    auth = {"type": "apiKey", "name": "x-key", "credential": "key"}
    sandbox.sdk.credential_vault.create(
        credentials=[{"name": "key", "source": {"value": "twelve-bytes"}}],
        bindings=[{"name": "api", "match": {"hosts": ["allowed.example"]}, "auth": auth}],
    )
    sandbox.output("touch /ticks; while sleep 0.01; do echo >>/ticks; done &")
    ticks = Path(f"/proc/{own_node.pid(sandbox.id)}/root/ticks")
    sandbox.sdk.pause()
    count = ticks.stat().st_size
    own_node.stop(signal.SIGKILL)
    own_node.start()
    assert (sandbox.sdk.get_info().status.state, ticks.stat().st_size) == ("Paused", count)
    assert client().get(f"http://{GATEWAY}/{sandbox.id}/80/").json()["code"] == "SANDBOX_PAUSED"

    with own_node.api() as api:
        assert api.post(f"/sandboxes/{sandbox.id}/resume").status_code == 202
    eventually(lambda: ticks.stat().st_size > count)
    assert sandbox.fetch("https://allowed.example")["headers"]["x-key"] == "*" * 12
    sandbox.sdk.pause()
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
