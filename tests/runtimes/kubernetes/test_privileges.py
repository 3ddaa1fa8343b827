"""What each role, and a sandbox, is kept from."""

import base64
import json
from pathlib import Path

import httpx
import pytest

from harness.chart_values import ACME_KEY
from harness.lab.cluster import path
from harness.lab.cluster_release import NAMESPACE, SANDBOXES
from harness.sandboxes import allow
from harness.vault import SECRET, STEM, bind

KUBERNETES_TOKEN = "var/run/secrets/kubernetes.io/serviceaccount/token"
SANDGATE_TOKEN = "var/run/secrets/sandgate/token"
CONFIG = "etc/sandgate/config/sandgate.toml"


def read(cluster, pod, file):
    return Path(f"/proc/{cluster.pid(pod)}/root", file).read_text()


def ask_the_api(release, token, route, message=None):
    """As an agent does."""
    url = f"https://{release.pods('api')[0]['status']['podIP']}:28890/{route}"
    with httpx.Client(http1=False, http2=True, verify=False, timeout=60) as http:
        return http.post(url, json=message, headers={"Authorization": f"Bearer {token}"})


def test_a_pod_has_no_token_and_its_secret_is_sealed_elsewhere(cluster, node, sandboxes, origin):
    sandbox = bind(sandboxes.create(allow(origin.name), env={"WORD": STEM}), origin)
    assert sandbox.run("ls /var/run/secrets /run/secrets")[1].count("No such file") == 2
    pod = node.pod(sandbox.id)
    assert [list(volume.keys() - {"name"}) for volume in pod["spec"]["volumes"]] == [["hostPath"]]

    [secret] = cluster.items("secrets", SANDBOXES)
    stored = [base64.b64decode(value).decode() for value in secret["data"].values()]
    everything = json.dumps([pod, cluster.get("sandboxes", SANDBOXES, sandbox.id), stored])
    assert STEM not in everything
    assert base64.b64encode(SECRET.encode()).decode()[:12] not in everything


@pytest.mark.parametrize("role", ["agent", "gateway"])
def test_only_the_api_writes_or_holds_api_keys(cluster, release, role):
    pod = release.pods(role)[0]
    assert ACME_KEY in read(cluster, release.pods("api")[0], CONFIG)
    assert ACME_KEY not in read(cluster, pod, CONFIG)
    assert release.key not in Path(f"/proc/{cluster.pid(pod)}/environ").read_text()

    with cluster.control.client(read(cluster, pod, KUBERNETES_TOKEN)) as own:
        assert own.get(path("sandboxes", SANDBOXES)).status_code == 200
        for namespace in [NAMESPACE, SANDBOXES, "kube-system"]:
            assert own.get(path("secrets", namespace)).status_code == 403
            assert own.get(path("secrets", namespace, "sandgate-api")).status_code == 403
            for kind in ["pods", "secrets", "sandboxes", "batchsandboxes", "pools"]:
                assert own.post(path(kind, namespace), json={}).status_code == 403
                assert own.put(path(kind, namespace, "any"), json={}).status_code == 403
                assert own.delete(path(kind, namespace, "any")).status_code == 403
        keys = own.get(path("secrets", NAMESPACE, "sandgate-keys"))
        assert keys.status_code == {"agent": 403, "gateway": 200}[role]


def test_the_api_has_no_rights_outside_its_namespaces(cluster, release):
    with cluster.control.client(read(cluster, release.pods("api")[0], KUBERNETES_TOKEN)) as own:
        assert own.get(path("pods", SANDBOXES)).status_code == 200
        for place in [path("pods"), path("nodes"), path("secrets", "kube-system", "any")]:
            assert own.get(place).status_code == 403
        for namespace in [NAMESPACE, "default"]:
            assert own.post(path("pods", namespace), json={}).status_code == 403


def test_an_agent_is_heard_only_about_its_own_node(
    cluster, release, node, routed_node, create_on, origin
):
    near, far = (bind(create_on(it, allow(origin.name)), origin) for it in [node, routed_node])
    agents = [release.pods("agent", it.worker)[0] for it in [node, routed_node]]
    token, far_token = (read(cluster, agent, SANDGATE_TOKEN) for agent in agents)
    assert list(ask_the_api(release, token, "vaults").json()) == [near.id]
    assert list(ask_the_api(release, far_token, "vaults").json()) == [far.id]
    keys = [ask_the_api(release, it, "enrol").json()["vault_key"] for it in [token, far_token]]
    assert keys[0] != keys[1]

    stored = cluster.get("sandboxes", SANDBOXES, far.id)
    paused = stored | {"spec": stored["spec"] | {"paused": True}}
    for route, message in [
        ("save", {"before": stored["spec"], "after": paused, "sequence": 1 << 62}),
        ("remove", {"namespace": SANDBOXES, "name": far.id}),
    ]:
        assert ask_the_api(release, token, route, message).status_code == 403
    assert cluster.get("sandboxes", SANDBOXES, far.id) == stored

    account = ["create", "token", f"--namespace={NAMESPACE}", "--audience=sandgate"]
    for stranger in [
        read(cluster, agents[0], KUBERNETES_TOKEN),
        cluster.kubectl(*account, "sandgate-gateway").strip(),
        # It is bound to no pod, and so to no node.
        cluster.kubectl(*account, "sandgate-agent").strip(),
    ]:
        assert ask_the_api(release, stranger, "vaults").status_code == 401
