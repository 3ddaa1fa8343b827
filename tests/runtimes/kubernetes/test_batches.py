"""BatchSandbox: many sandboxes from one manifest."""

import signal
from datetime import UTC, datetime

from harness.lab.cluster import condition
from harness.lab.cluster_release import NAMESPACE, SANDBOXES
from harness.lab.world import ECHO_PORT, OTHER, SITE
from harness.manifests import PATIENCE
from harness.wait import eventually

# The claim, the agent's report, the counts, the pool's counts, and room for a conflict or two.
MOST_WRITES = 8


def only(target):
    return {"defaultAction": "deny", "egress": [{"action": "allow", "target": target}]}


def test_members_run_their_command_under_the_batch_s_policy_and_follow_edits(manifests, api):
    script = 'echo "$GREETING" >/tmp/said; sleep 9999'
    env = [{"name": "GREETING", "value": "hello"}]
    template = manifests.template(["sh", "-c"], args=[script], env=env)
    batch = manifests.batch("job", replicas=2, template=template, networkPolicy=only(SITE))
    batch.ready(phase="Succeed", replicas=2, allocated=2, ready=2)
    assert set(batch.members) == set(batch.pods)
    members = [manifests.connect(name) for name in batch.members]
    for member in members:
        eventually(lambda member=member: member.run("cat /tmp/said") == (0, "hello"), PATIENCE)
        assert not member.is_refused(SITE, ECHO_PORT)
        assert member.is_refused(OTHER, ECHO_PORT)

    batch.edit(networkPolicy=only(OTHER)).ready()
    for member in members:
        assert member.is_refused(SITE, ECHO_PORT)
        assert not member.is_refused(OTHER, ECHO_PORT)

    def states():
        return {api.get(f"/sandboxes/{it.id}").json()["status"]["state"] for it in members}

    api.put(f"/sandboxes/{members[0].id}/networkpolicy", json=only(SITE)).raise_for_status()
    batch.edit(pause=True).until(phase="Paused", ready=0)
    eventually(lambda: states() == {"Paused"}, PATIENCE)
    batch.edit(pause=False).ready(phase="Succeed", ready=2)
    eventually(lambda: states() == {"Running"}, PATIENCE)
    assert members[0].output("echo awake") == "awake"
    assert [member.is_refused(OTHER, ECHO_PORT) for member in members] == [True, False]

    batch.edit(networkPolicy=None, networkPolcy=only(OTHER))
    assert "networkPolcy" in batch.until(status="False")["message"]
    eventually(lambda: any(it["problem"] for it in batch.status["nodes"].values()), PATIENCE)
    assert members[1].is_refused(SITE, ECHO_PORT)


def test_a_pool_and_a_claim_outlast_their_agent(manifests, node):
    pool = manifests.pool("warm", 1, most=1).ready(available=1)
    waiting = list(pool.pods)
    node.stop(signal.SIGKILL)
    batch = manifests.batch("job", poolRef="warm", networkPolicy=only(SITE))
    node.start()
    assert batch.ready(ready=1).members == waiting
    member = manifests.connect(waiting[0])
    assert member.output("echo $SSL_CERT_FILE")
    assert [member.is_refused(host, ECHO_PORT) for host in [SITE, OTHER]] == [False, True]


def test_a_batch_is_kept_at_its_size_until_it_expires(manifests, cluster, api):
    batch = manifests.batch("job").ready(ready=1)
    [first] = batch.members
    _, second, third = batch.edit(replicas=3).ready(ready=3).members

    cluster.kubectl("delete", "pod", second, f"--namespace={SANDBOXES}", "--wait=false")
    api.delete(f"/sandboxes/{third}").raise_for_status()
    eventually(lambda: not {second, third} & set(batch.members), PATIENCE)
    kept, *replacements = batch.ready(ready=3).members
    assert kept == first

    assert batch.edit(replicas=1).ready(ready=1).members == [first]
    manifests.wait_until_gone(second, third, *replacements)

    batch.edit(expireTime=datetime.now(UTC).isoformat())
    manifests.wait_until_gone(first)
    assert batch.get() is None


def test_a_claim_takes_no_more_writes_for_being_large(manifests, cluster):
    sizes = {"small": 1, "large": 2 * MOST_WRITES}
    total = sum(sizes.values())
    # At its greatest size, so that no refill is among the writes.
    pool = manifests.pool("warm", total, most=total).ready(available=total)
    waiting, claimed = set(pool.pods), set()
    for name, size in sizes.items():
        before = len(cluster.writes())
        batch = manifests.batch(name, poolRef="warm", replicas=size).ready(ready=size)
        claimed |= set(batch.members)
        pool.until(allocated=len(claimed))
        written = [
            event["objectRef"]["resource"]
            for event in cluster.writes()[before:]
            if event["user"]["username"].startswith(f"system:serviceaccount:{NAMESPACE}:")
        ]
        assert set(written) <= {"batchsandboxes", "pools"}
        assert 0 < len(written) <= MOST_WRITES, written
    assert claimed == waiting


def test_members_that_end_are_reported_and_not_restarted(manifests):
    done = manifests.batch("done", template=manifests.template(["true"]))
    failed = manifests.batch("failed", template=manifests.template(["sh", "-c", "exit 3"]))
    absent = manifests.template(image=manifests.platform.image.replace("toolbox", "absent"))
    unpulled = manifests.batch("unpulled", template=absent)
    idle = manifests.batch("idle", template=manifests.template(None))

    done.ready(phase="Succeed", replicas=1, ready=0)
    assert "code 3" in failed.until(phase="Failed", reason="PodFailed")["message"]
    ended = done.members + failed.members
    assert "absent" in unpulled.until(phase="Failed", allocated=0)["message"]
    assert "Pull" in condition(unpulled.get(), "PodFailed")["reason"]
    idle.ready(reason="StartedWithoutCommand")
    assert manifests.connect(idle.members[0]).output("echo here") == "here"
    assert done.members + failed.members == [*done.pods, *failed.pods] == ended


def test_a_policy_file_is_picked_by_name_and_an_unknown_one_runs_nothing(manifests):
    unknown = manifests.batch("unknown", policy="no-such-file")
    batch = manifests.batch("known", policy="sites").ready()
    member = manifests.connect(batch.members[0])
    assert member.fetch("-4 https://allowed.example")["server"] == SITE
    member.curl_fails("https://example.com")
    assert "no-such-file" in unknown.until(phase="Failed", ready=0)["message"]
