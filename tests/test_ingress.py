"""Reaching a server inside a sandbox through the gateway."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.sync.client import connect

from lab.node import GATEWAY
from lab.world import ECHO_PORT, SITE
from support import REQUEST, Sandboxes, allow, ask, client, echoes, eventually


def route(form, sandbox, port=8000):
    """The URL, without its scheme, and the headers of one routing form."""
    label = f"{sandbox.id}-{port}"
    return {
        "path": (f"{GATEWAY}/{sandbox.id}/{port}", {}),
        "host": (GATEWAY, {"Host": f"{label}.sandbox.localhost:28888"}),
        "header": (GATEWAY, {"OpenSandbox-Ingress-To": label}),
    }[form]


def websocket(form, sandbox):
    base, headers = route(form, sandbox)
    base = headers.pop("Host", base)
    link = socket.create_connection(("127.0.0.1", 28888))
    return connect(f"ws://{base}/", sock=link, additional_headers=headers, ping_interval=None)


@pytest.fixture
def sandbox(sandboxes):
    sandbox = sandboxes.create()
    sandbox.serve()
    return sandbox


@pytest.mark.parametrize("form", ["path", "host", "header"])
def test_requests_event_streams_and_websockets_work_on_every_route(sandbox, form):
    base, headers = route(form, sandbox)
    with client(headers=headers) as http:
        assert http.get(f"http://{base}/a%2Fb?c=d").json()["path"] == "/a%2Fb?c=d"
        with http.stream("GET", f"http://{base}/events?pause=600") as events:
            assert next(events.iter_lines()) == "data: first"
    with websocket(form, sandbox) as peer:
        peer.send("hello")
        assert peer.recv(5) == "hello"


def test_i8_keys_tokens_and_forged_forwarding_headers_stay_outside(sandboxes, node):
    sandbox = sandboxes.create(secure_access=True)
    sandbox.serve()
    endpoint = sandbox.sdk.get_endpoint(8000)
    url = f"http://{endpoint.endpoint}/"
    assert client().get(url).status_code == 401

    tokens = endpoint.headers | sandbox.sdk.get_endpoint(44772).headers
    tokens |= sandbox.sdk.get_endpoint(18080).headers | {"OPEN-SANDBOX-API-KEY": node.key}
    forged = {"X-Forwarded-For": "forged", "X-Forwarded-User": "forged", "Forwarded": "forged"}
    reply = client().get(url, headers=tokens | forged | {"Authorization": "Bearer mine"})
    assert len(tokens) == 4
    assert not any(secret in reply.text for secret in [*tokens.values(), "forged"])
    assert reply.json()["headers"]["x-forwarded-for"] == "127.0.0.1"
    assert reply.json()["headers"]["authorization"] == "Bearer mine"


def test_execd_and_the_policy_api_each_need_their_own_token(sandboxes):
    sandbox, neighbour = sandboxes.create(), sandboxes.create()
    for port, path in [(44772, "ping"), (18080, "policy")]:
        endpoint = sandbox.sdk.get_endpoint(port)
        url = f"http://{endpoint.endpoint}/{path}"
        assert client().get(url, headers=endpoint.headers).status_code == 200
        for headers in [{}, neighbour.sdk.get_endpoint(port).headers]:
            assert client().get(url, headers=headers).status_code == 401
        sandbox.curl_fails(f"127.0.0.1:{port}/{path}")


def test_i10_failures_say_what_is_wrong_to_programs_and_to_browsers(sandbox):
    for path, status, code in [
        (f"{'a' * 20}/8000", 404, "SANDBOX_NOT_FOUND"),
        (f"{sandbox.id}/8001", 502, "PORT_NOT_LISTENING"),
    ]:
        reply = client().get(f"http://{GATEWAY}/{path}/")
        assert (reply.status_code, reply.json()["code"]) == (status, code)
        page = client().get(f"http://{GATEWAY}/{path}/", headers={"Accept": "text/html"})
        assert (page.status_code, page.headers["content-type"][:9]) == (status, "text/html")


def test_i10_a_sandbox_that_is_starting_answers_503(own_node, monkeypatch):
    gate, slow_runc = own_node.directory / "gate", own_node.directory / "runc"
    slow_runc.write_text(
        f'#!/bin/sh\nwhile [ -e {gate} ]; do sleep 0.05; done\nPATH=${{PATH#*:}} exec runc "$@"'
    )
    slow_runc.chmod(0o755)
    monkeypatch.setenv("PATH", str(own_node.directory), prepend=":")
    own_node.start()
    gate.touch()
    with own_node.api() as api:
        creating = threading.Thread(target=lambda: api.post("/sandboxes", json=REQUEST))
        creating.start()
        eventually(lambda: api.get("/sandboxes?state=pending").json()["items"])
        pending = api.get("/sandboxes").json()["items"][0]["id"]
        reply = client().get(f"http://{GATEWAY}/{pending}/8000/")
        gate.unlink()
        creating.join()
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")


def test_the_sdk_works_with_header_endpoints_on_a_gateway_that_wants_tokens(own_node):
    own_node.configure({"gateway": {"listen": "0.0.0.0:28888", "endpoint_style": "header"}})
    own_node.start()
    sandbox = Sandboxes(own_node).create()
    sandbox.serve()
    endpoint = sandbox.sdk.get_endpoint(8000)
    assert (
        client().get(f"http://{endpoint.endpoint}/", headers=endpoint.headers).json()["path"] == "/"
    )
    assert client().get(f"http://{GATEWAY}/{sandbox.id}/8000/").status_code == 401


@pytest.mark.slow
def test_i6_and_e11_ten_minutes_of_silence_close_nothing(sandboxes, world):
    silence = 605
    world.zone.add("idle.sites.example", "A", SITE, ttl=2)
    sandbox = sandboxes.create(allow("idle.sites.example"), timeout=None)
    sandbox.serve()
    sandbox.resolve("idle.sites.example")
    kernel, checked = sandbox.connect(SITE, ECHO_PORT), sandbox.tls("idle.sites.example", SITE)
    events = f"http://{route('path', sandbox)[0]}/events?pause={silence}"

    with ThreadPoolExecutor() as pool, websocket("host", sandbox) as peer:
        command = pool.submit(sandbox.sdk.commands.run, f"sleep {silence}; echo done")
        stream = pool.submit(client(timeout=silence + 60).get, events)
        time.sleep(silence)
        peer.send("still here")
        assert peer.recv(5) == "still here"
        assert command.result().text == "done"
        assert stream.result().text == "data: first\n\ndata: second\n\n"
    assert echoes(kernel)
    assert ask(checked, "idle.sites.example")[0] == 200
    assert not sandbox.is_refused(SITE, ECHO_PORT)
