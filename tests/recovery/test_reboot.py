"""The node starts again with nothing but its disk."""

import os
import signal
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from opensandbox.models.sandboxes import PVC, Host, Volume

from harness.checks import cgroups_of
from harness.lab.network import ip, sh
from harness.lab.world import ECHO_PORT, OTHER, SITE
from harness.sandboxes import allow
from harness.wait import eventually


def cut_the_power(platform):
    """Takes away all that lives in the kernel, and lets Sandgate tidy none of it."""
    node, pids = platform.node, platform.first_processes().values()
    groups = {group.resolve() for pid in pids for group in cgroups_of(pid)}
    node.stop(signal.SIGKILL)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    # Under cgroup v1 a frozen process cannot die.
    for group in groups:
        with suppress(OSError), open(group / "freezer.state", "r+") as freezer:
            freezer.write("THAWED")
    eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids))
    if node.docker:
        node.docker.stop()
    for group in groups:
        with suppress(FileNotFoundError):
            group.rmdir()

    ip(f"link delete {(node.state / 'node/network/uplink').read_text()}")
    sh("nft", "flush", "ruleset")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("0")
    points = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
    for point in reversed(points):
        if Path(point).is_relative_to(node.state):
            sh("umount", "--lazy", point)
    if node.docker:
        node.docker.start()


def test_after_a_reboot_sandboxes_have_ended_data_is_kept_and_nothing_leaks(platform):
    def stored():
        return {
            key: it
            for key, it in platform.holdings().items()
            if key not in ("links", "routes", "rules")
        }

    sandboxes, node = platform.sandboxes(), platform.node
    (platform.shared / "file").write_text("of the node")
    volumes = [
        Volume(name="named", pvc=PVC(claimName="kept"), mountPath="/named"),
        Volume(name="host", host=Host(path=str(platform.shared)), mountPath="/host"),
    ]
    first = sandboxes.create(volumes=volumes)
    first.output("printf 'a volume, ' >/named/file; printf 'a snapshot, ' >/file")
    snapshot = platform.snapshot(first)
    first.sdk.kill()
    idle, key = stored(), node.key

    running = sandboxes.create(allow(SITE), volumes=volumes, metadata={"kept": "yes"})
    paused, expired = sandboxes.create(), sandboxes.create()
    paused.sdk.pause()
    cut_the_power(platform)
    with closing(sqlite3.connect(node.state / "sandgate.db")) as database, database:
        overdue = "json_set(record, '$.expires_at', '2020-01-01T00:00:00Z')"
        database.execute(f"UPDATE sandboxes SET record = {overdue} WHERE id = ?", [expired.id])
    node.start()

    assert node.key == key
    for sandbox in [running, paused]:
        assert sandbox.sdk.get_info().status.reason == "EXITED"
    assert running.sdk.get_info().metadata == {"kept": "yes"}
    with node.api() as api:
        eventually(lambda: api.get(f"/sandboxes/{expired.id}").status_code == 404)
    assert stored() == idle

    new = sandboxes.create(allow("example.com"), snapshot_id=snapshot, volumes=volumes)
    assert new.output("cat /named/file /file /host/file") == "a volume, a snapshot, of the node"
    assert new.fetch("https://example.com")["server"] == SITE
    assert not new.is_refused(SITE, ECHO_PORT)
    assert new.is_refused(OTHER, ECHO_PORT)
