"""The Debian package on stock machines, from its install to its purge. The tests run in order."""

import json

import pytest

from harness import approvals, stories
from harness.checks import limits
from harness.lab.machine import GUEST, GUEST_V6, Machine
from harness.lab.world import ECHO_PORT, OTHER, SITE
from harness.stories import create, has_kernel_lane
from harness.streams import Paused
from harness.wait import eventually

pytestmark = pytest.mark.machines

KERNELS = {"bookworm": "6.1.", "trixie": "6.12."}


@pytest.fixture(scope="module", params=KERNELS)
def shared_machine(request, world, package):
    machine = Machine(world, request.param, package)
    try:
        assert machine.run("uname -r").startswith(KERNELS[request.param])
        machine.install()
        yield machine
    finally:
        machine.close()


@pytest.fixture
def machine(shared_machine):
    with shared_machine.namespace.entered():
        yield shared_machine


@pytest.fixture(scope="module")
def sandbox(shared_machine):
    with shared_machine.namespace.entered():
        shared_machine.run("systemctl enable --now sandgate")
        shared_machine.await_server()
        return create(shared_machine, resource={"cpu": "1500m", "memory": "256Mi"})


def assert_filtered(sandbox):
    stories.egress(sandbox, GUEST)
    assert sandbox.fetch("-6 https://allowed.example:8443")["client"] == GUEST_V6


def test_doctor_finds_nothing_in_the_way(machine):
    findings = json.loads(
        machine.run("sandgate doctor --json --config /etc/sandgate/sandgate.toml")
    )
    texts = [it["text"] for it in findings if it["level"] != "ok" and "VNC" not in it["text"]]
    assert texts == [] and "a trial sandbox ran" in findings[-1]["text"]


@pytest.mark.short
def test_only_what_the_policy_allows_gets_out(machine, sandbox):
    assert_filtered(sandbox)
    assert sandbox.output("cat /proc/self/uid_map").split()[1] != "0"


@pytest.mark.short
def test_a_secret_reaches_its_origin_and_a_port_is_reached(machine, sandbox, origin):
    stories.secret(sandbox, origin)
    stories.ingress(sandbox)


@pytest.mark.short
def test_the_package_upgrades_with_a_download_and_a_command_under_way(machine, sandbox, origin):
    def main_pid():
        return machine.run("systemctl show --property MainPID --value sandgate")

    paused, old = Paused(origin), main_pid()
    download = approvals.start(sandbox, f"curl -fsS http://{origin.name}/paused")
    eventually(lambda: origin.requests, 60)
    machine.run("dpkg --install sandgate.deb")
    assert main_pid() != old and machine.run(f"cat /proc/{old}/comm") == "sandgate"
    paused.release()
    assert download.result(60)[1].split() == ["first", "last"]
    eventually(lambda: old not in machine.run("ls /proc").split(), 60)
    assert machine.run("systemctl is-active sandgate") == "active"

    new = main_pid()
    machine.run("mv /usr/bin/sandgate kept; cp /bin/false /usr/bin/sandgate")
    failed = machine.run("./kept reload --config /etc/sandgate/sandgate.toml 2>&1 || true")
    machine.run("mv kept /usr/bin/sandgate")
    assert "the old process goes on" in failed and main_pid() == new
    # systemd waits for a server that it did not start itself, so the next one finds the lock free.
    machine.run("systemctl restart sandgate")
    assert machine.run("systemctl show --property NRestarts --value sandgate") == "0"


@pytest.mark.short
def test_limits_hold_when_systemd_reloads(machine, sandbox):
    machine.run("systemd-run --wait --property CPUQuota=50% true; systemctl daemon-reload")
    machine.run("systemctl daemon-reexec")
    assert limits(sandbox) == [150_000, 256 << 20, 4096]


FIREWALLS = {
    "nftables": (["systemctl restart nftables"], "systemctl stop nftables"),
    "ufw": (["ufw allow 22; ufw --force enable", "ufw reload"], "ufw disable"),
    "firewalld": (
        ["systemctl start firewalld", "firewall-cmd --reload", "systemctl restart firewalld"],
        "systemctl stop firewalld",
    ),
    "legacy": (["iptables-legacy -A FORWARD -j REJECT"], "iptables-legacy -F"),
}


@pytest.mark.parametrize("name", FIREWALLS)
def test_the_kernel_lane_comes_back_under_each_firewall(machine, sandbox, name):
    steps, undo = FIREWALLS[name]
    try:
        for step in steps:
            machine.run(step)
            eventually(lambda: has_kernel_lane(sandbox), 60)
        assert_filtered(sandbox)
    finally:
        machine.run(undo)


def test_a_policy_holds_while_the_server_is_dead(machine, sandbox):
    pid = machine.run(f"cat /var/lib/sandgate/node/runtime/bundles/{sandbox.id}/pid")
    machine.run("systemctl kill --kill-who=main --signal=KILL sandgate; systemctl stop sandgate")
    connect = f"nsenter --net -t {pid} timeout 10 bash -c 'echo >/dev/tcp/%s/{ECHO_PORT}'; echo $?"
    assert [machine.run(f"set +e; {connect % it}") for it in [SITE, OTHER]] == ["0", "1"]

    machine.run("systemctl start sandgate")
    machine.await_server()
    assert_filtered(sandbox)
    stories.revocation(sandbox)


def test_it_starts_at_a_reboot_and_a_purge_leaves_the_network_clean(machine, sandbox):
    machine.reboot()
    machine.await_server()
    assert_filtered(create(machine))
    machine.run("sandgate rm --config /etc/sandgate/sandgate.toml --state Running")
    machine.run("dpkg --purge sandgate")
    left = machine.run("ip link; nft list ruleset; cat /proc/mounts; ps -e -o comm || true")
    assert "sandgate" not in left, left
