"""Snapshots of a sandbox's files, and sandboxes that are made from them."""

import signal
from dataclasses import replace

import pytest
from opensandbox.models.sandboxes import Host, Volume

from harness.checks import limits, refusal
from harness.lab.world import ECHO_PORT, OTHER, SITE
from harness.platforms import toolbox
from harness.sandboxes import allow
from harness.sockets import echoes
from harness.vault import BEARER, bind, received

pytestmark = pytest.mark.needs("snapshots")


def test_a_snapshot_outlives_its_source_and_a_restart(platform, sandboxes):
    image = replace(toolbox(), env=["FROM=image"], working_dir="/home/app")
    source = sandboxes.create(image=platform.registry.push("source", image))
    source.output("echo before >note; chown app note; chmod 640 note; ln note link; rm /bin/vi")
    snapshot = platform.snapshot(source)
    source.output("echo after >note")
    source.sdk.kill()
    platform.restart(signal.SIGKILL)

    copy, other = (sandboxes.create(snapshot_id=snapshot) for _ in range(2))
    assert (
        copy.output("cat note; stat -c '%U %a %h' note; echo $FROM") == "before\napp 640 2\nimage"
    )
    assert copy.run("test -e /bin/vi")[0] == 1
    assert copy.output("hostname") == copy.id
    assert source.id not in copy.output("cat /etc/hosts /etc/hostname; env")
    copy.output("echo mine >note")
    assert other.output("cat note") == "before"


def test_a_copy_with_its_own_policy_has_no_mount_variable_or_secret(platform, sandboxes, origin):
    (platform.shared / "mounted").write_text("outside")
    volume = Volume(name="data", host=Host(path=str(platform.shared)), mountPath="/data")
    source = sandboxes.create(allow(origin.name), env={"TOKEN": "private"}, volumes=[volume])
    bind(source, origin).sdk.pause()
    snapshot = platform.snapshot(source)
    assert source.sdk.get_info().status.state == "Paused"

    copy = sandboxes.create(snapshot_id=snapshot)
    assert copy.output("echo ${TOKEN-unset}; ls -A /data 2>/dev/null; true") == "unset"
    copy.curl_fails(origin.url)
    copy.sdk.patch_egress_rules([allow(origin.name)])
    assert received(copy, origin).authorization == ""
    assert received(bind(copy, origin), origin).authorization == BEARER
    roots = "cat /etc/ssl/certs/ca-certificates.crt | grep -c BEGIN"
    assert copy.output(roots) == sandboxes.create().output(roots)


def test_a_copy_that_names_no_policy_has_the_rules_that_its_source_had_then(platform, sandboxes):
    source = sandboxes.create()
    source.sdk.patch_egress_rules([allow(SITE)])
    snapshot = platform.snapshot(source)
    source.sdk.patch_egress_rules([allow(OTHER)])
    source.sdk.kill()
    platform.restart()

    copy = sandboxes.create(snapshot_id=snapshot, default=None)
    for each in [copy, sandboxes.create(snapshot_id=platform.snapshot(copy), default=None)]:
        assert each.is_refused(OTHER, ECHO_PORT)
        assert echoes(each.connect(SITE, ECHO_PORT))
        assert each.sdk.get_egress_policy().default_action == "deny"


@pytest.mark.parametrize("mode", ["full", "rootfsOnly"])
def test_a_snapshot_of_either_mode_passes_on_its_source_s_limits(platform, sandboxes, mode):
    source = sandboxes.create(resource={"cpu": "500m", "memory": "64Mi"})
    snapshot = platform.snapshot(source, mode=mode)
    with platform.manager() as manager:
        assert manager.get_snapshot(snapshot).mode == mode

    def limits_of_copy(**options):
        return limits(sandboxes.create(snapshot_id=snapshot, **options))[:2]

    assert limits_of_copy(inherit_snapshot_resources=True) == [50_000, 64 << 20]
    assert limits_of_copy(resource={"memory": "128Mi"}) == [50_000, 128 << 20]
    assert limits_of_copy() == [100_000, 2 << 30]


def test_a_snapshot_whose_files_are_gone_is_not_ready(platform, sandboxes):
    source = sandboxes.create()
    lost = platform.snapshot(source)
    platform.lose_snapshots()
    kept = platform.snapshot(source)
    with platform.node.api() as api:
        status = api.get(f"/snapshots/{lost}").json()["status"]
        assert (status["state"], status["reason"]) == ("Failed", "FILES_MISSING")
        ready = api.get("/snapshots", params={"state": "Ready"}).json()["items"]
        assert [item["id"] for item in ready] == [kept]
        assert refusal(sandboxes, snapshot_id=lost)[:2] == (409, "SNAPSHOT_NOT_READY")
        assert api.delete(f"/snapshots/{lost}").status_code == 204


def test_snapshots_stack_and_each_can_be_deleted_while_it_is_in_use(platform, sandboxes):
    before = platform.holdings()
    first = sandboxes.create()
    first.output("echo 1 >/one; echo 1 >/gone")
    lower = platform.snapshot(first)
    second = sandboxes.create(snapshot_id=lower)
    second.output("echo 2 >/two; rm /gone")
    upper = platform.snapshot(second)

    with platform.manager() as manager:
        manager.delete_snapshot(lower)
        assert second.output("cat /one") == "1"
        assert refusal(sandboxes, snapshot_id=lower)[0] in (400, 404)
        third = sandboxes.create(snapshot_id=upper)
        manager.delete_snapshot(upper)
        platform.restart()
        assert third.output("cat /one /two; test ! -e /gone") == "1\n2"

        last = platform.snapshot(third)
        for sandbox in [first, second, third]:
            sandbox.sdk.kill()
        fourth = sandboxes.create(snapshot_id=last)
        assert fourth.output("cat /one /two") == "1\n2"
        manager.delete_snapshot(last)
        fourth.sdk.kill()
    assert platform.holdings() == before
