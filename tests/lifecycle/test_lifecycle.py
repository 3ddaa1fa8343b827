"""The lifecycle API: create, get, list, renew, expire and delete."""

from datetime import UTC, datetime, timedelta

import pytest
from opensandbox.exceptions import SandboxApiException

from harness.lab.network import sh
from harness.lab.node import API, GATEWAY
from harness.lab.world import ECHO_PORT, OTHER, SITE
from harness.observe import cgroups, footprint, held_by_server
from harness.sandboxes import REQUEST, Sandboxes, allow
from harness.sockets import client
from harness.wait import eventually


def test_get_and_list_show_what_was_created(sandboxes, api):
    made = [sandboxes.create(metadata={"suite": "list", "n": str(n)}) for n in range(3)]
    info = made[0].sdk.get_info()
    assert (info.status.state, info.image.image, info.metadata["n"]) == ("Running", "host", "0")
    assert abs(info.expires_at - info.created_at - timedelta(minutes=10)) < timedelta(seconds=1)

    def ids(**query):
        return [item["id"] for item in api.get("/sandboxes", params=query).json()["items"]]

    assert ids(metadata="suite=list", pageSize=2) == [made[2].id, made[1].id]
    assert ids(metadata="suite=list", pageSize=2, page=2) == [made[0].id]
    assert ids(metadata="suite=list&n=1", state=["paused", "running"]) == [made[1].id]
    assert ids(metadata="suite=list", state="Failed") == []


def test_every_route_but_health_needs_the_key(node):
    http = client(base_url=f"http://{API}")
    assert http.get("/health").json() == {"status": "healthy"}
    for path in ["/v1/sandboxes", "/sandboxes", "/metrics", "/v1/nope"]:
        reply = http.get(path, headers={"X-Request-ID": "mine"})
        assert (reply.status_code, reply.json()["code"]) == (401, "MISSING_API_KEY")
        assert reply.headers["x-request-id"] == "mine"
        assert http.get(path, headers={"OPEN-SANDBOX-API-KEY": "x"}).status_code == 401
    assert http.get("/sandboxes", headers={"X-API-Key": node.key}).status_code == 200


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"image": None}, 422, "image"),
        ({"entrypoint": []}, 422, "entrypoint"),
        ({"timeout": 5}, 422, "timeout"),
        ({"timeout": 2**62}, 400, "timeout"),
        ({"image": {"uri": "Not an image"}}, 400, "Not an image"),
        ({"entrypoint": ["no-such-program"]}, 400, "no-such-program"),
        ({"entrypoint": ["a\0b"]}, 400, "NUL"),
        ({"env": {"A=B": "c"}}, 400, "A=B"),
        ({"metadata": {"a b": "c"}}, 400, "a b"),
        ({"resourceLimits": {"memory": "x"}}, 400, "resourceLimits.memory"),
        ({"networkPolicy": {"egress": [{"action": "allow"}]}}, 400, "target"),
        (
            {"networkPolicy": {"egress": [{"action": "deny", "target": "a/b"}]}},
            400,
            "egress[0].target",
        ),
        ({"networkpolicy": {}}, 400, "networkpolicy"),
        ({"resourceLimits": {"gpu": "1"}}, 501, "resourceLimits.gpu"),
        ({"volumes": [{"name": "v", "mountPath": "/v"}]}, 400, "either host or pvc"),
        ({"volumes": [{"name": "v", "mountPath": "/v", "ossfs": {}}]}, 501, "ossfs"),
        ({"volumes": [{"name": "v", "mountPath": "/v", "host": {"path": "/"}}]}, 400, "allow"),
        ({"snapshotId": "s"}, 422, "snapshotId"),
        ({"snapshotId": "s", "image": None}, 404, "snapshot"),
        ({"metadata": {"opensandbox.io/id": "x"}}, 400, "reserved"),
        ({"env": {"OPENSANDBOX_EGRESS_DENY_WEBHOOK": "x"}}, 501, "DENY_WEBHOOK"),
        ({"resourceRequests": {"cpu": "1"}}, 501, "resourceRequests"),
        ({"extensions": {"poolRef": "warm"}}, 400, "warm"),
        ({"extensions": {"bootstrap.execd.isolation": "enable"}}, 501, "isolation"),
        ({"extensions": {"access.renew.extend.seconds": "5"}}, 400, "300 to 86400"),
        ({"lifecycle": {"postStop": {}}}, 400, "postStop"),
        ({"lifecycle": {"preStart": {"command": []}}}, 400, "preStart: command"),
        ({"lifecycle": {"preStart": {"command": ["sh", "-c", "echo no; exit 4"]}}}, 400, "no"),
        (
            {"lifecycle": {"periodic": [{"name": "a", "schedule": "x", "command": ["true"]}]}},
            400,
            "periodic[0]: schedule",
        ),
        ({"lifecycle": {"idlePolicy": {"idleTimeoutSeconds": 5}}}, 400, "onIdle"),
        ({"platform": {"os": "windows", "arch": "amd64"}}, 501, "windows"),
    ],
)
def test_a_bad_create_names_its_cause_and_leaves_nothing(api, node, change, status, cause):
    before = footprint(node), api.get("/sandboxes").json()
    reply = api.post("/sandboxes", json=REQUEST | change)
    assert (reply.status_code, set(reply.json())) == (status, {"code", "message"})
    assert cause in reply.json()["message"]
    assert (footprint(node), api.get("/sandboxes").json()) == before


def test_other_bad_requests_get_a_code_and_a_message(api, sandboxes):
    own = f"/sandboxes/{sandboxes.create(timeout=None).id}"
    for method, path, body, status in [
        ("POST", "/sandboxes", "{", 422),
        ("POST", "/sandboxes", " " * (1 << 20) + "{}", 413),
        ("GET", "/sandboxes?page=0", "", 422),
        ("GET", "/sandboxes/%ff", "", 400),
        ("GET", "/sandboxes/nope", "", 404),
        ("GET", "/nope", "", 404),
        ("PUT", "/sandboxes", "", 405),
        ("GET", f"{own}/endpoints/70000", "", 400),
        ("POST", f"{own}/renew-expiration", '{"expiresAt": "2001-01-01T00:00:00Z"}', 400),
        ("POST", f"{own}/renew-expiration", '{"expiresAt": "2999-01-01T00:00:00Z"}', 409),
        ("POST", f"{own}/resume", "", 409),
        ("POST", f"{own}/snapshots", '{"name": ""}', 400),
        ("GET", f"{own}/endpoints/80?expires=1", "", 400),
        ("GET", f"{own}/endpoints/80?expires=9999999999&use_server_proxy=true", "", 400),
        ("GET", f"{own}/diagnostics/logs?scope=kernel", "", 400),
        ("PATCH", f"{own}/metadata", '{"opensandbox.io/id": "x"}', 400),
        ("GET", "/templates", "", 501),
    ]:
        reply = api.request(method, path, content=body)
        assert (reply.status_code, set(reply.json())) == (status, {"code", "message"}), path


def test_a_misplaced_secret_is_not_quoted(api):
    reply = api.post("/sandboxes", json=REQUEST | {"image": {"uri": "a", "auth": "me:hunter2"}})
    assert ("image.auth" in reply.text, "hunter2" in reply.text) == (True, False)


def test_the_sdk_shows_why_a_request_was_refused(sandboxes):
    with pytest.raises(SandboxApiException, match="at least 60 seconds"):
        sandboxes.create(timeout=timedelta(seconds=5))


def test_a_sandbox_expires_at_its_renewed_time(sandboxes, api):
    brief, extended = sandboxes.create(), sandboxes.create()
    extended.sdk.renew(timedelta(seconds=1))
    renewed = extended.sdk.renew(timedelta(hours=1))
    assert renewed.expires_at > datetime.now(UTC) + timedelta(minutes=59)
    brief.sdk.renew(timedelta(seconds=1))
    eventually(lambda: api.get(f"/sandboxes/{brief.id}").status_code == 404)
    assert cgroups(brief.id) == []
    assert extended.output("echo alive") == "alive"


def test_an_entrypoint_that_ends_is_reported_and_its_resources_are_freed(sandboxes):
    script = "until [ -e /go ]; do sleep 0.05; done; sleep 0.2; echo last words; exit 3"
    sandbox = sandboxes.create(entrypoint=["sh", "-c", script])
    sandbox.output("touch /go")
    eventually(lambda: sandbox.sdk.get_info().status.state == "Failed")
    assert sandbox.sdk.get_info().status.message.endswith("code 3. Its last output: last words")
    assert cgroups(sandbox.id) == []
    assert client().get(f"http://{GATEWAY}/{sandbox.id}/80/").json()["code"] == "SANDBOX_STOPPED"


def test_an_entrypoint_that_runs_and_fails_at_once_is_not_a_bad_request(api):
    for _ in range(6):
        reply = api.post("/sandboxes", json=REQUEST | {"entrypoint": ["sh", "-c", "exit 127"]})
        assert reply.status_code == 202
        api.delete(f"/sandboxes/{reply.json()['id']}")


def test_killing_sandboxes_and_stopping_leaves_nothing_behind(own_node):
    bare = footprint(own_node)
    own_node.start()
    idle, held = footprint(own_node), held_by_server(own_node)
    with Sandboxes(own_node) as sandboxes:
        for sandbox in [sandboxes.create(allow("allowed.example")) for _ in range(3)]:
            sandbox.serve()
            sandbox.fetch("https://allowed.example:8443")
            hold = f"exec 3<>/dev/tcp/{SITE}/443 4<>/dev/tcp/{SITE}/53; sleep 99"
            sandbox.output(f"({hold}) & curl -sN 'https://allowed.example/events?pause=99' &")
            client().get(f"http://{GATEWAY}/{sandbox.id}/8000/").raise_for_status()
            assert cgroups(sandbox.id)
        busy = footprint(own_node)
        assert busy["processes"] and busy["files"] != idle["files"]
        assert held_by_server(own_node)["entries"] > held["entries"]

    assert footprint(own_node) == idle
    assert not any(cgroups(sandbox.id) for sandbox in sandboxes.made)
    eventually(lambda: held_by_server(own_node) == held)
    assert own_node.stop() == 0
    assert footprint(own_node) == bare


def test_a_failed_create_removes_the_volume_that_it_made_and_no_other(api, node):
    def create(claim, **fields):
        volume = {"name": "v", "mountPath": "/v", "pvc": {"claimName": claim}}
        return api.post("/sandboxes", json=REQUEST | {"volumes": [volume]} | fields)

    api.delete(f"/sandboxes/{create('earlier').json()['id']}")
    for claim, stays in [("earlier", True), ("unwanted", False)]:
        assert create(claim, entrypoint=["no-such-program"]).status_code == 400
        assert (node.state / "data/volumes" / claim).exists() == stays


def test_a_stray_that_cannot_be_removed_does_not_stop_the_server(own_node):
    stuck = own_node.state / "node/runtime/bundles/stray/busy"
    stuck.mkdir(parents=True)
    sh("mount", "-t", "tmpfs", "none", str(stuck))
    own_node.start()
    sh("umount", str(stuck))
    assert "cannot recover stray" in own_node.log.read_text()
    assert Sandboxes(own_node).create().output("echo up") == "up"


def test_metrics_count_sandboxes_verdicts_and_requests(own_node):
    own_node.start()
    sandbox = Sandboxes(own_node).create(allow("allowed.example"))
    sandbox.fetch("https://allowed.example")
    assert sandbox.is_refused(OTHER, ECHO_PORT)
    bearer = {"Authorization": f"Bearer {own_node.key}"}
    expected = {
        'sandgate_sandboxes{state="Running"} 1',
        'sandgate_flows_total{kind="tls",verdict="allow"} 1',
        'sandgate_flows_total{kind="tcp",verdict="deny"} 1',
        'sandgate_gateway_requests_total{status="2xx"} 2',
        "sandgate_create_seconds_count 1",
    }
    http = client(headers=bearer)
    eventually(lambda: expected <= set(http.get(f"http://{API}/metrics").text.splitlines()))


def test_the_debug_log_follows_a_create_and_leaves_keys_and_queries_out(own_node, monkeypatch):
    monkeypatch.setenv("SANDGATE_LOG", "debug")
    own_node.start()
    sandbox = Sandboxes(own_node).create()
    with own_node.api() as api:
        api.get("/sandboxes", params={"search": "private-query"}).raise_for_status()
        api.get(f"/sandboxes/{sandbox.id}/proxy/9/private-path")
    lines = own_node.log.read_text().splitlines()
    steps = [line for line in lines if f'operation="create" sandbox="{sandbox.id}"' in line]
    assert "api_request{method=POST" in steps[0]
    for step in ["policy in force", "entrypoint started", "record stored"]:
        assert any(step in line for line in steps), step
    for private in [own_node.key, "private-query", "private-path"]:
        assert not any(private in line for line in lines)
