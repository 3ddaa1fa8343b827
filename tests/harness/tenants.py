"""Calling the API under one key or another."""

from harness.cli import sandgate
from harness.lab.node import API
from harness.sandboxes import REQUEST
from harness.sockets import client
from harness.wait import eventually

SMALL = {"resourceLimits": {"cpu": "100m", "memory": "256Mi"}}


def holder(key):
    return client(base_url=f"http://{API}/v1", headers={"OPEN-SANDBOX-API-KEY": key}, timeout=60)


def create(api, **fields):
    return api.post("/sandboxes", json=REQUEST | SMALL | fields).raise_for_status().json()["id"]


def run(api, sandbox, script):
    key = api.headers["OPEN-SANDBOX-API-KEY"]
    return sandgate("exec", "--server", API, "--api-key", key, sandbox, "sh", "-c", script)


def snapshot_of(api, sandbox):
    made = api.post(f"/sandboxes/{sandbox}/snapshots").raise_for_status().json()["id"]
    eventually(lambda: api.get(f"/snapshots/{made}").json()["status"]["state"] == "Ready")
    return made
