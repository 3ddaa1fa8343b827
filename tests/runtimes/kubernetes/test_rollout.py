"""A rollout of the agents: the new one starts beside the old, and takes the node from it."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from harness import approvals
from harness.lab import images
from harness.lab.cluster_release import NAMESPACE, SANDBOXES
from harness.lab.world import OTHER, SITE
from harness.sandboxes import REQUEST, allow
from harness.sockets import ask, was_reset
from harness.streams import LAST, Paused, repeating
from harness.vault import Connection, bind
from harness.wait import eventually


def replace_agent(cluster, release, node):
    """Returns once the new agent has the node."""
    cluster.kubectl("rollout", "restart", "daemonset/sandgate-agent", f"--namespace={NAMESPACE}")
    eventually(
        lambda: any(
            "deletionTimestamp" in it["metadata"] for it in release.pods("agent", node.worker)
        ),
        120,
    )


def test_a_create_whose_image_is_still_being_pulled_is_finished_by_the_new_agent(
    platform, cluster, release, node, api
):
    request = REQUEST | {"image": {"uri": platform.registry.push("late:1", images.busybox())}}
    with ThreadPoolExecutor(1) as threads:
        with platform.registry.stalled():
            create = threads.submit(api.post, "/sandboxes", json=request, timeout=120)
            eventually(lambda: "late:1" in str(cluster.items("pods", SANDBOXES)))
            replace_agent(cluster, release, node)
        made = create.result().raise_for_status().json()
    assert made["status"]["state"] == "Running"
    api.delete(f"/sandboxes/{made['id']}").raise_for_status()
    release.settle()


def test_it_drops_no_stream_and_a_removal_still_cuts(
    cluster, release, node, sandboxes, origin, world, held
):
    sandbox = bind(sandboxes.create(allow("other.example"), allow("*.sites.example")), origin)
    paused, numbers = Paused(origin), itertools.count()
    download = paused.open(held(Connection(sandbox, origin)))
    relayed = held(sandbox.tls("other.example", OTHER))
    command = approvals.start(sandbox, "until test -e /tmp/end; do sleep 0.1; done; echo ok")

    def look_up():
        name = f"rollout{next(numbers)}.sites.example"
        world.zone.add(name, "A", SITE)
        assert SITE in sandbox.output(f"nslookup -type=a -timeout=10 -retry=1 {name}.")

    with repeating(look_up, lambda: sandbox.sdk.patch_metadata({"seen": "again"})):
        replace_agent(cluster, release, node)
    assert ask(relayed, "other.example")[0] == 200
    sandbox.sdk.delete_egress_rules(["other.example"])
    assert was_reset(relayed)
    paused.release()
    assert download.read() == LAST
    sandbox.output("touch /tmp/end")
    assert command.result(30) == (0, "ok")
    sandbox.sdk.kill()
    release.settle()
