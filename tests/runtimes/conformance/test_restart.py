"""What holds while the server is down, and after it comes back."""

import os
import signal
import socket
from datetime import timedelta
from pathlib import Path

import pytest

from harness.checks import cgroups_of
from harness.lab.network import sh
from harness.lab.node import GATEWAY
from harness.lab.world import ECHO_PORT, OTHER, SITE
from harness.observe import capture
from harness.sandboxes import allow
from harness.sockets import client, echoes
from harness.wait import eventually


@pytest.fixture
def sandbox(sandboxes):
    return sandboxes.create(allow("allowed.example"))


@pytest.fixture
def cgroups(platform, node, sandbox):
    """Returns a function that gives what is left of the sandbox's cgroups."""
    made = cgroups_of(node.pid(sandbox.id))

    def left():
        platform.settle()
        return [path for path in made if path.exists()]

    return left


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_denied_stays_denied_and_all_that_was_acknowledged_comes_back(node, sandbox, how, cgroups):
    sandbox.sdk.patch_egress_rules([allow("shared.example")])
    expiry = sandbox.sdk.renew(timedelta(hours=2)).expires_at
    sandbox.output("nslookup allowed.example")
    stream, key = sandbox.connect(SITE, ECHO_PORT), node.key
    node.stop(how)

    with capture(node) as reached:
        assert sandbox.is_refused(OTHER, ECHO_PORT)
        assert sandbox.is_refused(OTHER, 443)
        assert sandbox.is_refused(OTHER, 53, socket.SOCK_DGRAM)
    assert OTHER not in reached
    assert echoes(stream)

    node.start()
    assert node.key == key
    assert echoes(stream)
    assert sandbox.fetch("https://shared.example")["path"] == "/"
    assert sandbox.sdk.get_info().expires_at == expiry
    sandbox.sdk.delete_egress_rules(["allowed.example", "shared.example"])
    assert sandbox.is_refused(SITE, ECHO_PORT)
    sandbox.sdk.kill()
    assert cgroups() == []


def test_a_paused_sandbox_stands_still_and_keeps_its_vault_through_a_restart(
    node, sandbox, cgroups
):
    auth = {"type": "apiKey", "name": "x-key", "credential": "key"}
    sandbox.sdk.credential_vault.create(
        credentials=[{"name": "key", "source": {"value": "twelve-bytes"}}],
        bindings=[{"name": "api", "match": {"hosts": ["allowed.example"]}, "auth": auth}],
    )
    sandbox.output("touch /ticks; while sleep 0.01; do echo >>/ticks; done >/dev/null 2>&1 &")
    ticks = Path(f"/proc/{node.pid(sandbox.id)}/root/ticks")
    sandbox.sdk.pause()
    count = ticks.stat().st_size
    node.stop(signal.SIGKILL)
    node.start()
    assert (sandbox.sdk.get_info().status.state, ticks.stat().st_size) == ("Paused", count)
    assert client().get(f"http://{GATEWAY}/{sandbox.id}/80/").json()["code"] == "SANDBOX_PAUSED"

    with node.api() as api:
        assert api.post(f"/sandboxes/{sandbox.id}/resume").status_code == 202
    eventually(lambda: ticks.stat().st_size > count)
    assert sandbox.fetch("https://allowed.example")["headers"]["x-key"] == "*" * 12
    sandbox.sdk.pause()
    sandbox.sdk.kill()
    assert cgroups() == []


def test_a_sandbox_with_no_record_is_removed_at_the_next_start(platform, node, sandbox, cgroups):
    node.stop(signal.SIGKILL)
    process = Path(f"/proc/{node.pid(sandbox.id)}/root")
    platform.forget(sandbox.id)
    node.start()
    assert cgroups() == []
    assert not process.exists()


@pytest.mark.parametrize(
    "reason", ["EXITED", pytest.param("NETWORK_LOST", marks=pytest.mark.needs("own links"))]
)
def test_a_sandbox_that_lost_its_process_or_network_shows_its_true_state(
    platform, node, sandboxes, sandbox, cgroups, reason
):
    node.stop(signal.SIGKILL)
    if reason == "EXITED":
        os.kill(pid := node.pid(sandbox.id), signal.SIGKILL)
        eventually(lambda: not Path(f"/proc/{pid}").exists())
    if "own links" not in platform.lacks:
        sh("umount", *(str(node.state / "node/network" / name) for name in ["namespace", "pins"]))
    node.start()
    assert sandbox.sdk.get_info().status.reason == reason
    assert cgroups() == []
    assert sandboxes.create(allow("example.com")).fetch("https://example.com")["server"] == SITE
