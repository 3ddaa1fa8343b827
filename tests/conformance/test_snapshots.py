"""Snapshots of a sandbox's files, and sandboxes that are made from them."""

import signal
from dataclasses import replace

import pytest
from opensandbox.models.sandboxes import Host, Volume

from conformance.checks import refusal
from conformance.platforms import toolbox
from support import allow
from vault_support import BEARER, bind, received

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


def test_a_snapshot_has_files_but_no_mount_variable_policy_or_secret(platform, sandboxes, origin):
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
