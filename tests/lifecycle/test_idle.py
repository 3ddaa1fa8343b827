"""Renewing on access, pausing when idle, and waking."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from harness.lab import origin
from harness.lab.node import GATEWAY
from harness.sandboxes import REQUEST
from harness.sockets import client
from harness.wait import eventually

PROBE = """
import http.server, json, os
class Probe(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        print("asked", flush=True)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"active": not os.path.exists("/done")}).encode())
    def do_POST(self):
        open("/done", "w").close()
        self.send_response(204)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", 8000), Probe).serve_forever()
"""
ORIGIN = Path(origin.__file__).read_text()
SOON = {"idleTimeoutSeconds": 1, "onIdle": "pause"}


class Served:
    def __init__(self, api, program, fields):
        request = REQUEST | {"entrypoint": ["python3", "-c", program, "8000"]} | fields
        self.id = api.post("/sandboxes", json=request).raise_for_status().json()["id"]
        self.api, self.path = api, f"/sandboxes/{self.id}"
        self.url = f"http://{GATEWAY}/{self.id}/8000/"

    @property
    def state(self):
        return self.api.get(self.path).json()["status"]["state"]

    @property
    def left(self):
        expiry = datetime.fromisoformat(self.api.get(self.path).json()["expiresAt"])
        return expiry - datetime.now(UTC)

    def answers(self):
        return client().get(self.url).status_code == 200

    def knock_in_vain(self):
        wrong = {"OpenSandbox-Secure-Access": "wrong"}
        assert client().get(self.url, headers=wrong).status_code == 401
        assert client().get(f"{self.url}zzzzzz/sg{'a' * 26}/").status_code == 401
        malformed = {"OpenSandbox-Ingress-To": f"{self.id}-0"}
        assert client().get(f"http://{GATEWAY}/", headers=malformed).status_code == 400


@pytest.fixture
def serve(api):
    made = []

    def serve(program=ORIGIN, **fields):
        made.append(Served(api, program, fields))
        return made[-1]

    yield serve
    for sandbox in made:
        api.delete(sandbox.path)


def test_an_idle_sandbox_is_paused_and_requests_wake_it(serve):
    sandbox = serve(lifecycle={"idlePolicy": SOON})
    eventually(sandbox.answers)
    eventually(lambda: sandbox.state == "Paused")
    sandbox.knock_in_vain()
    assert sandbox.state == "Paused"
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: sandbox.answers(), range(8)))

    with client(timeout=10).stream("GET", f"{sandbox.url}events?pause=2.5") as reply:
        assert [line for line in reply.iter_lines() if line] == ["data: first", "data: second"]
    eventually(lambda: sandbox.state == "Paused")


def test_waking_can_be_asked_for_alone_or_declined(serve):
    wake_only = serve(lifecycle={"idlePolicy": {}})
    sleeper = serve(lifecycle={"idlePolicy": SOON | {"wakeOnAccess": False}})
    eventually(wake_only.answers)
    eventually(lambda: sleeper.state == "Paused")
    assert client().get(sleeper.url).json()["code"] == "SANDBOX_PAUSED"
    assert wake_only.api.post(f"{wake_only.path}/pause").status_code == 202
    assert wake_only.answers()


def test_a_probe_that_reports_work_keeps_a_sandbox_awake(serve):
    policy = SOON | {"activeProbe": {"port": 8000, "path": "/busy"}}
    sandbox = serve(PROBE, lifecycle={"idlePolicy": policy})
    eventually(lambda: client().put(sandbox.url).status_code == 501)

    def asked():
        return sandbox.api.get(f"{sandbox.path}/diagnostics/logs").json()["content"].count("asked")

    eventually(lambda: asked() >= 2)
    assert sandbox.state == "Running"
    client().post(sandbox.url)
    eventually(lambda: sandbox.state == "Paused")


@pytest.mark.parametrize(
    "fields",
    [
        {"lifecycle": {"renewalPolicy": {"extendSeconds": 900}}},
        {"extensions": {"access.renew.extend.seconds": "900"}},
    ],
)
def test_only_an_admitted_request_renews_and_never_shortens(serve, fields):
    brief, long = serve(timeout=60, **fields), serve(timeout=7200, **fields)
    brief.knock_in_vain()
    eventually(long.answers)
    time.sleep(0.2)
    assert brief.left < timedelta(seconds=61)
    brief.answers()
    eventually(lambda: timedelta(seconds=880) < brief.left < timedelta(seconds=901))
    assert long.left > timedelta(seconds=7000)
