"""Pods that do not use the node's network stack: a virtual machine on a tap device, and gVisor."""

from contextlib import closing

import pytest

from harness import stories
from harness.kubernetes import ClusterNode, Kubernetes
from harness.lab import cluster_guest
from harness.lab.cluster_guest import GuestWorker
from harness.lab.machine import GUEST, Machine

pytestmark = pytest.mark.machines

PATIENT = {"kubernetes": {"sandbox_create_timeout_seconds": 300}}


def cluster_with(world, name, handler, config):
    platform = Kubernetes(world, {"config": config})
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
    platform.cluster.apply(kind | {"metadata": {"name": name}, "handler": handler})
    return closing(platform)


def tell_stories(sandbox, source, origin):
    stories.egress(sandbox, source)
    stories.secret(sandbox, origin)
    stories.ingress(sandbox)
    stories.a_pod_hears_no_stranger(sandbox, sandbox.node.pod(sandbox.id)["status"]["podIP"])


def test_a_virtual_machine_whose_tap_is_mirrored_to_the_veth(world, origin):
    config = PATIENT | {"secure_runtime": {"type": "kata", "k8s_runtime_class": "kata"}}
    with cluster_with(world, "kata", "vm", config) as platform, platform.node.namespace.entered():
        platform.start()
        sandbox = stories.create(platform.node, platform.image)
        assert sandbox.output("uname -r").startswith("6.1.")
        tell_stories(sandbox, platform.node.address, origin)
        platform.restart()
        stories.revocation(sandbox)


def test_gvisor_on_a_stock_node(world, origin, tmp_path):
    config = PATIENT | {"secure_runtime": {"type": "gvisor"}}
    with (
        closing(Machine(world, "bookworm", cluster_guest.programs(tmp_path))) as machine,
        cluster_with(world, "gvisor", "runsc", config) as platform,
        platform.node.namespace.entered(),
    ):
        cluster = platform.cluster
        platform.start()
        worker = cluster.join(GuestWorker(machine, cluster.control, {"type": "ptp"}, cluster.pause))
        node = ClusterNode(cluster, worker)
        node.release = platform.release
        node.start()
        with platform.placing_on(node):
            sandbox = stories.create(node, platform.image)
        assert "gVisor" in sandbox.output("dmesg")
        tell_stories(sandbox, GUEST, origin)
        stories.revocation(sandbox)
