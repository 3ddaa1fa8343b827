"""Pool: pods that wait to be claimed, by batches and through the API."""

from concurrent.futures import ThreadPoolExecutor

from harness.lab.cluster import path
from harness.lab.cluster_release import SANDBOXES
from harness.manifests import PATIENCE
from harness.wait import eventually


def test_a_pool_refills_up_to_its_capacity_and_takes_no_pod_back(manifests):
    batch = manifests.batch("job", poolRef="warm", replicas=1)
    batch.until(phase="Pending", reason="PoolNotFound")
    pool = manifests.pool("warm", 2, most=4, recycleStrategy={"type": "Delete"})
    batch.ready(ready=1)
    pool.ready(total=3, allocated=1, available=2)

    batch.edit(replicas=5).until(reason="WaitingForPool", ready=4)
    pool.until(reason="AtCapacity", total=4, allocated=4, available=0)
    used = batch.members
    assert set(used) == set(pool.pods)

    batch.delete()
    manifests.wait_until_gone(*used)
    pool.ready(total=2, allocated=0, available=2)


def test_editing_or_deleting_a_pool_spares_the_pods_that_are_claimed(manifests):
    pool = manifests.pool("warm", 2).ready()
    [claimed] = manifests.batch("job", poolRef="warm").ready().members
    revision = pool.ready(total=3, available=2).status["revision"]
    old = set(pool.pods)

    pool.edit(template=manifests.template(env=[{"name": "EDITION", "value": "second"}]))
    assert pool.ready(total=3, available=2, updated=2).status["revision"] != revision
    manifests.wait_until_gone(*old - {claimed})
    [newer] = manifests.batch("later", poolRef="warm").ready().members
    assert manifests.connect(newer).output("echo $EDITION") == "second"

    pool.delete()
    eventually(lambda: set(pool.pods) == {claimed, newer}, PATIENCE)
    assert manifests.connect(claimed).output("echo ${EDITION:-first}") == "first"


def test_batches_and_api_callers_that_race_never_share_a_pod(manifests, api):
    manifests.pool("warm", 6).ready()
    batches = [manifests.batch(name, poolRef="warm", replicas=0) for name in ["one", "two"]]

    def claim():
        request = {"extensions": {"poolRef": "warm"}, "entrypoint": ["sleep", "9999"]}
        return api.post("/sandboxes", json=request).raise_for_status().json()["id"]

    # A new thread is in the network namespace of the one that starts it.
    with ThreadPoolExecutor() as threads:
        callers = [threads.submit(claim) for _ in range(2)]
        for batch in batches:
            batch.edit(replicas=2)
    owned = [caller.result() for caller in callers]
    owned += [name for batch in batches for name in batch.ready(ready=2).members]
    assert len(set(owned)) == 6
    assert [manifests.connect(name).output("hostname") for name in owned] == owned


def test_a_pool_says_why_its_pods_do_not_come(manifests, cluster):
    nowhere = manifests.template(spec={"nodeSelector": {"example.com/kind": "none"}})
    unplaced = manifests.pool("unplaced", 1, template=nowhere)
    refused = manifests.pool("refused", 1, template=manifests.template(name="Not_A_Name"))
    assert "selector" in unplaced.until(reason="Unschedulable")["message"]
    assert "Not_A_Name" in refused.until(reason="PodNotCreated")["message"]
    refused.edit(template=manifests.template()).ready(available=1)

    too_few = {"spec": {"capacitySpec": {"bufferMin": -1}}}
    merge = {"Content-Type": "application/merge-patch+json"}
    reply = cluster.api.patch(path("pools", SANDBOXES, "refused"), json=too_few, headers=merge)
    assert (reply.status_code, "bufferMin" in reply.text) == (422, True)
