"""SIGHUP and `sandgate reload`: the binary on disk takes over, and the old process drains."""

import itertools
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from websockets.exceptions import ConnectionClosedError

from harness import approvals
from harness.cli import sandgate
from harness.gateway import Route
from harness.lab.node import BINARY, GATEWAY, Successor
from harness.lab.world import ECHO_PORT, OTHER, SITE
from harness.leaks import knocking, nothing_denied_arrives
from harness.paths import HARNESS
from harness.sandboxes import REQUEST, Sandboxes, allow
from harness.sockets import ask, echoes, was_reset
from harness.streams import LAST, Paused, repeating
from harness.vault import BEARER, Connection, bind, received, rewrite_policy, start_with
from harness.wait import eventually

EARLIER = os.environ.get("SANDGATE_EARLIER", BINARY)
"""The build that is replaced."""


@pytest.fixture
def installed(own_node):
    """The node's binary is a link, and this returns a function that points it elsewhere."""
    link = own_node.directory / "sandgate"

    def install(target):
        link.unlink(missing_ok=True)
        link.symlink_to(target)

    install(EARLIER)
    own_node.binary = str(link)
    return install


@pytest.fixture
def paused(origin):
    paused = Paused(origin)
    yield paused
    paused.release()


def stream(sandbox, name="allowed.example", address=SITE):
    """A connection that the proxy relays unopened."""
    connection = sandbox.tls(name, address)
    assert ask(connection, name)[0] == 200
    return connection


def works(connection):
    return ask(connection, "allowed.example")[0] == 200


def test_under_load_it_breaks_no_stream_no_command_and_no_lookup(
    own_node, installed, world, origin, paused, held
):
    own_node.start()
    sandboxes = Sandboxes(own_node)
    rules = [allow("allowed.example"), allow("*.sites.example"), allow(SITE, [ECHO_PORT])]
    sandbox = bind(sandboxes.create(*rules), origin)
    sandbox.serve()
    inspected = [paused.open(held(Connection(sandbox, origin))) for _ in range(40)]
    checked = [held(stream(sandbox)) for _ in range(40)]
    kernel = [held(sandbox.connect(SITE, ECHO_PORT)) for _ in range(5)]
    route = Route.of(sandbox, "path")
    websockets = [held(route.websocket()) for _ in range(15)]
    command = approvals.start(
        sandbox, "touch began; until test -e end; do sleep 0.1; done; echo ok"
    )
    eventually(lambda: sandbox.run("test -e began")[0] == 0)
    numbers = itertools.count()

    def look_up():
        name = f"n{next(numbers)}.sites.example"
        world.zone.add(name, "A", SITE)
        assert sandbox.output(f"dig +short +tries=1 +time=10 {name}") == SITE

    def create_and_delete():
        with Sandboxes(own_node) as more:
            assert more.create(allow(SITE)).fetch(SITE)["server"] == SITE

    api = held(own_node.api())
    steps = [
        look_up,
        create_and_delete,
        lambda: received(sandbox, origin),
        lambda: api.patch(f"/sandboxes/{sandbox.id}/metadata", json={"a": "b"}).raise_for_status(),
        lambda: sandbox.sdk.patch_egress_rules([allow(f"r{next(numbers)}.example")]),
    ]
    copy = shutil.copy(BINARY, own_node.directory / "next")
    installed(copy)
    with nothing_denied_arrives(own_node), knocking(sandbox), repeating(*steps):
        time.sleep(0.5)
        old = own_node.reload()
        time.sleep(0.5)
    assert Path(f"/proc/{own_node.server.pid}/exe").samefile(copy)
    os.unlink(copy)

    paused.release()
    assert [reply.read() for reply in inspected] == [LAST] * 40
    assert all(map(works, checked)) and all(map(echoes, kernel))
    for websocket in websockets:
        websocket.send("still here")
        assert websocket.recv(10) == "still here"
    sandbox.output("touch end")
    assert command.result(30) == (0, "ok")
    assert old.poll() is None
    assert "ERROR" not in own_node.log.read_text()


def test_the_old_process_ends_with_its_last_connection_and_leaves_nothing(platform):
    node, before = platform.node, platform.holdings()
    sandbox = platform.sandboxes().create(allow("allowed.example"))
    with stream(sandbox) as connection:
        old = node.reload()
        time.sleep(1.5)
        assert old.poll() is None and works(connection)
    assert old.wait(10) == 0
    assert sandbox.fetch("https://allowed.example")["path"] == "/"
    sandbox.sdk.kill()
    assert platform.holdings() == before


def test_a_removal_cuts_only_its_own_draining_connections_before_the_answer(
    own_node, origin, paused, held
):
    own_node.start()
    sandboxes = Sandboxes(own_node)
    sandbox = bind(
        sandboxes.create(*map(allow, ["allowed.example", "other.example", origin.name])), origin
    )
    doomed = sandboxes.create(allow("allowed.example"))
    sandbox.serve()
    kept, ruled = held(stream(sandbox)), held(stream(sandbox, "other.example", OTHER))
    secret, deleted = held(Connection(sandbox, origin)), held(stream(doomed))
    paused.open(secret)
    linked = held(Route.signed(sandbox, "path").websocket())
    first = own_node.reload()
    # The third process has to reach both of the others.
    later = held(stream(sandbox, "other.example", OTHER))
    second = own_node.reload()
    assert not any(map(was_reset, [kept, ruled, secret.sock, deleted, later]))

    sandbox.sdk.delete_egress_rules(["other.example"])
    assert was_reset(ruled) and was_reset(later) and not was_reset(secret.sock)
    sandbox.sdk.credential_vault.delete()
    assert was_reset(secret.sock)
    with own_node.api() as api:
        api.delete(f"/sandboxes/{sandbox.id}/links").raise_for_status()
    with pytest.raises(ConnectionClosedError):
        linked.recv(5)
    doomed.sdk.kill()
    assert works(kept) and first.poll() is None
    second.wait(10)


def test_the_new_configuration_and_policy_files_decide_draining_connections(own_node, held):
    policy = '[[allow]]\nhosts = ["allowed.example", "other.example", "example.com"]\n'
    sandbox = start_with(own_node, policy)
    kept, edited = held(stream(sandbox)), held(stream(sandbox, "example.com"))
    guarded = held(stream(sandbox, "other.example", OTHER))
    guardrail = 'default = "allow"\n[[deny]]\nhosts = ["other.example"]\n'
    (own_node.directory / "guardrail.toml").write_text(guardrail)
    files = {"policy_dir": "policies", "default_policy": "main", "guardrail": "guardrail.toml"}
    own_node.configure({"egress": files})
    own_node.reload()
    assert was_reset(guarded) and not was_reset(edited)
    rewrite_policy(sandbox, ', "example.com"', "")
    eventually(lambda: was_reset(edited))
    assert works(kept)

    own_node.configure({"egress": files | {"internal": [f"{SITE}/32"]}})
    own_node.reload()
    assert was_reset(kept)


@pytest.mark.parametrize("kind", ["signing", "api"])
def test_adding_a_key_cuts_nothing_and_removing_one_cuts_what_it_may_have_opened(own_node, kind):
    def with_keys(*keys):
        keys = [key * 32 for key in keys]
        tenants = {"tenant": [{"name": "acme", "api_keys": keys}]}
        own_node.configure(tenants if kind == "api" else {"gateway": {"signing_keys": keys}})

    with_keys("a")
    own_node.start()
    sandbox = Sandboxes(own_node).create()
    sandbox.serve()
    with Route.signed(sandbox, "path").websocket() as linked:
        with_keys("b", "a")
        own_node.reload()
        linked.send("still here")
        assert linked.recv(10) == "still here"
        with_keys("b")
        own_node.reload()
        with pytest.raises(ConnectionClosedError):
            linked.recv(5)


def test_a_resolver_s_tcp_connection_is_closed_so_that_it_moves(own_node):
    own_node.start()
    with Sandboxes(own_node).create().connect(SITE, 53) as connection:
        old = own_node.reload()
        assert connection.recv(1) == b""
    assert old.wait(10) == 0


def test_a_kept_alive_client_is_served_once_more_and_told_to_move(own_node, origin):
    own_node.start()
    sandbox = bind(Sandboxes(own_node).create(allow(origin.name)), origin)
    with Connection(sandbox, origin) as connection:
        assert connection.ask() == (200, b"ok")
        old = own_node.reload()
        connection.request("POST", "/", b"late")
        reply = connection.getresponse()
        assert (reply.read(), reply.will_close) == (b"ok", True)
    assert origin.last.authorization == BEARER
    assert old.wait(10) == 0


@pytest.mark.parametrize("end", ["timeout", "stop", "crash", "hang"])
def test_draining_connections_never_outlive_their_supervision(own_node, end):
    own_node.configure({"server": {"drain_timeout": "2s" if end == "timeout" else "1h"}})
    own_node.start()
    sandbox = Sandboxes(own_node).create(allow("allowed.example"))
    with stream(sandbox) as connection:
        old = own_node.reload()
        if end == "hang":
            old.send_signal(signal.SIGSTOP)
            with own_node.api() as api:
                api.put(f"/sandboxes/{sandbox.id}/networkpolicy", json={}).raise_for_status()
            assert old.poll() == -signal.SIGKILL
        elif end != "timeout":
            own_node.stop(signal.SIGTERM if end == "stop" else signal.SIGKILL)
            own_node.start()
        old.wait(10)
        with pytest.raises((OSError, IndexError)):
            works(connection)


def test_a_reload_that_leaves_no_time_to_drain_still_succeeds(own_node):
    own_node.configure({"server": {"drain_timeout": "0s"}})
    own_node.start()
    assert own_node.reload().wait(10) == 0


# The last is killed after it has attached its own programs, as it removes an orphan. By then a
# sandbox has lost its link, as one does that ends during the handover.
@pytest.mark.parametrize("failure", ["missing", "configuration", "subnet", "late"])
def test_if_the_new_process_fails_the_old_one_goes_on(own_node, installed, failure, held):
    pool = {"name": "warm", "image": "host", "size": 1}
    runc = own_node.directory / "runc"
    runc.write_text('#!/bin/sh\nexec runc "$@"\n')
    runc.chmod(0o755)
    settings = {"pool": [pool], "runtime": {"oci_runtime": str(runc)}}
    own_node.configure(settings)
    own_node.start()
    sandboxes = Sandboxes(own_node)
    sandbox = sandboxes.create(allow("allowed.example"), allow(OTHER, [ECHO_PORT]))
    relayed, forwarded = held(stream(sandbox)), held(sandbox.connect(OTHER, ECHO_PORT))
    if failure == "missing":
        installed(own_node.directory / "nothing")
    elif failure == "configuration":
        own_node.configure(settings | {"egress": {"guardrail": "missing.toml"}})
    elif failure == "subnet":
        own_node.configure(settings | {"network": {"subnet": "10.77.0.0/24"}})
    else:
        orphan = own_node.state / "node/runtime/runc/orphan"
        for made in [orphan, own_node.state / "node/runtime/pins/orphan"]:
            made.mkdir(parents=True)
        unlink = f"nsenter -t {own_node.pid(sandboxes.create().id)} -n ip link delete eth0"
        fail = f"*delete*orphan) {unlink}; kill -9 $PPID; exit"
        runc.write_text(f'#!/bin/sh\ncase "$*" in {fail} ;; esac\nexec runc "$@"\n')
    done = sandgate("reload", "--config", own_node.config)
    assert done.returncode == 1 and "the old process goes on" in done.stderr, done.stderr

    assert works(relayed) and echoes(forwarded)
    assert sandbox.fetch("https://allowed.example:8443")["path"] == "/"
    sandbox.sdk.delete_egress_rules([OTHER])
    assert sandbox.is_refused(OTHER, ECHO_PORT)
    assert sandboxes.create(allow(SITE)).fetch(SITE)["server"] == SITE
    with own_node.api() as api:
        eventually(lambda: api.get("/overview").json()["pools"][0]["ready"] == 1)

    installed(BINARY)
    runc.write_text('#!/bin/sh\nexec runc "$@"\n')
    own_node.configure(settings)
    own_node.reload()
    assert works(relayed)


def test_sighup_waits_for_an_answer_and_a_slow_hook_while_the_api_serves(own_node, held):
    sandbox = start_with(own_node, 'default = "ask"\n')
    api, old = held(own_node.api()), own_node.server
    asking = approvals.curling(sandbox, "https://allowed.example")
    asked = approvals.question(api, sandbox.id)
    hook = {"preStart": {"command": ["sleep", "4"]}}
    slow = api.post("/sandboxes", json=REQUEST | {"lifecycle": hook}).raise_for_status().json()

    old.send_signal(signal.SIGHUP)
    eventually(lambda: "handing over" in own_node.log.read_text())
    children = Path(f"/proc/{old.pid}/task").glob("*/children")
    pids = [int(pid) for file in children for pid in file.read_text().split()]
    [new] = [pid for pid in pids if b"--take-over" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    own_node.server = Successor(new)
    approvals.answer(api, asked)
    assert asking.result(30)[0] == 0
    assert old.wait(30) == 0
    assert api.get(f"/sandboxes/{slow['id']}").json()["status"]["state"] == "Running"


def test_a_stream_through_the_old_process_keeps_its_sandbox_from_idling(own_node, held):
    own_node.start()
    api = held(own_node.api())
    program = ["python3", "-c", (HARNESS / "lab/origin.py").read_text(), "8000"]
    idle = {"idleTimeoutSeconds": 1, "onIdle": "pause"}
    request = REQUEST | {"entrypoint": program, "lifecycle": {"idlePolicy": idle}}
    made = api.post("/sandboxes", json=request).raise_for_status().json()["id"]
    route = Route(f"http://{GATEWAY}/{made}/8000/")

    def state():
        return api.get(f"/sandboxes/{made}").json()["status"]["state"]

    eventually(lambda: route.get().is_success)
    with route.websocket():
        own_node.reload()
        time.sleep(3)
        assert state() == "Running"
    eventually(lambda: state() == "Paused")


def test_a_container_refuses_and_so_does_a_node_with_no_server(own_node, monkeypatch):
    assert "no server answers" in sandgate("reload", "--config", own_node.config).stderr
    monkeypatch.setenv("SANDGATE_CONTAINER", "1")
    own_node.start()
    assert "replace the container" in sandgate("reload", "--config", own_node.config).stderr
