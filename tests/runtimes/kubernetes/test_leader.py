"""One API replica reconciles, and another takes over from it."""

import json
import os
import signal

from harness.lab.cluster import core, path
from harness.lab.cluster_release import NAMESPACE, SANDBOXES
from harness.manifests import PATIENCE
from harness.wait import eventually

LEASE = "sandgate-reconciler"


def holder(cluster):
    """The name of the pod that has the lease, or nothing."""
    lease = cluster.get("leases", NAMESPACE, LEASE) or {"spec": {}}
    return lease["spec"].get("holderIdentity", "").partition("_")[0]


def leader(cluster):
    eventually(
        lambda: holder(cluster) and cluster.get("pods", NAMESPACE, holder(cluster)), PATIENCE
    )
    return cluster.get("pods", NAMESPACE, holder(cluster))


def test_a_leader_that_freezes_is_replaced_and_does_no_harm_when_it_wakes(
    manifests, cluster, release
):
    pool = manifests.pool("warm", 2).ready()
    first = manifests.batch("first", poolRef="warm").ready()
    before = first.members
    pool.ready(total=3)
    old = leader(cluster)
    pid, stopped = cluster.pid(old), "this replica stops reconciling"
    stops = cluster.logs(NAMESPACE).count(stopped)

    os.kill(pid, signal.SIGSTOP)
    try:
        second = manifests.batch("second", poolRef="warm", replicas=2)
        second.until(allocated=2)
        assert holder(cluster) != old["metadata"]["name"]
        claimed = second.members
    finally:
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: cluster.logs(NAMESPACE).count(stopped) > stops, PATIENCE)
    release.settle()

    pool.ready(total=5, allocated=3, available=2)
    assert (first.ready().members, second.ready(ready=2).members) == (before, claimed)
    assert len({*before, *claimed} & set(pool.pods)) == 3


def test_a_leader_that_is_shut_down_gives_up_the_lease(manifests, cluster, release):
    name = leader(cluster)["metadata"]["name"]
    version = cluster.get("leases", NAMESPACE, LEASE)["metadata"]["resourceVersion"]
    query = {"watch": True, "resourceVersion": version, "fieldSelector": f"metadata.name={LEASE}"}
    cluster.kubectl("delete", "pod", name, f"--namespace={NAMESPACE}", "--wait=false")
    with cluster.api.stream(
        "GET", path("leases", NAMESPACE), params=query, timeout=PATIENCE
    ) as watch:
        specs = (json.loads(line)["object"]["spec"] for line in watch.iter_lines())
        holders = (spec.get("holderIdentity", "") for spec in specs)
        # One that ran out would go straight to the next holder.
        assert next(one for one in holders if not one.startswith(name)) == ""
    manifests.batch("job").ready()
    release.settle()


def test_what_a_dead_replica_left_behind_is_cleared_up(manifests, cluster):
    def sandbox(name, **spec):
        status = {"state": "Running"}
        made = core("Sandbox", SANDBOXES, name, spec=spec, status=status)
        return made | {"apiVersion": "sandgate.internal/v1"}

    def exists(plural, name):
        return cluster.get(plural, SANDBOXES, name) is not None

    def pod(name):
        spec = manifests.template(spec={"nodeSelector": {"example.com/kind": "none"}})["spec"]
        made = core("Pod", SANDBOXES, name, spec=spec)
        made["metadata"]["labels"] = {"sandgate.internal/role": "sandbox", "app": "example"}
        return made

    cluster.apply(
        core("Secret", SANDBOXES, "sandgate-vault-expired"),
        pod("expired"),
        sandbox("expired", expiresAt="2020-01-01T00:00:00Z"),
        sandbox("podless"),
        pod("orphan"),
    )
    try:
        manifests.wait_until_gone("expired", "orphan")
        assert not exists("sandboxes", "expired")
        eventually(lambda: not exists("secrets", "sandgate-vault-expired"), PATIENCE)

        def status():
            return cluster.get("sandboxes", SANDBOXES, "podless")["status"]

        eventually(lambda: status()["state"] == "Failed", PATIENCE)
        assert status()["reason"] == "REMOVED"
    finally:
        cluster.kubectl("delete", "sandbox", "podless", f"--namespace={SANDBOXES}")
