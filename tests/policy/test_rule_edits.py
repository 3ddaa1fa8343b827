"""An edit of a sandbox's own rules does what it says, and a read shows what is really open."""

import json

import pytest
from opensandbox.exceptions import SandboxApiException

from harness.cli import sandgate
from harness.lab.network import sh
from harness.lab.node import Node
from harness.lab.world import ECHO_PORT, LINK_LOCAL, NAME_SERVER, OTHER, PRIVATE, SITE
from harness.sandboxes import allow, deny
from harness.wait import eventually

FILES = {
    "guardrail": 'default = "allow"\n[[deny]]\nname = "never"\nhosts = ["denied.example"]',
    "policies/agent": """
        [[allow]]
        hosts = ["allowed.example", "*.sites.example"]
        [[allow]]
        hosts = ["other.example"]
        methods = ["GET"]
        [[deny]]
        hosts = ["paste.sites.example"]
    """,
    "policies/open": 'default = "allow"\n[[deny]]\nhosts = ["other.example"]\nports = [22]',
}


@pytest.fixture(scope="module")
def shared_node(world):
    node = Node(world)
    (node.directory / "policies").mkdir()
    for name, text in FILES.items():
        (node.directory / f"{name}.toml").write_text(text)
    node.configure({"egress": {"policy_dir": "policies", "guardrail": "guardrail.toml"}})
    node.start()
    yield node
    node.close()


def under(sandboxes, name, *rules, default=None):
    return sandboxes.create(*rules, default=default, extensions={"sandgate.policy": name})


def refusal(call, *arguments):
    with pytest.raises(SandboxApiException) as caught:
        call(*arguments)
    assert caught.value.status_code == 409
    return str(caught.value)


def test_a_patch_replaces_only_the_rule_with_its_target_and_ports(sandboxes):
    sandbox = sandboxes.create(deny(OTHER), default="allow")
    sandbox.sdk.patch_egress_rules([deny(SITE, [ECHO_PORT])])
    sandbox.sdk.patch_egress_rules([deny(SITE, [7001])])
    assert sandbox.is_refused(SITE, ECHO_PORT)
    sandbox.sdk.patch_egress_rules([deny(OTHER, [7001]), allow(OTHER, [8443])])
    assert sandbox.is_refused(OTHER, ECHO_PORT)
    assert sandbox.fetch(f"https://{OTHER}:8443")["server"] == OTHER

    sandbox.sdk.patch_egress_rules([allow(SITE, [ECHO_PORT])])
    rules = [rule for rule in sandbox.sdk.get_egress_policy().egress if rule.target == SITE]
    assert rules == [allow(SITE, [ECHO_PORT]), deny(SITE, [7001])]


def test_an_empty_target_deletes_the_rules_that_have_only_ports(sandboxes, api):
    sandbox = sandboxes.create(deny(None, [ECHO_PORT]), deny(OTHER), default="allow")
    blank = [{"action": "deny", "target": "", "ports": [8443]}]
    api.patch(f"/sandboxes/{sandbox.id}/networkpolicy", json=blank).raise_for_status()
    assert sandbox.is_refused(SITE, ECHO_PORT) and sandbox.is_refused(SITE, 8443)
    sandbox.sdk.delete_egress_rules([""])
    assert not sandbox.is_refused(SITE, ECHO_PORT) and sandbox.is_refused(OTHER, ECHO_PORT)


def test_deleting_what_a_file_allows_names_the_file_and_the_call_that_works(sandboxes):
    sandbox = under(sandboxes, "agent")
    for target in ["allowed.example", "www.sites.example", "*.sites.example"]:
        message = refusal(sandbox.sdk.delete_egress_rules, [target])
        assert "agent.toml" in message and "patch_egress_rules" in message
    sandbox.sdk.delete_egress_rules(["shared.example"])

    sandbox.sdk.patch_egress_rules([deny("allowed.example")])
    sandbox.curl_fails("https://allowed.example")
    sandbox.sdk.delete_egress_rules(["allowed.example"])
    assert sandbox.fetch("-4 https://allowed.example")["server"] == SITE

    narrowed = under(sandboxes, "agent", allow("allowed.example"), default="deny")
    narrowed.sdk.delete_egress_rules(["allowed.example"])
    narrowed.curl_fails("https://allowed.example")


def test_a_partial_denial_does_not_let_a_delete_leave_its_target_open(sandboxes, api):
    sandbox = under(sandboxes, "agent")
    path = f"/sandboxes/{sandbox.id}"
    partial = {"action": "deny", "target": "allowed.example", "ports": [22]}
    api.patch(f"{path}/networkpolicy", json=[partial]).raise_for_status()

    def own_rules():
        return api.get(f"{path}/effective-policy").json()["networkPolicy"].get("egress", [])

    message = refusal(sandbox.sdk.delete_egress_rules, ["allowed.example"])
    assert "agent.toml" in message and "networkpolicy/rules" in message
    assert own_rules() == [partial]
    api.request("DELETE", f"{path}/networkpolicy/rules", json=partial).raise_for_status()
    assert own_rules() == []


def test_deleting_a_denial_of_all_the_open_ports_reopens_its_target(sandboxes, api):
    sandbox = under(sandboxes, "agent")
    denial = {"action": "deny", "target": "allowed.example", "ports": [80, 443]}
    api.patch(f"/sandboxes/{sandbox.id}/networkpolicy", json=[denial]).raise_for_status()
    sandbox.curl_fails("https://allowed.example")
    sandbox.sdk.delete_egress_rules(["allowed.example"])
    assert sandbox.fetch("-4 https://allowed.example")["server"] == SITE


def test_deleting_a_wildcard_over_what_a_file_allows_is_refused(sandboxes):
    sandbox = under(sandboxes, "agent")
    assert "agent.toml" in refusal(sandbox.sdk.delete_egress_rules, ["*.example"])
    sandbox.sdk.delete_egress_rules(["*.shared.example"])


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (allow("shared.example"), "agent.toml"),
        (allow("paste.sites.example"), "agent.toml"),
        (allow(SITE, [ECHO_PORT]), "agent.toml"),
        (allow(None, [22]), "agent.toml"),
        (allow("denied.example"), "guardrail.toml"),
    ],
)
def test_an_allow_that_a_file_denies_is_refused_whole(sandboxes, rule, cause):
    sandbox = under(sandboxes, "agent", default="deny")
    assert cause in refusal(sandbox.sdk.patch_egress_rules, [allow("allowed.example"), rule])
    sandbox.curl_fails("https://allowed.example")
    sandbox.sdk.patch_egress_rules([allow("*.example")])
    assert sandbox.fetch("-4 https://allowed.example")["server"] == SITE


def test_an_allow_of_a_closed_address_is_refused(sandboxes):
    sandbox = sandboxes.create()
    assert "allow_internal" in refusal(sandbox.sdk.patch_egress_rules, [allow(LINK_LOCAL)])
    sandbox.sdk.patch_egress_rules([allow(PRIVATE), allow("localhost")])
    assert not sandbox.is_refused(PRIVATE, ECHO_PORT)


def test_a_read_shows_what_the_files_and_the_own_rules_open_together(sandboxes, api):
    sandbox = under(sandboxes, "agent")
    policy = sandbox.sdk.get_egress_policy()
    names = ["allowed.example", "other.example", "*.sites.example"]
    assert policy.default_action == "deny"
    assert policy.egress == [deny("paste.sites.example"), *map(allow, names)]

    sandbox.sdk.patch_egress_rules([deny("other.example"), deny("ads.sites.example")])
    status = api.get(f"/sandboxes/{sandbox.id}/networkpolicy").json()
    assert status["mode"] == "enforcing"
    assert status["conditions"] == ["allow GET other.example on ports 80, 443"]
    assert status["policy"]["egress"] == [
        {"action": "deny", "target": "paste.sites.example"},
        {"action": "allow", "target": "allowed.example", "ports": [80, 443]},
        {"action": "deny", "target": "other.example"},
        {"action": "deny", "target": "ads.sites.example"},
        {"action": "allow", "target": "*.sites.example", "ports": [80, 443]},
    ]

    # The SDK cannot show a name's ports, and must not call a name closed that is mostly open.
    policy = under(sandboxes, "open").sdk.get_egress_policy()
    assert (policy.default_action, policy.egress) == ("allow", [deny("denied.example")])


def test_an_allowed_name_with_a_closed_address_is_told_the_true_cause(sandboxes, api):
    sandbox = sandboxes.create(allow("private.example"), allow("link-local.example"))
    assert "private address: name its CIDR" in sandbox.run("curl -s http://private.example")[1]
    for name in ["private.example", "link-local.example"]:
        sandbox.curl_fails(f"https://{name}")
        sandbox.curl_fails(f"http://{name}:{ECHO_PORT}")

    def causes():
        flows = api.get(f"/sandboxes/{sandbox.id}/flows", params={"verdict": "deny"}).json()
        return {(it["address"], it["port"], it["rule"].split(":")[0]) for it in flows["items"]}

    eventually(lambda: len(causes()) >= 5)
    assert causes() == {
        *((PRIVATE, port, "private address") for port in [80, 443, ECHO_PORT]),
        *((LINK_LOCAL, port, "internal address") for port in [443, ECHO_PORT]),
    }


def test_explain_judges_the_address_of_an_allowed_name(node, tmp_path):
    file, resolv_conf = tmp_path / "office.toml", tmp_path / "resolv.conf"
    file.write_text('[[allow]]\nhosts = ["private.example", "allowed.example", "gone.example"]')
    resolv_conf.write_text(f"nameserver {NAME_SERVER}\n")

    def explain(request, *options):
        return sandgate("policy", "explain", file, request, *options)

    sh("mount", "--bind", str(resolv_conf), "/etc/resolv.conf")
    try:
        for request in ["GET https://private.example/", "tcp://private.example:443"]:
            assert explain(request).stdout.startswith("deny: private address: name its CIDR")
        assert json.loads(explain("https://allowed.example", "--json").stdout)["verdict"] == "allow"
        unknown = explain("https://gone.example")
        assert unknown.stdout.startswith("allow") and "private = true" in unknown.stderr
        assert "private address" in explain("https://gone.example", "--address", PRIVATE).stdout
    finally:
        sh("umount", "/etc/resolv.conf")
