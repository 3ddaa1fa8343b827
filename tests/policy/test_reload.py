"""Policy files that change while sandboxes run."""

import os

import pytest

from harness.cli import sandgate
from harness.lab.world import ECHO_PORT, SITE
from harness.sandboxes import REQUEST, Sandboxes
from harness.sockets import client
from harness.wait import eventually


def allowing(*hosts):
    return f"[[allow]]\nhosts = {list(hosts)}\n"


class Operated:
    def __init__(self, node):
        self.node, self.policies = node, node.directory / "policies"
        self.policies.mkdir()
        self.guardrail = node.directory / "guardrail.toml"
        self.guardrail.write_text('default = "allow"')

    def start(self):
        self.node.configure({"egress": {"policy_dir": "policies", "guardrail": "guardrail.toml"}})
        self.node.start()
        self.api = self.node.api()

    def create(self, name):
        return Sandboxes(self.node).create(default=None, extensions={"sandgate.policy": name})

    def problems(self):
        return self.api.get("/overview").json()["policyProblems"]


@pytest.fixture
def operated(own_node):
    return Operated(own_node)


def reaches(sandbox, host):
    return sandbox.run(f"curl -fsS --max-time 5 https://{host}")[0] == 0


def test_edits_reach_running_sandboxes_however_the_file_is_saved(operated):
    agent, base = operated.policies / "agent.toml", operated.node.directory / "base.toml"
    base.touch()
    agent.write_text(allowing("allowed.example"))
    operated.start()
    sandbox = operated.create("agent")
    assert not reaches(sandbox, "other.example")

    agent.write_text(allowing("other.example"))
    eventually(lambda: reaches(sandbox, "other.example"))
    assert not reaches(sandbox, "allowed.example")

    draft = operated.policies / ".agent.toml.swp"
    draft.write_text('include = ["../base.toml"]\n[ingress]\nports = [1]')
    draft.rename(agent)
    eventually(lambda: not reaches(sandbox, "other.example"))
    assert client().get(f"http://127.0.0.1:28888/{sandbox.id}/80/").status_code == 403

    base.write_text(allowing("shared.example"))
    eventually(lambda: reaches(sandbox, "shared.example"))
    operated.guardrail.write_text('default = "allow"\n[[deny]]\nhosts = ["shared.example"]')
    eventually(lambda: not reaches(sandbox, "shared.example"))


def test_a_config_map_swap_is_seen_and_a_file_that_goes_closes_its_sandboxes(operated):
    def publish(version, text):
        (operated.policies / version).mkdir()
        (operated.policies / version / "agent.toml").write_text(text)
        (operated.policies / "..data_tmp").symlink_to(version)
        (operated.policies / "..data_tmp").rename(operated.policies / "..data")

    publish("..1", allowing("allowed.example"))
    (operated.policies / "agent.toml").symlink_to("..data/agent.toml")
    operated.start()
    sandbox = operated.create("agent")
    publish("..2", f'[[allow]]\ncidrs = ["{SITE}/32"]\nports = [{ECHO_PORT}]')
    eventually(lambda: not sandbox.is_refused(SITE, ECHO_PORT))

    (operated.policies / "agent.toml").unlink()
    (operated.policies / "new.toml").write_text(allowing("other.example"))
    eventually(lambda: sandbox.is_refused(SITE, ECHO_PORT))
    eventually(lambda: operated.api.get("/overview").json()["policies"] == ["new"])
    assert reaches(operated.create("new"), "other.example")


def test_a_broken_edit_keeps_the_old_rules_and_holds_up_no_other_file(operated):
    for name in ["broken", "sound"]:
        (operated.policies / f"{name}.toml").write_text(allowing("allowed.example"))
    operated.start()
    broken, sound = operated.create("broken"), operated.create("sound")

    (operated.policies / "broken.toml").write_text('default = "allow"\n[[deny]]\nhost = "x"')
    operated.guardrail.unlink()
    (operated.policies / "sound.toml").write_text(allowing("other.example"))
    eventually(lambda: reaches(sound, "other.example"))
    assert reaches(broken, "allowed.example") and not reaches(broken, "other.example")
    missing, typo = operated.problems()
    assert "guardrail.toml" in missing and "broken.toml:3:1" in typo
    assert broken.id in sandgate("ls", "--config", operated.node.config).stdout
    assert f"keeping the old rules: {typo}" in operated.node.log.read_text()
    assert "sandgate_policy_problems 2\n" in operated.api.get("http://127.0.0.1:8080/metrics").text

    operated.guardrail.write_text('default = "allow"')
    (operated.policies / "broken.toml").write_text(allowing("other.example"))
    eventually(lambda: reaches(broken, "other.example"))
    assert operated.problems() == []


def test_a_file_that_is_being_rewritten_does_not_lose_its_denials(operated):
    block = operated.node.directory / "block.toml"
    block.write_text('[[deny]]\nhosts = "denied.example"')
    operated.guardrail.write_text('default = "allow"\ninclude = "block.toml"')
    operated.start()
    sandbox = Sandboxes(operated.node).create(default="allow")
    with block.open("w") as slowly:
        eventually(lambda: "has become empty" in str(operated.problems()))
        assert not reaches(sandbox, "denied.example")
        slowly.write("# Nothing is blocked.")
    eventually(lambda: reaches(sandbox, "denied.example"))


def test_rules_that_do_not_fit_a_new_guardrail_do_not_keep_the_old_one(operated):
    operated.start()
    sandbox = Sandboxes(operated.node).create()
    policy = f"/sandboxes/{sandbox.id}/networkpolicy"
    many = [{"action": "deny", "ports": [1000 + 2 * n]} for n in range(200)]
    operated.api.put(policy, json={"defaultAction": "allow", "egress": many}).raise_for_status()
    assert reaches(sandbox, "other.example")

    cidrs = [f"192.0.2.{2 * n}" for n in range(40)]
    denials = f'[[deny]]\nhosts = "other.example"\ncidrs = {cidrs}'
    operated.guardrail.write_text(f'default = "allow"\n{denials}')
    eventually(lambda: sandbox.id in str(operated.problems()))
    assert not reaches(sandbox, "other.example")
    operated.api.put(policy, json={"defaultAction": "allow"}).raise_for_status()
    assert reaches(sandbox, "allowed.example") and operated.problems() == []


def test_a_start_on_broken_files_uses_their_last_good_rules(operated):
    agent, base = operated.policies / "agent.toml", operated.node.directory / "base.toml"
    agent.write_text('include = ["../base.toml"]')
    base.write_text(allowing("other.example"))
    operated.start()
    sandbox = operated.create("agent")
    base.write_text(allowing("allowed.example"))
    operated.guardrail.write_text('default = "allow"\n[[deny]]\nhosts = ["denied.example"]')
    eventually(lambda: "guardrail.toml" in sandbox.output("dig denied.example"))
    eventually(lambda: reaches(sandbox, "allowed.example"))

    operated.node.stop()
    base.write_text("")
    for broken in [operated.guardrail, operated.policies / "unused.toml"]:
        broken.write_text("[[allow")
    operated.start()
    for each in [sandbox, operated.create("agent")]:
        assert reaches(each, "allowed.example") and not reaches(each, "other.example")
    assert not reaches(Sandboxes(operated.node).create(default="allow"), "denied.example")
    assert len(operated.problems()) == 3


def test_a_file_that_never_had_good_rules_closes_only_its_own_sandboxes(own_node):
    (own_node.directory / "policies").mkdir()
    for name in ["policies/agent.toml", "acme.toml"]:
        (own_node.directory / name).write_text("[[allow")
    acme = {"name": "acme", "api_keys": ["acme-key"]}
    config = {"egress": {"policy_dir": "policies"}, "tenant": [acme]}
    own_node.configure(config)
    own_node.start()
    key, own_node.key = own_node.key, "acme-key"
    of_acme = Sandboxes(own_node).create(default="allow")
    own_node.stop()

    acme["guardrail"] = "acme.toml"
    own_node.configure(config)
    own_node.start()
    assert not reaches(of_acme, "allowed.example")
    assert reaches(Sandboxes(own_node).create(default="allow"), "allowed.example")
    for caller, fields, file in [
        (key, {"extensions": {"sandgate.policy": "agent"}}, "agent.toml"),
        ("acme-key", {}, "acme.toml"),
    ]:
        headers = {"OPEN-SANDBOX-API-KEY": caller}
        reply = own_node.api().post("/sandboxes", json=REQUEST | fields, headers=headers)
        assert reply.status_code == 400 and f"{file} has an error" in reply.text

    (own_node.directory / "acme.toml").write_text('default = "allow"')
    eventually(lambda: reaches(of_acme, "allowed.example"))


def test_a_deleted_file_is_reported_and_its_old_rules_never_come_back(operated):
    agent = operated.policies / "agent.toml"
    agent.write_text(allowing("allowed.example"))
    operated.start()
    sandbox = operated.create("agent")
    agent.unlink()
    eventually(lambda: "agent.toml is missing" in str(operated.problems()))
    operated.node.stop()
    agent.write_text("[[allow")
    operated.start()
    assert not reaches(sandbox, "allowed.example")


@pytest.mark.parametrize("owner", [0, 1234])
def test_a_file_is_not_loaded_until_its_writer_has_closed_it(operated, owner):
    agent = operated.policies / "agent.toml"
    agent.write_text(allowing("allowed.example"))
    os.chown(agent, owner, owner)
    operated.start()
    sandbox = operated.create("agent")
    with agent.open("w") as slowly:
        print('default = "allow"', file=slowly, flush=True)
        eventually(lambda: "its writer has not closed it" in str(operated.problems()))
        assert not reaches(sandbox, "denied.example")
        print('[[deny]]\nhosts = ["denied.example"]', file=slowly, flush=True)
        operated.node.stop()
        operated.start()
        assert reaches(sandbox, "allowed.example") and not reaches(sandbox, "other.example")
    eventually(lambda: reaches(sandbox, "other.example"))
    assert not reaches(sandbox, "denied.example") and operated.problems() == []


def test_a_file_whose_own_test_fails_is_not_loaded(operated):
    test = '[[test]]\nrequest = "GET https://denied.example/"\nexpect = "deny"\n'
    agent = operated.policies / "agent.toml"
    agent.write_text(allowing("allowed.example") + test)
    operated.start()
    sandbox = operated.create("agent")
    agent.write_text(allowing("*.example") + test)
    eventually(lambda: "agent.toml:3: GET https://denied.example/" in str(operated.problems()))
    assert reaches(sandbox, "allowed.example") and not reaches(sandbox, "denied.example")
