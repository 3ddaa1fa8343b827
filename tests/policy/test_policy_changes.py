"""Changing a running sandbox's policy, and the operator's files beneath it."""

import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from opensandbox.exceptions import SandboxApiException

from harness.lab.network import sh
from harness.lab.world import ECHO_PORT, OTHER, PRIVATE, SITE, SITE_V6
from harness.sandboxes import REQUEST, Sandboxes, allow, deny
from harness.sockets import ask, client, echoes
from harness.vault import BEARER, bind, received
from harness.wait import eventually


def test_the_sdk_opens_and_closes_a_name_while_the_sandbox_runs(sandboxes):
    sandbox = sandboxes.create(allow("allowed.example"))
    sandbox.curl_fails("https://other.example")
    sandbox.sdk.patch_egress_rules([allow("other.example"), deny("allowed.example")])
    assert sandbox.sdk.get_egress_policy().egress == [
        allow("other.example"),
        deny("allowed.example"),
    ]
    assert sandbox.fetch("-4 https://other.example")["server"] == OTHER
    sandbox.curl_fails(f"--resolve allowed.example:443:{SITE} https://allowed.example")

    sandbox.sdk.delete_egress_rules(["other.example"])
    sandbox.curl_fails("https://other.example")
    assert sandbox.is_refused(OTHER, ECHO_PORT)


def test_both_places_show_and_change_one_policy(sandboxes, api):
    sandbox = sandboxes.create(default=None)
    path = f"/sandboxes/{sandbox.id}/networkpolicy"
    assert api.get(path).json()["policy"] == {"defaultAction": "allow", "egress": []}
    assert api.put(path, json={}).json()["mode"] == "deny_all"
    assert sandbox.is_refused(SITE, ECHO_PORT)
    api.patch(path, json=[{"action": "allow", "target": SITE}]).raise_for_status()
    assert sandbox.sdk.get_egress_policy().egress == [allow(SITE)]
    assert not sandbox.is_refused(SITE, ECHO_PORT)
    assert api.request("DELETE", path, json=[SITE]).json()["policy"]["egress"] == []


def test_a_bad_patch_names_its_fault_and_changes_nothing(sandboxes):
    sandbox = sandboxes.create(allow("allowed.example"))
    with pytest.raises(SandboxApiException, match="a wildcard must be") as refusal:
        sandbox.sdk.patch_egress_rules([allow("other.example"), allow("a*b.example")])
    assert refusal.value.status_code == 400
    assert sandbox.sdk.get_egress_policy().egress == [allow("allowed.example")]
    sandbox.curl_fails("https://other.example")


def test_racing_patches_lose_no_update(sandboxes):
    sandbox = sandboxes.create()
    names = {f"n{number}.example" for number in range(20)}
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(lambda name: sandbox.sdk.patch_egress_rules([allow(name)]), names))
    assert {rule.target for rule in sandbox.sdk.get_egress_policy().egress} == names


def test_a_connection_survives_when_its_port_changes_lane(sandboxes):
    sandbox = sandboxes.create(default="allow")
    in_kernel = sandbox.tls("allowed.example", SITE)
    sandbox.sdk.patch_egress_rules([deny("denied.example")])
    checked = sandbox.tls("allowed.example", SITE)
    assert ask(in_kernel, "allowed.example")[0] == 200
    sandbox.sdk.delete_egress_rules(["denied.example"])
    assert ask(checked, "allowed.example")[0] == ask(in_kernel, "allowed.example")[0] == 200


def test_a_restart_forgets_the_flows_of_the_dead_and_keeps_those_of_the_living(own_node):
    own_node.start()
    sandboxes = Sandboxes(own_node)
    living, dead = (sandboxes.create(allow(SITE), allow(SITE_V6)) for _ in range(2))

    def flows():
        return [
            sh("conntrack", "-L", "--orig-dst", site, "-f", family).count("\n")
            for site, family in [(SITE, "ipv4"), (SITE_V6, "ipv6")]
        ]

    for sandbox, site in product([living, dead], [SITE, SITE_V6]):
        with sandbox.connect(site, ECHO_PORT, socket.SOCK_DGRAM) as flow:
            assert echoes(flow)
    address = dead.address
    dead.sdk.kill()
    own_node.stop()
    own_node.start()
    assert flows() == [2, 2]

    assert sandboxes.create().address == address
    assert flows() == [1, 1]
    assert SITE in sh("conntrack", "-L", "--orig-src", living.address)


def test_the_next_owner_of_an_address_inherits_nothing(own_node, origin):
    own_node.configure({"network": {"subnet": "10.50.0.0/30"}})
    own_node.start()
    sandboxes = Sandboxes(own_node)
    old = bind(sandboxes.create(allow("allowed.example"), allow(origin.name)), origin)
    with_secret = received(old, origin)
    old.serve()
    old.resolve("allowed.example")
    with old.connect(SITE, ECHO_PORT, socket.SOCK_DGRAM) as flow:
        assert echoes(flow)
    address, execd, gateway = old.address, old.sdk.get_endpoint(44772), client()
    gateway.get(f"http://{old.sdk.get_endpoint(8000).endpoint}/").raise_for_status()
    assert SITE in sh("conntrack", "-L", "--orig-src", address)
    with own_node.api() as api:
        assert api.post("/sandboxes", json=REQUEST).json()["code"] == "NO_CAPACITY"
    old.sdk.kill()

    new = sandboxes.create(allow("allowed.example"), allow(origin.name))
    assert new.address == address
    assert sh("conntrack", "-L", "--orig-src", address) == ""
    assert new.is_refused(SITE, ECHO_PORT)
    without = received(bind(new, origin, {"type": "passthrough"}), origin)
    assert (with_secret.authorization, without.authorization) == (BEARER, "")
    assert without.peer != with_secret.peer
    assert gateway.get(f"http://{new.sdk.get_endpoint(8000).endpoint}/").status_code == 502
    for owner, status in [(old, 404), (new, 401)]:
        url = f"http://{execd.endpoint.replace(old.id, owner.id)}/ping"
        assert gateway.get(url, headers=execd.headers).status_code == status


FILES = {
    "guardrail": 'default = "allow"\n[[deny]]\nname = "never"\nhosts = ["denied.example"]',
    "policies/base": '[[allow]]\nhosts = ["allowed.example"]\n[ingress]\nports = [8000]',
    "policies/audit": 'mode = "audit"',
    "policies/office": """
        [[allow]]
        hosts = ["private.example"]
        private = true
        [[allow]]
        hosts = ["allowed.example"]
        ports = [8443]
        protocol = "tls"
        [[allow]]
        hosts = ["greeter.example", "other.example"]
        protocol = "tcp"
    """,
}


@pytest.fixture
def operated(own_node):
    (own_node.directory / "policies").mkdir()
    for name, text in FILES.items():
        (own_node.directory / f"{name}.toml").write_text(text)
    keys = {"policy_dir": "policies", "default_policy": "base", "guardrail": "guardrail.toml"}
    own_node.configure({"egress": keys})
    own_node.start()
    return Sandboxes(own_node)


def picks(name):
    return {"extensions": {"sandgate.policy": name}}


def test_guardrail_file_and_request_must_all_allow(operated):
    by_default = operated.create(default=None)
    assert by_default.fetch("https://allowed.example")["path"] == "/"
    by_default.curl_fails("https://other.example")
    assert client().get(f"http://127.0.0.1:28888/{by_default.id}/9000/").status_code == 403

    both = operated.create(allow("other.example"), **picks("base"))
    both.curl_fails("https://allowed.example")
    both.curl_fails("https://other.example")

    own = operated.create(allow("other.example"), allow("denied.example"))
    assert own.fetch("https://other.example")["path"] == "/"
    assert "sandgate: never" in own.output("dig denied.example")


def test_audit_mode_logs_names_and_never_loosens_the_guardrail(operated):
    sandbox = operated.create(default=None, **picks("audit"))
    assert sandbox.fetch("-4 https://other.example")["server"] == OTHER
    assert not sandbox.is_refused(OTHER, ECHO_PORT)
    sandbox.curl_fails(f"--resolve denied.example:443:{OTHER} https://denied.example")
    assert sandbox.is_refused(PRIVATE, ECHO_PORT)
    for flow in ["tls other.example:443", f"tcp other.example:{ECHO_PORT}"]:
        eventually(lambda flow=flow: f"would deny {flow}" in operated.node.log.read_text())


def test_a_file_can_open_a_private_name_and_choose_a_port_s_protocol(operated):
    sandbox = operated.create(default=None, **picks("office"))
    assert sandbox.fetch("https://private.example")["server"] == PRIVATE
    assert sandbox.fetch("-4 https://allowed.example:8443")["server"] == SITE
    sandbox.curl_fails(f"--resolve shared.example:8443:{SITE} https://shared.example:8443")
    assert sandbox.output("head -c 9 </dev/tcp/greeter.example/443") == "220 hello"
    assert sandbox.is_refused(OTHER, 443)
    sandbox.resolve("other.example")
    assert sandbox.fetch(f"https://{OTHER}")["server"] == OTHER


def test_a_name_outside_the_policy_directory_is_refused(operated):
    with operated.node.api() as api:
        reply = api.post("/sandboxes", json=REQUEST | picks("../guardrail"))
    assert (reply.status_code, reply.json()["code"]) == (400, "INVALID_POLICY")


def test_a_guardrail_cannot_be_in_audit_mode(own_node):
    (own_node.directory / "guardrail.toml").write_text('mode = "audit"')
    own_node.configure({"egress": {"guardrail": "guardrail.toml"}})
    with pytest.raises(RuntimeError, match="a guardrail is always enforced"):
        own_node.start()


def test_a_sandbox_whose_file_has_gone_comes_back_closed(operated):
    sandbox = operated.create(default=None, **picks("audit"))
    operated.node.stop()
    (operated.node.directory / "policies/audit.toml").unlink()
    operated.node.start()
    assert sandbox.is_refused(SITE, ECHO_PORT)
    assert "audit.toml is missing" in operated.node.log.read_text()
