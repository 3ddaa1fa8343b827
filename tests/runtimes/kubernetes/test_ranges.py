"""The cluster's own addresses are closed, although they count as public."""

import json
import socket
from contextlib import ExitStack, contextmanager

import pytest

from harness.lab.cluster import core
from harness.lab.cluster_control import SERVICES
from harness.lab.cluster_release import NAMESPACE
from harness.lab.network import ip
from harness.lab.world import ECHO_PORT, SITE
from harness.sandboxes import allow
from harness.wait import eventually

UNUSED_SERVICE = "192.0.2.126"
PORT = 7100


@pytest.fixture
def listening(world):
    """Returns a function that has the world accept connections at addresses, and returns those."""
    with ExitStack() as undo:

        def remove(address):
            with world.namespace.entered():
                ip(f"address delete {address}/32 dev lo")

        def listen(*addresses):
            for address in addresses:
                with world.namespace.entered():
                    ip(f"address add {address}/32 dev lo")
                    undo.callback(remove, address)
                    undo.enter_context(socket.create_server((address, PORT), backlog=4096))
            return addresses

        yield listen


def reaches(sandbox, address):
    with sandbox.new_socket(address) as connection:
        try:
            connection.connect((address, PORT))
        except ConnectionRefusedError:
            return False
    return True


@contextmanager
def existing(cluster, manifest, status=None):
    kind, metadata = manifest["kind"], manifest["metadata"]
    which = [kind, metadata["name"], f"--namespace={metadata.get('namespace', '')}"]
    cluster.apply(manifest)
    try:
        if status:
            flags = [
                "--subresource=status",
                "--type=merge",
                "--patch",
                json.dumps({"status": status}),
            ]
            cluster.kubectl("patch", *which, *flags)
        yield
    finally:
        cluster.kubectl("delete", *which, "--wait=false", "--force")


def test_what_joins_the_cluster_is_closed_to_running_sandboxes(cluster, sandboxes, listening):
    closed = listening(*(f"192.0.2.{host}" for host in [130, 150, 170, 171, 172, 173]))
    _, _, node_address, pod_address, external, balancer = closed
    [beside] = listening("192.0.2.174")
    sandbox = sandboxes.create(default=None)
    assert all(reaches(sandbox, address) for address in closed)

    more_services = core("ServiceCIDR", "", "more", spec={"cidrs": ["192.0.2.128/28"]})
    more_services["apiVersion"] = "networking.k8s.io/v1"
    node = core("Node", "", "new", spec={"podCIDRs": ["192.0.2.144/28"], "unschedulable": True})
    # Its address is in no node's range, as with a cloud's own CNI.
    containers = [{"name": "main", "image": "none"}]
    pod = core("Pod", "default", "lone", spec={"nodeName": "new", "containers": containers})
    published = {"type": "LoadBalancer", "externalIPs": [external], "ports": [{"port": 1}]}
    service = core("Service", "default", "published", spec=published)
    with (
        existing(cluster, more_services),
        existing(cluster, node, {"addresses": [{"type": "ExternalIP", "address": node_address}]}),
        existing(cluster, pod, {"podIP": pod_address, "podIPs": [{"ip": pod_address}]}),
        existing(cluster, service, {"loadBalancer": {"ingress": [{"ip": balancer}]}}),
    ):
        eventually(lambda: not any(reaches(sandbox, address) for address in closed), 30)
        assert reaches(sandbox, beside)

        # Only a rule that lies inside the cluster's range is taken to mean it.
        chooser = sandboxes.create(allow("0.0.0.0/0"), allow(closed[0]), allow("192.0.2.144/28"))
        assert [address for address in closed if reaches(chooser, address)] == list(closed[:2])
    eventually(lambda: reaches(sandbox, node_address) and reaches(sandbox, pod_address), 30)


def test_an_agent_that_cannot_learn_the_ranges_does_not_start(cluster, release, node, sandboxes):
    sandbox = sandboxes.create(default=None)
    role = cluster.kubectl("get", "clusterrole", "sandgate-agent", "--output=json")
    first_rule = '[{"op": "replace", "path": "/rules/0/resources", "value": %s}]'
    patch = ["patch", "clusterrole", "sandgate-agent", "--type=json", "--patch"]
    node.stop()
    cluster.kubectl(*patch, first_rule % '["pods", "services"]')
    try:
        release.schedule_agent(node.worker)
        eventually(lambda: "cannot learn the addresses of nodes" in cluster.logs(NAMESPACE), 60)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((node.address, 28891))
    finally:
        cluster.kubectl(*patch, first_rule % json.dumps(json.loads(role)["rules"][0]["resources"]))
        node.start()
    assert not sandbox.is_refused(SITE, ECHO_PORT)


def test_the_whole_service_range_is_closed_where_no_service_cidr_is_served(
    cluster, node, sandboxes, listening
):
    listening(UNUSED_SERVICE)
    assert not reaches(sandboxes.create(default=None), UNUSED_SERVICE)
    node.stop()
    cluster.control.kill_apiserver()
    cluster.control.start_apiserver("--emulated-version=1.32")
    try:
        assert cluster.api.get("/apis/networking.k8s.io/v1/servicecidrs").status_code == 404
        node.start()
        assert not reaches(sandboxes.create(default=None), UNUSED_SERVICE)
        assert reaches(sandboxes.create(allow(SERVICES)), UNUSED_SERVICE)
    finally:
        cluster.control.kill_apiserver()
        cluster.control.start_apiserver()
