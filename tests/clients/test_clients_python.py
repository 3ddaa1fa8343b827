"""One story that uses every public member of the Python SDK, in each of its four modes."""

import time
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta

import opensandbox as sdk
import pytest
from opensandbox.exceptions import SandboxApiException
from opensandbox.models import filesystem as fs
from opensandbox.models.execd import RunCommandOpts
from opensandbox.models.isolated import CreateIsolatedSessionRequest, IsolatedWorkspaceSpec
from opensandbox.models.sandboxes import NetworkPolicy, SandboxFilter, SnapshotFilter
from opensandbox.models.templates import CreateTemplateRequest, TemplateFilter

from harness.sandboxes import allow
from harness.sdk_driver import Driver, every_flavour, every_route, exported_clients
from harness.sockets import client
from harness.vault import BEARER, binding, credential
from harness.wait import eventually

ENTRYPOINT = ["sh", "-c", "echo serving; echo hello >page; exec python3 -m http.server 8000"]
HOUR = timedelta(hours=1)
# The pool's stores live in the client's memory, and never call a server.
STORES = {sdk.InMemoryPoolStateStore, sdk.InMemoryAsyncPoolStateStore}
CLIENTS = {
    "sandbox": (sdk.SandboxSync, sdk.Sandbox),
    "manager": (sdk.SandboxManagerSync, sdk.SandboxManager),
    "pool": (sdk.SandboxPoolSync, sdk.SandboxPoolAsync),
    "pool manager": (sdk.SandboxPoolManagerSync, sdk.SandboxPoolManagerAsync),
}


def test_the_story_knows_every_client_that_the_sdk_exports():
    assert exported_clients(sdk) == STORES.union(*CLIENTS.values())


@every_route
@every_flavour
def test_every_public_member_works_or_answers_501(node, origin, is_async, proxied):
    with Driver(node, is_async, proxied) as driver:
        manager = driver.pick(*CLIENTS["manager"]).create(driver.config())
        sandbox = driver.pick(*CLIENTS["sandbox"]).create(
            "host",
            connection_config=driver.config(),
            entrypoint=ENTRYPOINT,
            metadata={"story": "python"},
            network_policy=NetworkPolicy(),
            secure_access=True,
        )
        try:
            ports(driver, sandbox)
            commands(sandbox.commands)
            files(driver, sandbox)
            policy(sandbox, origin)
            vault(sandbox, origin)
            observation(sandbox, manager)
            lifecycle(driver, sandbox, manager)
            snapshots(driver, sandbox, manager)
            pool(driver, manager)
            unimplemented(driver, sandbox, manager)
        finally:
            sandbox.destroy()
        assert found(manager, "python") == []
        manager.close()
        assert driver.unused("opensandbox") == []


def ports(driver, sandbox):
    def page(endpoint):
        with client(headers=endpoint.headers) as browser:
            return browser.get(f"http://{endpoint.endpoint}/page").text

    assert sandbox.connection_config.use_server_proxy == driver.proxied
    endpoint = sandbox.get_endpoint(8000)
    assert ("/proxy/" in endpoint.endpoint) == driver.proxied
    eventually(lambda: page(endpoint) == "hello\n")
    # OpenSandbox's description forbids a signed route through the server proxy.
    with refused(400, "use_server_proxy") if driver.proxied else nullcontext():
        assert page(sandbox.get_signed_endpoint(8000, int(time.time()) + 60)) == "hello\n"


def commands(commands):
    failed = commands.run("echo one; echo two; echo oops >&2; exit 3")
    assert (failed.text, failed.logs.stderr[0].text.strip()) == ("one\ntwo", "oops")
    assert failed.exit_code == 3
    commands.set_env("COLOUR", "green")
    assert commands.run(["printenv", "COLOUR"]).text == "green"

    job = commands.run("echo begun; sleep 600", opts=RunCommandOpts(background=True)).id
    eventually(lambda: commands.get_background_command_logs(job).content == "begun\n")
    commands.interrupt(job)
    eventually(lambda: commands.get_command_status(job).exit_code == 143)

    session = commands.create_session(working_directory="/tmp")
    commands.run_in_session(session, "kept=yes")
    assert commands.run_in_session(session, "echo $kept $PWD").text == "yes /tmp"
    commands.delete_session(session)
    with refused(404):
        commands.run_in_session(session, "true")


def files(driver, sandbox):
    def names(entries):
        return [entry.path for entry in entries]

    files = sandbox.files
    files.create_directories([fs.WriteEntry(path="/tmp/d/empty")])
    files.write_file("/tmp/d/a", "one two")
    files.write_files([fs.WriteEntry(path="/tmp/d/b", data=b"\x00\xff")])
    assert files.read_bytes("/tmp/d/b") == b"\x00\xff"
    assert driver.drain(files.read_bytes_stream("/tmp/d/b")) == b"\x00\xff"
    part = files.read_bytes_detailed("/tmp/d/a", range_header="bytes=4-")
    assert (part.body, part.total_size) == (b"two", 7)
    part = files.read_bytes_stream_detailed("/tmp/d/a", range_header="bytes=0-2")
    assert (driver.drain(part.body), part.is_partial) == (b"one", True)

    change = fs.ContentReplaceEntry(path="/tmp/d/a", old_content="o", new_content="oo")
    files.replace_contents([change])
    assert files.replace_contents_detailed([change])[0].replaced_count == 4
    files.move_files([fs.MoveEntry(src="/tmp/d/a", dest="/tmp/d/c.txt")])
    assert files.read_file("/tmp/d/c.txt") == "oooone twoooo"
    assert names(files.search(fs.SearchEntry(path="/tmp/d", pattern="*.txt"))) == ["/tmp/d/c.txt"]

    files.set_permissions([fs.SetPermissionEntry(path="/tmp/d/b", mode=600)])
    assert files.get_file_info(["/tmp/d/b"])["/tmp/d/b"].mode == 600
    for stranger in [sandbox.files_with_identity(1000, 1000), files.with_identity(1000, 1000)]:
        with refused(403):
            stranger.read_bytes("/tmp/d/b")
    files.delete_files(["/tmp/d/b"])
    files.delete_directories(["/tmp/d/empty"])
    assert names(files.list_directory(fs.DirectoryListEntry(path="/tmp/d"))) == ["/tmp/d/c.txt"]


def reaches(sandbox, origin):
    return sandbox.commands.run(f"curl -fsS --max-time 10 {origin.url}").text == "ok"


def policy(sandbox, origin):
    # The object behind `credential_vault` has the policy's methods too, under other names.
    egress = sandbox.credential_vault
    for get, patch, delete in [
        (sandbox.get_egress_policy, sandbox.patch_egress_rules, sandbox.delete_egress_rules),
        (egress.get_policy, egress.patch_rules, egress.delete_rules),
    ]:
        patch([allow(origin.name)])
        assert [rule.target for rule in get().egress] == [origin.name]
        assert reaches(sandbox, origin)
        delete([origin.name])
        assert not reaches(sandbox, origin)


def vault(sandbox, origin):
    def sent():
        assert reaches(sandbox, origin)
        return origin.last.authorization

    sandbox.patch_egress_rules([allow(origin.name)])
    vault = sandbox.credential_vault
    vault.create(credentials=[credential()], bindings=[binding(origin.name)])
    assert sent() == BEARER
    vault.patch(expected_revision=1, credentials={"replace": [credential(value="the-next-one")]})
    assert (sent(), vault.get().revision) == ("Bearer the-next-one", 2)
    assert vault.list_credentials() == [vault.get_credential("token")]
    assert vault.list_bindings() == [vault.get_binding("api")]
    vault.delete()
    assert sent() == ""


def observation(sandbox, manager):
    id, service = sandbox.id, sandbox.diagnostics
    for metrics in [sandbox.get_metrics(), sandbox.metrics.get_metrics(id)]:
        assert 0 < metrics.memory_used_in_mib < metrics.memory_total_in_mib == 2048
    for logs in [
        sandbox.get_diagnostic_logs("container"),
        manager.get_diagnostic_logs(id, "all"),
        service.get_logs(id, "all"),
    ]:
        assert "serving" in logs.content
    for events in [
        sandbox.get_diagnostic_events("runtime"),
        manager.get_diagnostic_events(id, "all"),
        service.get_events(id, "all"),
    ]:
        assert "STARTED" in events.content
    context = sandbox.get_diagnostic_context()
    assert (context.sandbox_id, context.backend_type) == (id, "local")
    assert context == manager.get_diagnostic_context(id) == service.get_context(id)


def lifecycle(driver, sandbox, manager):
    id, kind = sandbox.id, driver.pick(*CLIENTS["sandbox"])
    assert manager.connection_config.api_key == driver.node.key
    assert found(manager, "python") == [id]
    sandbox.patch_metadata({"step": "one", "extra": "yes"})
    patched = manager.patch_sandbox_metadata(id, {"step": "two", "extra": None})
    assert patched.metadata == {"story": "python", "step": "two"}

    assert sandbox.renew(HOUR).expires_at == manager.get_sandbox_info(id).expires_at
    manager.renew_sandbox(id, 3 * HOUR)
    assert sandbox.get_info().expires_at > datetime.now(UTC) + 2 * HOUR

    manager.pause_sandbox(id)
    assert sandbox.get_info().status.state == "Paused"
    manager.resume_sandbox(id)
    sandbox.check_ready(timedelta(seconds=30), timedelta(milliseconds=50))
    sandbox.pause()
    assert found(manager, "python", states=["Running"]) == []
    for again in [kind.resume, kind.connect]:
        other = again(id, connection_config=driver.config())
        assert other.is_healthy()
        assert other.origin == sandbox.origin
        other.close()


def snapshots(driver, sandbox, manager):
    made = [sandbox.create_snapshot("first").id]
    eventually(lambda: manager.get_snapshot(made[0]).status.state == "Ready")
    made.append(manager.create_snapshot(sandbox.id, "second").id)
    eventually(lambda: manager.get_snapshot(made[1]).status.state == "Ready")
    ours = SnapshotFilter(sandbox_id=sandbox.id)
    assert {each.name for each in manager.list_snapshots(ours).snapshot_infos} == {
        "first",
        "second",
    }

    kind = driver.pick(*CLIENTS["sandbox"])
    copy = kind.create(snapshot_id=made[0], connection_config=driver.config())
    assert copy.files.read_file("/workspace/page") == "hello\n"
    copy.kill()
    with refused(404):
        copy.get_info()
    copy.close()
    for snapshot in made:
        manager.delete_snapshot(snapshot)
    assert manager.list_snapshots(ours).snapshot_infos == []


def pool(driver, manager):
    def await_idle(count):
        eventually(lambda: pool.snapshot().idle_count == count, seconds=30)
        return {entry.sandbox_id for entry in pool.snapshot_idle_entries()}

    store = (sdk.InMemoryAsyncPoolStateStore if driver.is_async else sdk.InMemoryPoolStateStore)()
    pool = driver.pick(*CLIENTS["pool"])(
        pool_name="story",
        max_idle=1,
        state_store=store,
        connection_config=driver.config(),
        creation_spec=sdk.PoolCreationSpec(image="host", metadata={"story": "pool"}),
    )
    pool.start()
    try:
        idle = await_idle(1)
        taken = pool.acquire(HOUR, sdk.AcquirePolicy.FAIL_FAST)
        assert {taken.commands.run("hostname").text} == idle
        manager.kill_sandbox(taken.id)
        taken.close()
        for release in [pool.release_all_idle, pool.release_all_idle_parallel]:
            idle = await_idle(1)
            assert release() == 1
            assert idle.isdisjoint(found(manager, "pool"))
        pool.resize(2)
        assert await_idle(2) == set(found(manager, "pool"))
    finally:
        pool.shutdown()
        keeper = driver.pick(*CLIENTS["pool manager"])
        keeper(state_store=store, connection_config=driver.config()).destroy("story")
    assert found(manager, "pool") == []


def unimplemented(driver, sandbox, manager):
    """The 501 list of docs/compatibility.md."""

    def open_session():
        with driver.enter(isolation.session(request)):
            pass

    kind, isolation = driver.pick(*CLIENTS["sandbox"]), sandbox.isolation
    request = CreateIsolatedSessionRequest(workspace=IsolatedWorkspaceSpec(path="/tmp"))
    template = CreateTemplateRequest(image="host", publish="s3://bucket.example/template")
    features = {
        "template": [
            lambda: kind.create_from_template("t", timeout=HOUR, connection_config=driver.config()),
            lambda: manager.create_template(template),
            lambda: manager.get_template("t"),
            lambda: manager.list_templates(TemplateFilter()),
            lambda: manager.delete_template("t"),
        ],
        "isolated sessions": [
            lambda: isolation.create(request),
            lambda: isolation.attach("s"),
            isolation.capabilities,
            isolation.list,
            lambda: isolation.run_once("true", workspace="/tmp"),
            open_session,
        ],
    }
    for feature, calls in features.items():
        for call in calls:
            with refused(501, feature):
                call()


def found(manager, story, **more):
    page = manager.list_sandbox_infos(SandboxFilter(metadata={"story": story}, **more))
    return [info.id for info in page.sandbox_infos]


@contextmanager
def refused(status, words=None):
    with pytest.raises(SandboxApiException, match=words) as caught:
        yield
    assert caught.value.status_code == status
