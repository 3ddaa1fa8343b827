"""Hooks, diagnostics and metadata."""

import signal

import pytest
from opensandbox.models.sandboxes import SandboxLifecycle

from harness.lab.node import GATEWAY
from harness.observe import cgroups
from harness.sandboxes import REQUEST, Sandboxes, allow
from harness.sockets import client
from harness.wait import eventually

UNTIL_GO = ["sh", "-c", "until [ -e /shared/go ]; do sleep 0.05; done; exit $(cat /shared/go)"]


def status(api, sandbox):
    return api.get(f"/sandboxes/{sandbox}").json()["status"]


def diagnostic(api, sandbox, kind):
    return api.get(f"/sandboxes/{sandbox}/diagnostics/{kind}").json()["content"]


def test_pre_start_runs_under_the_policy_and_before_the_entrypoint(api):
    hook = (
        "curl -fsS https://allowed.example -o /dev/null && echo $WHO >/ran; ! curl denied.example"
    )
    request = {
        "env": {"WHO": "the hook"},
        "entrypoint": ["sh", "-c", "cat /ran; exec sleep infinity"],
        "lifecycle": {"preStart": {"command": ["sh", "-c", hook]}},
        "networkPolicy": {"egress": [{"action": "allow", "target": "allowed.example"}]},
    }
    made = api.post("/sandboxes", json=REQUEST | request).json()["id"]
    eventually(lambda: diagnostic(api, made, "logs").endswith("the hook\n"))
    api.delete(f"/sandboxes/{made}")


@pytest.fixture
def slow_start(own_node):
    """Creates a sandbox whose hook ends with the code that is written to `go`."""
    shared = own_node.directory / "shared"
    shared.mkdir()
    own_node.configure({"storage": {"allowed_host_paths": [str(shared)]}})
    own_node.start()

    def create(name):
        volume = {"name": "v", "mountPath": "/shared", "host": {"path": str(shared / name)}}
        request = {"volumes": [volume], "lifecycle": {"preStart": {"command": UNTIL_GO}}}
        with own_node.api() as api:
            made = api.post("/sandboxes", json=REQUEST | request).json()
        assert made["status"]["state"] == "Pending"
        return made["id"], shared / name / "go"

    return create


def test_a_slow_pre_start_finishes_after_the_answer(own_node, slow_start):
    (good, go), (bad, fail), (unwanted, _), (cut, _) = map(slow_start, "abcd")
    with own_node.api() as api:
        assert client().get(f"http://{GATEWAY}/{good}/80/").status_code == 503
        assert api.delete(f"/sandboxes/{unwanted}").status_code == 204
        for path, code in [(go, "0"), (fail, "9")]:
            path.with_suffix(".new").write_text(code)
            path.with_suffix(".new").rename(path)
        eventually(lambda: status(api, good)["state"] == "Running")
        eventually(lambda: status(api, bad)["reason"] == "PRE_START_FAILED")
        assert "9" in status(api, bad)["message"]
    own_node.stop(signal.SIGKILL)
    own_node.start()
    with own_node.api() as api:
        assert [status(api, made)["state"] for made in (good, cut)] == ["Running", "Failed"]
    assert cgroups(good) and not any(map(cgroups, [bad, unwanted, cut]))


def test_periodic_hooks_never_overlap_report_failures_and_survive_a_restart(own_node):
    own_node.start()
    slow = "mkdir /lock || touch /overlap; sleep 1.5; rmdir /lock; echo >>/runs"
    hooks = [
        {"name": "slow", "schedule": "@every 1s", "command": ["sh", "-c", slow]},
        {"name": "bad", "schedule": "@every 1s", "command": ["sh", "-c", "echo 'a\nb'; exit 5"]},
    ]
    sandbox = Sandboxes(own_node).create(lifecycle=SandboxLifecycle(periodic=hooks))
    eventually(lambda: sandbox.run("wc -l </runs")[1] == "2")
    assert sandbox.run("test -e /overlap")[0] == 1
    with own_node.api() as api:
        assert 'HOOK_FAILED The hook "bad" exited with code 5. a b' in diagnostic(
            api, sandbox.id, "events"
        )
    own_node.stop()
    own_node.start()
    with own_node.api() as api:
        eventually(lambda: "HOOK_FAILED" in diagnostic(api, sandbox.id, "events"))


def test_diagnostics_outlive_the_entrypoint(sandboxes, api):
    script = r"printf 'one\377\n'; until [ -e /go ]; do sleep 0.05; done; sleep 0.2; echo two >&2"
    sandbox = sandboxes.create(allow("allowed.example"), entrypoint=["sh", "-c", script])
    eventually(lambda: diagnostic(api, sandbox.id, "logs") == "one\ufffd\n")
    context = api.get(f"/sandboxes/{sandbox.id}/diagnostics/context").json()
    assert (context["backendType"], context["state"]) == ("local", "Running")
    for action in ["pause", "resume"]:
        api.post(f"/sandboxes/{sandbox.id}/{action}")
    sandbox.output("touch /go")
    eventually(lambda: status(api, sandbox.id)["state"] == "Terminated")
    assert diagnostic(api, sandbox.id, "logs") == "one\ufffd\ntwo\n"
    reasons = [line.split()[1] for line in diagnostic(api, sandbox.id, "events").splitlines()]
    assert reasons == ["STARTING", "STARTED", "PAUSED", "RESUMED", "EXITED"]


def test_metadata_is_patched_whole_or_not_at_all(sandboxes, api):
    extensions = {"opensandbox.extensions.note": "kept"}
    sandbox = sandboxes.create(metadata={"a": "1", "b": "2"}, extensions=extensions)
    path = f"/sandboxes/{sandbox.id}/metadata"
    assert api.patch(path, json={"a": None, "b": "no spaces"}).status_code == 400
    assert api.patch(path, json={f"k{n}": "" for n in range(1023)}).status_code == 400
    patched = api.patch(path, json={"b": None, "c": "3", "absent": None}).json()
    assert (patched["metadata"], patched["extensions"]) == ({"a": "1", "c": "3"}, extensions)
