"""Each part is killed in turn."""

import os
import signal
import socket
from datetime import timedelta

import pytest

from harness.checks import serve
from harness.lab.cluster_release import SANDBOXES
from harness.lab.world import ECHO_PORT, OTHER, SITE
from harness.observe import capture
from harness.sandboxes import allow
from harness.sockets import client, echoes
from harness.vault import BEARER, bind, received
from harness.wait import eventually


def replica(release, pod):
    """A client of one API pod."""
    api = release.api()
    api.base_url = f"http://{pod['status']['podIP']}:8080/v1"
    return api


def test_killing_the_agent_opens_nothing(either_node, create_on, api, origin, platform):
    sandbox = bind(create_on(either_node, allow(SITE), allow(origin.name)), origin)
    doomed = create_on(either_node)
    serve(sandbox, "hello")
    stream, address = sandbox.connect(SITE, ECHO_PORT), sandbox.address
    either_node.stop(signal.SIGKILL)
    try:
        with capture(either_node) as reached:
            for port in [80, 443, ECHO_PORT]:
                assert sandbox.is_refused(OTHER, port)
            assert sandbox.is_refused(OTHER, 53, socket.SOCK_DGRAM)
            # Only the agent may check a name, so the web lanes are closed even where allowed.
            assert sandbox.is_refused(origin.address, 443)
        assert not {OTHER, origin.address} & set(reached)
        assert echoes(stream)
        with either_node.namespace.entered(), socket.socket() as visitor:
            visitor.settimeout(0.5)
            assert visitor.connect_ex((address, 8000)) != 0

        path = f"/sandboxes/{sandbox.id}"
        opening = [{"action": "allow", "target": OTHER}]
        assert api.patch(f"{path}/networkpolicy", json=opening).status_code == 503
        assert api.post(f"{path}/pause").status_code == 503
        assert api.get(path).json()["status"]["state"] == "Running"
        assert api.delete(f"/sandboxes/{doomed.id}").status_code == 204
        assert [item["id"] for item in api.get("/sandboxes").json()["items"]] == [sandbox.id]
        eventually(lambda: doomed.id not in platform.first_processes(), 60)
    finally:
        either_node.start()
    assert echoes(stream)
    assert sandbox.is_refused(OTHER, ECHO_PORT)
    assert received(sandbox, origin).authorization == BEARER


def test_killing_the_api_replicas_loses_nothing(cluster, release, sandboxes, origin):
    sandbox = bind(sandboxes.create(allow(origin.name), metadata={"team": "red"}), origin)
    sandbox.sdk.patch_egress_rules([allow("allowed.example")])
    sandbox.sdk.renew(timedelta(hours=2))
    paths = ["", "/networkpolicy", "/endpoints/44772", "/endpoints/80?expires=4000000000"]

    def answers(pod):
        with replica(release, pod) as api:
            replies = [api.get(f"/sandboxes/{sandbox.id}{path}") for path in paths]
        return [reply.raise_for_status().json() for reply in replies]

    def restarts():
        return [
            pod["status"]["containerStatuses"][0]["restartCount"] for pod in release.pods("api")
        ]

    first, second = release.pods("api")
    acknowledged, before = answers(first), restarts()
    os.kill(cluster.pid(first), signal.SIGKILL)
    assert answers(second) == acknowledged
    with replica(release, second) as api:
        rules = [{"action": "allow", "target": "other.example"}]
        api.patch(f"/sandboxes/{sandbox.id}/networkpolicy", json=rules).raise_for_status()
    acknowledged = answers(second)
    os.kill(cluster.pid(second), signal.SIGKILL)
    # Traffic needs no API replica.
    assert sandbox.fetch("-4 https://other.example")["server"] == OTHER

    eventually(lambda: restarts() == [count + 1 for count in before], 120)
    release.settle()
    assert [answers(pod) for pod in release.pods("api")] == [acknowledged] * 2
    assert received(sandbox, origin).authorization == BEARER
    assert sandboxes.create().output("echo alive") == "alive"


def test_watches_resume_after_the_apiserver_restarts(cluster, release, sandboxes, api):
    def containers():
        pods = [pod for role in ["api", "gateway", "agent"] for pod in release.pods(role)]
        return [pod["status"]["containerStatuses"][0]["containerID"] for pod in pods]

    sandbox, before = sandboxes.create(allow("allowed.example")), containers()
    waiting = sandbox.new_socket(OTHER)
    cluster.control.kill_apiserver()
    try:
        assert sandbox.fetch("-4 https://allowed.example")["server"] == SITE
        rules = [{"action": "allow", "target": OTHER}]
        assert api.patch(f"/sandboxes/{sandbox.id}/networkpolicy", json=rules).status_code == 503
        with waiting, pytest.raises(ConnectionRefusedError):
            waiting.connect((OTHER, ECHO_PORT))
    finally:
        cluster.control.start_apiserver()

    # Only a watch can tell the agent of this edit, and the gateways of a new sandbox.
    policy = {"defaultAction": "deny", "egress": rules}
    cluster.patch("sandboxes", SANDBOXES, sandbox.id, {"spec": {"networkPolicy": policy}})
    eventually(lambda: not sandbox.is_refused(OTHER, ECHO_PORT), 120)
    later = sandboxes.create()
    serve(later, "hello")
    for pod in release.pods("gateway"):
        url = f"http://{pod['status']['podIP']}:28888/{later.id}/8000/"
        assert client().get(url).text == "hello"
    assert containers() == before
