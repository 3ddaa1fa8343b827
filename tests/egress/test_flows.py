"""The server's flow log, and allowing what it shows was denied."""

import json

from harness.cli import sandgate
from harness.lab.node import GATEWAY
from harness.lab.world import ECHO_PORT, OTHER, PRIVATE, SITE
from harness.mocks.recorder import Recorder
from harness.sandboxes import Sandboxes, allow
from harness.sockets import client
from harness.wait import eventually

DENIAL = ("kind", "host", "address", "port", "method", "path")


def flows(api, sandbox, **query):
    return api.get(f"/sandboxes/{sandbox.id}/flows", params=query).json()["items"]


def test_every_kind_of_verdict_is_kept_with_its_rule_and_no_query(sandboxes, api):
    sandbox = sandboxes.create()
    web = [{"action": "allow", "target": "allowed.example", "ports": [80, 443]}]
    api.patch(f"/sandboxes/{sandbox.id}/networkpolicy", json=web).raise_for_status()
    sandbox.serve()
    sandbox.fetch("-4 https://allowed.example")
    sandbox.fetch("-4 'http://allowed.example/a?hidden=1'")
    sandbox.curl_fails("https://denied.example")
    assert sandbox.is_refused(SITE, ECHO_PORT)
    link = api.get(f"/sandboxes/{sandbox.id}/endpoints/8000?expires=4000000000").json()["url"]
    client().get(f"{link}b?hidden=1").raise_for_status()
    client().get(f"http://{GATEWAY}/{sandbox.id}/44772/ping")
    sandbox.sdk.kill()

    rule, default = "allow allowed.example (networkPolicy)", "default deny (networkPolicy)"
    expected = {
        ("dns", "allow", rule, "allowed.example", None, None),
        ("dns", "deny", default, "denied.example", None, None),
        ("tls", "allow", rule, "allowed.example", 443, None),
        ("http", "allow", rule, "allowed.example", 80, "/a"),
        ("tcp", "deny", default, "allowed.example", ECHO_PORT, None),
        ("ingress", "allow", "signed link", None, 8000, "/b"),
        ("ingress", "deny", "MISSING_TOKEN", None, 44772, "/ping"),
    }
    fields = ("kind", "verdict", "rule", "host", "port", "path")
    eventually(lambda: expected <= {tuple(map(flow.get, fields)) for flow in flows(api, sandbox)})
    text = json.dumps(flows(api, sandbox))
    assert "hidden" not in text and link.split("/")[-2] not in text
    assert any(flow.get("bytes_received") for flow in flows(api, sandbox, kind="tls"))
    assert {flow["verdict"] for flow in flows(api, sandbox, verdict="DENY", since="1h")} == {"deny"}
    assert flows(api, sandbox, since="2999-01-01T00:00:00Z") == []
    assert api.get("/sandboxes/never/flows").status_code == 404
    assert api.get("/flows?since=yesterday").status_code == 400


def test_pages_and_the_stream_miss_nothing(sandboxes, api):
    sandbox = sandboxes.create()
    sandbox.output("for n in 1 2 3 4 5; do dig +short $n.example; done")
    path, query, hosts = f"/sandboxes/{sandbox.id}/flows", {"kind": "dns", "limit": 2}, []
    while "next" in (page := api.get(path, params=query).json()):
        hosts += [flow["host"] for flow in page["items"]]
        query["cursor"] = page["next"]
    assert sorted([*hosts, page["items"][0]["host"]]) == [f"{n}.example" for n in range(1, 6)]

    sandbox.resolve("between.example")
    with api.stream("GET", path, params=query | {"follow": True, "cursor": page["head"]}) as reply:
        events = (json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data:"))
        assert next(events)["host"] == "between.example"
        sandbox.resolve("live.example")
        assert next(events)["host"] == "live.example"


def test_a_search_pages_through_the_flows_that_have_all_its_words(sandboxes, api):
    sandbox = sandboxes.create()
    sandbox.output("dig +short a.one.example b.two.example c.one.example d.two.example")
    assert sandbox.is_refused(OTHER, ECHO_PORT)
    path, query = f"/sandboxes/{sandbox.id}/flows", {"search": "ONE.ex  default", "limit": 1}
    first = api.get(path, params=query).json()
    second = api.get(path, params=query | {"cursor": first["next"]}).json()
    hosts = {flow["host"] for flow in first["items"] + second["items"]}
    assert (hosts, "next" in second) == ({"a.one.example", "c.one.example"}, False)
    eventually(lambda: flows(api, sandbox, search=f"{OTHER}:{ECHO_PORT}"))
    # Neither a field's name nor a wildcard of SQL matches.
    assert [flows(api, sandbox, search=text) for text in ["verdict", "%", "_ne.ex"]] == [[]] * 3
    assert api.get(path, params={"search": "x" * 501}).status_code == 400


def test_an_entry_is_allowed_just_as_the_log_gives_it(sandboxes, api):
    sandbox = sandboxes.create(allow("allowed.example"))
    sandbox.fetch("-4 http://allowed.example")
    sandbox.curl_fails("-4 http://allowed.example:9")
    sandbox.curl_fails("https://denied.example")
    sandbox.curl_fails(f"--resolve shared.example:80:{SITE} http://shared.example/a")
    assert sandbox.is_refused(OTHER, ECHO_PORT)
    eventually(lambda: flows(api, sandbox, kind="tcp", verdict="deny"))
    path = f"/sandboxes/{sandbox.id}/allow"
    entries = [flow for flow in flows(api, sandbox) if flow["kind"] != "ingress"]
    for entry in entries:
        assert api.post(path, json=entry).status_code == 200, entry
    sandbox.fetch("https://denied.example")
    sandbox.fetch("http://shared.example/a")
    assert not sandbox.is_refused(OTHER, ECHO_PORT)

    failed = entries[0] | {"error": "connection refused"}
    assert api.post(path, json=failed).status_code == 200
    assert "hots" in api.post(path, json=entries[0] | {"hots": "a"}).json()["message"]
    over_quota = api.post(path, json=entries[0] | {"rule": "quota: dns_per_second"})
    assert (over_quota.status_code, "quota" in over_quota.text) == (409, True)


def test_flows_survive_a_restart_reach_both_sinks_and_teach_a_policy(own_node, world, tmp_path):
    with Recorder(world) as hook:
        sinks = {"file": "flows.jsonl", "webhook": f"{hook.url}/hook"}
        own_node.configure({"flows": sinks})
        own_node.start()
        sandbox = Sandboxes(own_node).create(allow("allowed.example"))
        sandbox.fetch("https://allowed.example")
        sandbox.curl_fails("https://denied.example")
        eventually(lambda: any(b"denied.example" in request.body for request in hook.requests))
        assert not any(b"allowed.example" in request.body for request in hook.requests)
    own_node.stop()
    own_node.start()

    stored = sandgate("flows", sandbox.id, "--json", "--config", own_node.config).stdout
    assert "denied.example" in stored
    assert "denied.example" in (own_node.directory / "flows.jsonl").read_text()
    (tmp_path / "learned.toml").write_text(sandgate("policy", "learn", "-", input=stored).stdout)
    for host, verdict in [("allowed", "allow"), ("denied", "deny")]:
        probe = f"GET https://{host}.example/"
        explained = sandgate("policy", "explain", tmp_path / "learned.toml", probe, "--json")
        assert json.loads(explained.stdout)["verdict"] == verdict


def test_a_denial_can_be_allowed_only_where_the_operator_s_files_permit(own_node):
    guardrail = 'default = "allow"\n[[deny]]\nname = "never"\nhosts = ["denied.example"]'
    (own_node.directory / "guardrail.toml").write_text(guardrail)
    own_node.configure({"egress": {"guardrail": "guardrail.toml"}})
    own_node.start()
    sandbox, api = Sandboxes(own_node).create(), own_node.api()
    sandbox.curl_fails("https://allowed.example")
    sandbox.curl_fails("https://denied.example")
    assert sandbox.is_refused(OTHER, ECHO_PORT)
    eventually(lambda: flows(api, sandbox, kind="tcp"))
    denials = {
        flow.get("host", flow.get("address")): {key: flow[key] for key in DENIAL if key in flow}
        for flow in flows(api, sandbox, verdict="deny")
    }

    def permit(denial, **query):
        return api.post(f"/sandboxes/{sandbox.id}/allow", json=denial, params=query)

    refused = permit(denials["denied.example"])
    assert (refused.status_code, "never" in refused.text) == (409, True)
    assert permit({"kind": "tcp", "address": PRIVATE, "port": 80}).status_code == 409
    assert permit({"kind": "dns", "host": "*.example"}).status_code == 400
    assert permit(denials["allowed.example"], dryRun=True).json()["ports"] == [80, 443]
    sandbox.curl_fails("https://allowed.example")

    for name in ["allowed.example", OTHER]:
        permit(denials[name]).raise_for_status()
    sandbox.fetch("https://allowed.example")
    assert not sandbox.is_refused(OTHER, ECHO_PORT) and sandbox.is_refused(OTHER, 80)
    effective = api.get(f"/sandboxes/{sandbox.id}/effective-policy").json()
    assert effective["files"][0]["texts"][0]["text"] == guardrail
    assert [rule["ports"] for rule in effective["networkPolicy"]["egress"]] == [[7000], [80, 443]]
    assert sandbox.sdk.get_egress_policy().egress[1].target == "allowed.example"
