"""A pod that cannot be filtered fails with the reason, and runs nothing."""

import pytest
from opensandbox.models.sandboxes import Host, Volume

from harness.checks import refusal
from harness.lab.cluster import condition, core
from harness.lab.cluster_release import SANDBOXES
from harness.wait import eventually


@pytest.fixture(scope="module")
def odd_node(shared_platform):
    """Its pods have a macvlan, which has no end on the node."""
    return shared_platform.add_node("macvlan", master="eth0")


@pytest.fixture
def marking(platform):
    """What to create a sandbox with, and the file that its entrypoint would make."""
    volume = Volume(name="marks", host=Host(path=str(platform.shared)), mountPath="/marks")
    mark = platform.shared / "ran"
    mark.unlink(missing_ok=True)
    return {"volumes": [volume], "entrypoint": ["sh", "-c", "touch /marks/ran; sleep 99"]}, mark


def refused_on(platform, node, marking):
    options, mark = marking
    before = platform.holdings()
    with platform.placing_on(node) as sandboxes:
        *_, message = refusal(sandboxes, **options)
    assert platform.holdings() == before
    assert not mark.exists()
    return message


def test_on_a_sound_node_the_entrypoint_leaves_its_mark(sandboxes, marking):
    options, mark = marking
    sandboxes.create(**options)
    eventually(mark.exists)


def test_a_node_with_no_agent(platform, odd_node, marking):
    message = refused_on(platform, odd_node, marking)
    assert "agent" in message
    assert odd_node.worker.name in message


def test_a_pod_with_no_veth(platform, odd_node, marking):
    odd_node.start()
    try:
        assert "veth" in refused_on(platform, odd_node, marking)
    finally:
        odd_node.stop()


def test_a_pod_on_the_node_s_network(cluster, node, sandboxes):
    """No template may ask for this, so it is what a mutating webhook would make of a pod."""
    model = node.pod(sandboxes.create().id)
    spec = model["spec"] | {"hostNetwork": True, "securityContext": {}}
    pod = core("Pod", SANDBOXES, "0123456789abcdef", spec=spec)
    pod["metadata"]["labels"] = model["metadata"]["labels"]
    cluster.apply(pod)
    name = pod["metadata"]["name"]
    try:
        eventually(lambda: condition(node.pod(name), "sandgate.internal/enforced"), 60)
        gate = condition(node.pod(name), "sandgate.internal/enforced")
        assert gate["status"] == "False"
        assert "network" in gate["message"]
    finally:
        cluster.kubectl("delete", "pod", f"--namespace={SANDBOXES}", "--ignore-not-found", name)
