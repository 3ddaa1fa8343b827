"""gVisor with its own network stack, which Debian's runsc has only on Linux 6.1."""

import json
from contextlib import closing

import pytest

from harness import stories
from harness.lab.machine import GUEST, GUEST_V6, Machine
from harness.lab.registry import Registry
from harness.platforms import toolbox

pytestmark = pytest.mark.machines


@pytest.fixture(scope="module")
def shared_machine(world, package):
    with closing(Machine(world, "bookworm", package)) as machine:
        machine.install()
        yield machine


@pytest.fixture(scope="module")
def image(world):
    with Registry(world, tls=True) as registry:
        yield registry.push("toolbox", toolbox())


@pytest.mark.parametrize("runtime", ["local", "docker"])
def test_egress_secrets_and_ingress_hold(shared_machine, image, origin, runtime):
    machine = shared_machine
    if runtime == "docker":
        runtimes = json.dumps({"runtimes": {"runsc": {"path": "/usr/bin/runsc"}}})
        machine.run("install -D /dev/stdin /etc/docker/daemon.json", runtimes)
        trusted = f"/etc/docker/certs.d/{image.partition('/')[0]}/ca.crt"
        machine.run(f"install -D /etc/sandgate/lab.pem {trusted}; systemctl start docker")
    machine.configure({"runtime": {"type": runtime}, "secure_runtime": {"type": "gvisor"}})
    machine.send_configuration()
    machine.run("systemctl restart sandgate")
    with machine.namespace.entered():
        sandbox = stories.create(machine, image)
        assert "gVisor" in sandbox.output("dmesg")
        # With the node's stack, the link would still have its address.
        [holder] = machine.run(
            "grep -ls ^runsc-sandbox /proc/[0-9]*/cmdline | cut -d / -f 3"
        ).split()
        assert "inet " not in machine.run(f"nsenter --net -t {holder} ip address show eth0")

        stories.egress(sandbox, GUEST)
        assert sandbox.fetch("-6 https://allowed.example:8443")["client"] == GUEST_V6
        stories.secret(sandbox, origin)
        stories.ingress(sandbox)
        machine.run("systemctl reload sandgate")
        stories.revocation(sandbox)
        sandbox.sdk.kill()
