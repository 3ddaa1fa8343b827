"""The policy of a sandbox that is made from a snapshot, and whose request names none."""

import json
import sqlite3
from contextlib import closing, contextmanager

import pytest

from harness.lab.node import Node
from harness.lab.world import PRIVATE
from harness.sandboxes import REQUEST
from harness.tenants import create, holder, run, snapshot_of
from harness.wait import eventually

LENDING = """
[[allow]]
hosts = ["allowed.example"]
[[secret]]
name = "token"
source = { file = "../token" }
hosts = ["allowed.example"]
auth = "bearer"
"""
ALLOWED, OTHER = "https://allowed.example", "https://other.example"
ACME = {"name": "acme", "api_keys": ["acme-key"], "guardrail": "acme.toml", "policies": ["lending"]}
CONFIG = {"egress": {"policy_dir": "policies"}, "tenant": [ACME]}


@pytest.fixture(scope="module")
def shared(world):
    with closing(Node(world)) as node:
        (node.directory / "policies").mkdir()
        files = {
            "policies/lending.toml": LENDING,
            "policies/unlisted.toml": LENDING,
            "acme.toml": 'default = "allow"\n[[deny]]\nhosts = ["other.example"]',
            "token": "operator-token",
        }
        for name, text in files.items():
            (node.directory / name).write_text(text)
        node.configure(CONFIG)
        node.start()
        yield node


@pytest.fixture
def operator(shared):
    with shared.namespace.entered(), shared.api() as api:
        yield api


@contextmanager
def configured(node, **changes):
    def restart(config):
        node.stop()
        node.configure(config)
        node.start()

    restart(CONFIG | changes)
    try:
        yield
    finally:
        restart(CONFIG)


def own(*targets):
    return {"networkPolicy": {"egress": [{"action": "allow", "target": it} for it in targets]}}


def file(name):
    return {"extensions": {"sandgate.policy": name}}


def restore(api, snapshot, **fields):
    return create(api, image=None, snapshotId=snapshot, **fields)


def refusal(api, snapshot):
    reply = api.post("/sandboxes", json=REQUEST | {"image": None, "snapshotId": snapshot})
    assert (reply.status_code, reply.json().get("code")) == (400, "INVALID_POLICY")
    return reply.json()["message"]


def fetch(api, sandbox, url):
    """What the origin saw of the request. Empty if it was denied."""
    return run(api, sandbox, f"curl -fsS --max-time 10 {url}").stdout


def test_a_copy_gets_the_policy_file_and_its_secrets_until_the_file_is_gone(shared, operator):
    path = shared.directory / "policies/passing.toml"
    path.write_text(LENDING)
    eventually(lambda: "passing" in operator.get("/overview").json()["policies"])
    snapshot = snapshot_of(operator, create(operator, **file("passing")))
    copy = restore(operator, snapshot)
    assert not fetch(operator, copy, OTHER)
    assert "authorization" in fetch(operator, copy, ALLOWED)

    path.unlink()
    eventually(lambda: "passing" not in operator.get("/overview").json()["policies"])
    assert "passing.toml is gone" in refusal(operator, snapshot)
    assert fetch(operator, restore(operator, snapshot, **own("other.example")), OTHER)

    path.write_text("[[allow")
    eventually(lambda: "passing.toml:" in operator.get("/overview").text)
    assert "passing.toml" in refusal(operator, snapshot)
    path.unlink()


def test_a_tenant_s_rules_gain_no_rights_in_the_operator_s_copy(shared, operator):
    acme = holder("acme-key")
    rules = own("allowed.example", "other.example", f"{PRIVATE}/32")
    snapshot = snapshot_of(acme, create(acme, **rules))
    copy = restore(operator, snapshot)
    for each in [copy, restore(operator, snapshot_of(operator, copy))]:
        reached = [bool(fetch(operator, each, url)) for url in [ALLOWED, OTHER, PRIVATE]]
        assert reached == [True, False, False]
    assert acme.get(f"/sandboxes/{copy}").status_code == 404
    with configured(shared, tenant=[]):
        assert "acme is no longer configured" in refusal(operator, snapshot)


def test_a_snapshot_lends_no_file_or_secret_that_its_tenant_may_not_pick(shared, operator):
    acme = holder("acme-key")
    picked, open_to_all = (
        snapshot_of(acme, create(acme, **fields)) for fields in [file("lending"), {}]
    )
    assert "authorization" in fetch(acme, restore(acme, picked), ALLOWED)

    egress = CONFIG["egress"] | {"default_policy": "unlisted"}
    with configured(shared, egress=egress, tenant=[ACME | {"policies": []}]):
        assert "lending.toml is not listed" in refusal(acme, picked)
        by_default = snapshot_of(acme, create(acme))
        for api, snapshot in [(acme, by_default), (operator, by_default), (acme, open_to_all)]:
            copy = restore(api, snapshot)
            seen = fetch(api, copy, ALLOWED)
            assert "headers" in seen and "authorization" not in seen
            assert not fetch(api, copy, "https://example.com")


def test_a_snapshot_that_was_stored_without_its_source_gets_the_default_policy(shared, operator):
    snapshot = snapshot_of(operator, create(operator, **own()))
    shared.stop()
    with closing(sqlite3.connect(shared.state / "sandgate.db")) as database, database:
        [[text]] = database.execute("SELECT record FROM snapshots WHERE id = ?", [snapshot])
        then = ["id", "sandbox", "name", "tenant", "runtime", "image", "created_at", "status"]
        record = json.dumps({field: json.loads(text)[field] for field in then})
        database.execute("UPDATE snapshots SET record = ? WHERE id = ?", [record, snapshot])
    shared.start()

    assert fetch(operator, restore(operator, snapshot), OTHER)
    assert operator.get(f"/snapshots/{snapshot}").json()["mode"] == "full"
    reply = operator.post("/sandboxes", json={"snapshotId": snapshot})
    assert (reply.status_code, "resourceLimits is required" in reply.text) == (422, True)
