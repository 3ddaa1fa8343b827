"""A rollout of the agents: the new one starts beside the old, and takes the node from it."""

import itertools

from harness import approvals
from harness.lab.cluster_release import NAMESPACE
from harness.lab.world import OTHER, SITE
from harness.sandboxes import allow
from harness.sockets import ask, was_reset
from harness.streams import LAST, Paused, repeating
from harness.vault import Connection, bind
from harness.wait import eventually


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

    def is_replaced():
        return any(
            "deletionTimestamp" in it["metadata"] for it in release.pods("agent", node.worker)
        )

    with repeating(look_up, lambda: sandbox.sdk.patch_metadata({"seen": "again"})):
        cluster.kubectl(
            "rollout", "restart", "daemonset/sandgate-agent", f"--namespace={NAMESPACE}"
        )
        eventually(is_replaced, 120)
    assert ask(relayed, "other.example")[0] == 200
    sandbox.sdk.delete_egress_rules(["other.example"])
    assert was_reset(relayed)
    paused.release()
    assert download.read() == LAST
    sandbox.output("touch /tmp/end")
    assert command.result(30) == (0, "ok")
    sandbox.sdk.kill()
    release.settle()
