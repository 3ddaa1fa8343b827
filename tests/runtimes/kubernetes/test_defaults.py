"""What a pod gets unasked, and the limits of the API on a replica."""

import pytest

from harness.checks import limits
from harness.lab.cluster import path
from harness.lab.cluster_release import SANDBOXES
from harness.sandboxes import REQUEST
from harness.wait import eventually


def test_pools_batches_and_claims_have_a_memory_limit_and_reserve_no_more(manifests, api):
    pool = manifests.pool("plain", 1).ready()
    large = manifests.template(resources={"requests": {"memory": "5Gi"}})
    batches = [manifests.batch("plain"), manifests.batch("large", template=large)]
    [warm] = pool.pods.values()
    assert warm["spec"]["containers"][0]["resources"]["requests"] == {"memory": "0"}

    claim = api.post("/sandboxes", json={"extensions": {"poolRef": "plain"}}).json()["id"]
    for sandbox in [claim, batches[0].ready().members[0]]:
        assert limits(manifests.connect(sandbox))[1] == 4 << 30
    # The node need not have room for this one.
    eventually(lambda: batches[1].pods)
    [pod] = batches[1].pods.values()
    assert pod["spec"]["containers"][0]["resources"]["limits"]["memory"] in ("5Gi", str(5 << 30))


@pytest.fixture
def limit_range(cluster):
    bounds = {"min": {"memory": "32Mi"}, "max": {"memory": "1Gi"}, "default": {"memory": "512Mi"}}
    bounds |= {"type": "Container", "defaultRequest": {"memory": "32Mi"}}
    manifest = {"metadata": {"name": "memory"}, "spec": {"limits": [bounds]}}
    cluster.api.post(path("limitranges", SANDBOXES), json=manifest).raise_for_status()
    yield
    cluster.api.delete(path("limitranges", SANDBOXES, "memory")).raise_for_status()


def test_a_limit_range_s_default_comes_before_sandgate_s(limit_range, manifests, platform, api):
    batch = manifests.batch("bounded").ready()
    # With no pod waiting, the API makes this one from the pool's template.
    manifests.pool("empty", 0).ready()
    claim = api.post("/sandboxes", json={"extensions": {"poolRef": "empty"}}).raise_for_status()
    for sandbox in [batch.members[0], claim.json()["id"]]:
        resources = platform.node.pod(sandbox)["spec"]["containers"][0]["resources"]
        assert resources == {"limits": {"memory": "512Mi"}, "requests": {"memory": "32Mi"}}


def test_neither_an_autoscaler_nor_a_second_agent_evicts_a_sandbox(platform, sandboxes):
    annotations = platform.node.pod(sandboxes.create().id)["metadata"]["annotations"]
    assert annotations["karpenter.sh/do-not-disrupt"] == "true"
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    agent = platform.release.pods("agent")[0]["spec"]
    assert (agent["priority"], agent["preemptionPolicy"]) == (1_000_000_000, "Never")


def test_a_platform_decides_the_node(platform, api):
    arch = platform.cluster.items("nodes")[0]["metadata"]["labels"]["kubernetes.io/arch"]
    fields = {"image": {"uri": platform.image}, "platform": {"os": "linux", "arch": arch}}
    made = api.post("/sandboxes", json=REQUEST | fields).raise_for_status().json()["id"]
    assert platform.node.pod(made)["spec"]["nodeSelector"] == {"kubernetes.io/arch": arch}


def test_a_replica_and_an_agent_keep_the_limits_on_a_head_and_on_metadata(platform, api):
    request = REQUEST | {"image": {"uri": platform.image}}
    metadata = {f"k{number}": "" for number in range(1025)}
    assert "1024 keys" in api.post("/sandboxes", json=request | {"metadata": metadata}).text
    assert api.get("/sandboxes", headers={"A": "a" * 66_000}).status_code == 431

    made = api.post("/sandboxes", json=request).raise_for_status().json()["id"]
    long_query = {"host": "a" * 60_000}
    assert api.get(f"/sandboxes/{made}/networkpolicy", params=long_query).status_code == 200
    assert "1024 keys" in api.patch(f"/sandboxes/{made}/metadata", json=metadata).text
    platform.cluster.patch("sandboxes", SANDBOXES, made, {"spec": {"metadata": metadata}})
    eventually(
        lambda: "1024 keys" in str(platform.cluster.get("sandboxes", SANDBOXES, made)["status"]), 60
    )
