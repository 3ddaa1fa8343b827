"""Backup and restore, a new vault key, and a renewed CA."""

import base64
import json
import os
import shutil
import signal
import sqlite3
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from opensandbox.models.sandboxes import PVC, Volume

from harness.cli import sandgate
from harness.lab.network import sh
from harness.observe import cgroups
from harness.sandboxes import Sandboxes, allow
from harness.tenants import create, snapshot_of
from harness.vault import BEARER, bind, received
from harness.wait import eventually


@pytest.fixture
def node(own_node):
    own_node.start()
    return own_node


@pytest.fixture
def sandbox(node, origin):
    """It has a vault, so its requests need both the vault key and the CA."""
    return bind(Sandboxes(node).create(allow(origin.name)), origin)


def succeeds(node, *arguments, **options):
    done = sandgate(*arguments, "--config", node.config, **options)
    assert done.returncode == 0, done.stderr
    return done


def refusal(node, *arguments, **options):
    done = sandgate(*arguments, "--config", node.config, **options)
    assert done.returncode == 1
    return done.stderr


def key_file(node):
    return node.directory / "state.key"


def new_key():
    return base64.b64encode(os.urandom(32)).decode()


def query(database, statement):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement).fetchall()


def authority(node):
    return query(node.state / "sandgate.db", "SELECT certificate, sealed_key FROM authority")[0]


def test_a_backup_of_a_busy_server_brings_back_a_lost_database(node, sandbox, origin, tmp_path):
    acknowledged, stop = [-1], threading.Event()

    def keep_writing():
        with node.namespace.entered(), node.api() as api:
            while not stop.is_set():
                patch = {"count": str(acknowledged[0] + 1)}
                api.patch(f"/sandboxes/{sandbox.id}/metadata", json=patch).raise_for_status()
                acknowledged[0] += 1

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        eventually(lambda: acknowledged[0] > 3)
        before = acknowledged[0]
        succeeds(node, "backup", "copy", cwd=tmp_path)
        assert writer.is_alive()
    finally:
        stop.set()
        writer.join()
    backup = tmp_path / "copy"
    assert (os.listdir(tmp_path), backup.stat().st_mode & 0o777) == (["copy"], 0o600)
    assert "exists already" in refusal(node, "backup", backup)
    assert "stop it first" in refusal(node, "restore", "--force", backup)

    node.stop(signal.SIGKILL)
    (node.state / "sandgate.db").unlink()
    succeeds(node, "restore", backup)
    node.start()
    assert int(sandbox.sdk.get_info().metadata["count"]) >= before
    assert received(sandbox, origin).authorization == BEARER


def test_a_restore_replaces_all_of_the_database_or_none(node, sandbox, tmp_path):
    backup, bad = tmp_path / "backup", tmp_path / "bad"
    succeeds(node, "backup", backup)
    later = Sandboxes(node).create()
    node.stop(signal.SIGKILL)
    files = {path: path.read_bytes() for path in node.state.glob("sandgate.db*")}

    assert "--force" in refusal(node, "restore", backup)
    assert "No such file" in refusal(node, "restore", "--force", bad)
    for content, cause in [
        (b"", "not a Sandgate database"),
        (b"text" * 100, "not a database"),
        (backup.read_bytes()[:-4096], "malformed"),
    ]:
        bad.write_bytes(content)
        assert cause in refusal(node, "restore", "--force", bad)
    shutil.copy(backup, bad)
    query(bad, "PRAGMA user_version = 999")
    assert "newer Sandgate" in refusal(node, "restore", "--force", bad)
    other_key = os.environ | {"SANDGATE_VAULT_KEY": new_key()}
    assert "vault key is not the one" in refusal(node, "restore", "--force", backup, env=other_key)
    assert {path: path.read_bytes() for path in node.state.glob("sandgate.db*")} == files

    succeeds(node, "restore", "--force", backup)
    node.start()
    with node.api() as api:
        assert [item["id"] for item in api.get("/sandboxes").json()["items"]] == [sandbox.id]
    assert not cgroups(later.id)


def test_after_a_restore_the_snapshots_that_are_ready_are_those_on_the_node(node, tmp_path):
    with node.api() as api:
        source = create(api)
        kept, deleted = (snapshot_of(api, source) for _ in range(2))
        succeeds(node, "backup", tmp_path / "backup")
        api.delete(f"/snapshots/{deleted}").raise_for_status()
        later = snapshot_of(api, source)
    node.stop(signal.SIGKILL)
    succeeds(node, "restore", "--force", tmp_path / "backup")
    node.start()
    with node.api() as api:
        states = {it["id"]: it["status"]["state"] for it in api.get("/snapshots").json()["items"]}
        assert states == {kept: "Ready", deleted: "Failed", later: "Ready"}
        create(api, image=None, snapshotId=later)


def test_a_restored_sandbox_does_not_take_a_newer_volume_with_it(node, tmp_path):
    def mounting(temporary):
        claim = PVC(claimName="data", deleteOnSandboxTermination=temporary)
        return Sandboxes(node).create(volumes=[Volume(name="data", pvc=claim, mountPath="/data")])

    old = mounting(temporary=True)
    succeeds(node, "backup", tmp_path / "backup")
    old.sdk.kill()
    mounting(temporary=False).output("echo kept >/data/file")
    node.stop()
    succeeds(node, "restore", "--force", tmp_path / "backup")
    node.start()
    with node.api() as api:
        api.delete(f"/sandboxes/{old.id}").raise_for_status()
    assert mounting(temporary=False).output("cat /data/file") == "kept"


def test_after_a_rotation_the_old_key_opens_nothing(node, sandbox, origin):
    assert "stop it first" in refusal(node, "rotate-key")
    node.stop(signal.SIGKILL)
    old = key_file(node).read_text()
    [(record,)] = query(node.state / "sandgate.db", "SELECT record FROM sandboxes")
    sealed = [authority(node)[1], json.loads(record)["sealed_vault"]]

    succeeds(node, "rotate-key")
    new = key_file(node).read_text()
    assert (new != old, key_file(node).stat().st_mode & 0o777) == (True, 0o600)
    stored = b"".join(path.read_bytes() for path in node.state.glob("sandgate.db*"))
    assert not any(value[:40].encode() in stored for value in sealed)
    key_file(node).write_text(old)
    assert "vault key is not the one" in refusal(node, "serve")
    assert "vault key is not the one" in refusal(node, "rotate-key")
    assert "vault key is not the one" in refusal(node, "renew-ca", "--new-key")
    key_file(node).write_text(new)
    node.start()
    assert received(sandbox, origin).authorization == BEARER


def test_the_next_start_settles_a_rotation_that_stopped_half_way(node, sandbox, origin):
    key, waiting = key_file(node), node.directory / "state.key.rotating"
    old = key.read_text()

    def start_and_check():
        node.start()
        assert received(sandbox, origin).authorization == BEARER
        assert not waiting.exists()
        node.stop()

    # Before the database has changed, with the new key partly or wholly written.
    node.stop()
    for text in [new_key()[:9], new_key()]:
        waiting.write_text(text)
        start_and_check()
        assert key.read_text() == old

    # After that: a mount point cannot be replaced.
    sh("mount", "--bind", key, key)
    try:
        assert f"the new vault key is in {waiting}" in refusal(node, "rotate-key")
    finally:
        sh("umount", key)
    new = waiting.read_text()
    start_and_check()
    assert key.read_text() == new != old


def test_a_key_from_the_environment_is_rotated_to_a_given_one(node, sandbox, origin, monkeypatch):
    node.stop()
    monkeypatch.setenv("SANDGATE_VAULT_KEY", key_file(node).read_text())
    key_file(node).unlink()
    assert "--to" in refusal(node, "rotate-key")
    given = node.directory / "given"
    given.write_text("short")
    assert "32 bytes" in refusal(node, "rotate-key", "--to", given)

    given.write_text(new_key())
    for _ in ["once", "and again, as after a crash"]:
        succeeds(node, "rotate-key", "--to", given)
    monkeypatch.setenv("SANDGATE_VAULT_KEY", given.read_text())
    node.start()
    assert received(sandbox, origin).authorization == BEARER


def test_running_sandboxes_trust_a_renewed_ca_but_not_a_new_key(node, sandbox, origin):
    def certificate(text):
        return x509.load_pem_x509_certificate(text.encode())

    def new_sandbox_trusts(text):
        fresh = bind(Sandboxes(node).create(allow(origin.name)), origin)
        assert received(fresh, origin).authorization == BEARER
        return text in fresh.sdk.files.read_file("/etc/ssl/certs/ca-certificates.crt")

    node.stop()
    old = certificate(authority(node)[0])
    eventually(lambda: datetime.now(UTC) > old.not_valid_before_utc + timedelta(days=1, seconds=1))
    renewed = succeeds(node, "renew-ca").stdout
    assert certificate(renewed).not_valid_after_utc > old.not_valid_after_utc
    assert certificate(renewed).serial_number != old.serial_number
    node.start()
    assert received(sandbox, origin).authorization == BEARER
    assert new_sandbox_trusts(renewed)

    node.stop()
    done = succeeds(node, "renew-ca", "--new-key")
    assert f"{sandbox.id} trusts only the old CA" in done.stderr
    assert certificate(done.stdout).public_key() != old.public_key()
    node.start()
    assert sandbox.run(f"curl -sS --max-time 20 {origin.url}")[0] == 60
    assert new_sandbox_trusts(done.stdout)
