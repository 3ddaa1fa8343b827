"""Large bodies and two-way protocols on an inspected host.

Nothing here is timed. Each step waits for the one before it to arrive, so a proxy that buffers
deadlocks, and the test fails when a side gives up.
"""

import hashlib
import json
import re
import secrets
import ssl
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from websockets.sync.client import connect

from harness.lab.network import sh
from harness.mocks import grpc_chat
from harness.mocks.asgi import PATIENCE
from harness.mocks.streams import BLOCK, MIB, Streams
from harness.paths import TESTS
from harness.sandboxes import Sandboxes, allow

TOKEN = f"token-{secrets.token_hex(16)}"
MASKED = f"Bearer {'*' * len(TOKEN)}"
LOOKS_LIKE_A_START = f"ends with {TOKEN[:8]}"
"""A whole message, which must not be held back in case the rest of the token follows."""

BODY_MIB = 64
MOST_GROWTH = BODY_MIB * MIB // 4
CURL = {"1.1": "curl -fsS --max-time 120 --http1.1", "2": "curl -fsS --max-time 120 --http2"}

either_client = pytest.mark.parametrize("version", CURL, ids="client {}".format)


@pytest.fixture(scope="session")
def origins(world):
    return {
        "1.1": Streams(world, "http1.sites.example", "203.0.113.110", ["http/1.1"]),
        "2": Streams(world, "http2.sites.example", "203.0.113.111", ["h2", "http/1.1"]),
    }


@pytest.fixture(params=["1.1", "2"], ids="origin {}".format)
def origin_version(request):
    return request.param


@pytest.fixture
def origin(origins, origin_version):
    origins[origin_version].expect(TOKEN)
    return origins[origin_version]


@pytest.fixture(scope="session")
def grpc_calls(world):
    with grpc_chat.serving(world) as seen:
        yield seen


def bound(sandboxes, name):
    """A sandbox that has the token bound to the name, and has resolved it."""
    sandbox = sandboxes.create(allow(name))
    auth = {"type": "bearer", "credential": "token"}
    sandbox.sdk.credential_vault.create(
        credentials=[{"name": "token", "source": {"value": TOKEN}}],
        bindings=[{"name": "origin", "match": {"hosts": [name]}, "auth": auth}],
    )
    sandbox.resolve(name)
    return sandbox


@pytest.fixture
def sandbox(sandboxes, origin):
    return bound(sandboxes, origin.name)


@pytest.fixture
def lone_sandbox(own_node, origin):
    """Under a new server, which has no freed memory from other tests to hide a body in."""
    own_node.start()
    with Sandboxes(own_node) as sandboxes:
        sandbox = bound(sandboxes, origin.name)
        sandbox.output(f"curl -fsS -o /dev/null https://{origin.name}/download?0")
        yield sandbox


def bundle(sandbox):
    return sandbox.sdk.files.read_file("/etc/ssl/certs/ca-certificates.crt")


def trust(sandbox):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=bundle(sandbox))
    return context


@contextmanager
def request(sandbox, origin, version, method, path, content=None):
    """Yields the reply, with its body unread."""
    options = {"http2": version == "2", "timeout": PATIENCE, "trust_env": False}
    with (
        httpx.Client(verify=trust(sandbox), **options) as client,
        sandbox.network(),
        client.stream(
            method,
            f"https://{origin.address}{path}",
            headers={"Host": origin.name},
            extensions={"sni_hostname": origin.name},
            content=content,
        ) as reply,
    ):
        assert (reply.http_version, reply.status_code) == (f"HTTP/{version}", 200)
        yield reply


@contextmanager
def in_constant_memory(node):
    process = Path(f"/proc/{node.server.pid}")

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+) kB", (process / "status").read_text())[1]) << 10

    (process / "clear_refs").write_text("5")
    before = peak()
    yield
    assert peak() - before < MOST_GROWTH


@either_client
@pytest.mark.parametrize("framing", ["length", "chunked"])
def test_a_large_upload_arrives_whole_in_constant_memory(lone_sandbox, origin, version, framing):
    digest = lone_sandbox.output(f"head -c {BODY_MIB}M /dev/urandom | tee body | sha256sum")
    source = "body" if framing == "length" else "- <body"
    with in_constant_memory(lone_sandbox.node):
        seen = lone_sandbox.output(f"{CURL[version]} https://{origin.name}/upload -T {source}")
    assert json.loads(seen) == {
        "sha256": digest.split()[0],
        "length": str(BODY_MIB * MIB) if framing == "length" else "",
        "authorization": MASKED,
    }


@either_client
def test_a_large_download_arrives_whole_and_masked_in_constant_memory(
    lone_sandbox, origin, version
):
    # The client is slower than the origin, which must therefore be held back.
    url = f"https://{origin.name}/download?{BODY_MIB}"
    with in_constant_memory(lone_sandbox.node):
        digest = lone_sandbox.output(f"{CURL[version]} --limit-rate 32M {url} | sha256sum")
    assert digest.split()[0] == hashlib.sha256((BLOCK + MASKED.encode()) * BODY_MIB).hexdigest()


@either_client
def test_the_origin_has_the_start_of_a_body_before_the_rest_is_sent(
    sandbox, origin, origin_version, version
):
    def body():
        yield b"first"
        assert origin.origin_has_first.wait(PATIENCE)
        yield b"second"

    with request(sandbox, origin, version, "POST", "/upload", body()) as reply:
        seen = json.loads(reply.read())
    assert seen["sha256"] == hashlib.sha256(b"firstsecond").hexdigest()
    assert seen["authorization"] == MASKED
    if version == "2":
        assert origin.versions == [origin_version]


@either_client
def test_each_event_arrives_masked_before_the_next_is_sent(
    sandbox, origin, origin_version, version
):
    with request(sandbox, origin, version, "GET", "/events") as reply:
        assert reply.headers["x-echo"] == MASKED
        lines = reply.iter_lines()
        assert [next(lines), next(lines)] == [f"data: first {MASKED}", ""]
        origin.client_has_first.set()
        assert list(lines) == ["data: second", ""]
    if version == "2":
        assert origin.versions == [origin_version]


@either_client
def test_a_stream_ends_with_its_secret_and_the_next_request_has_none(sandbox, origin, version):
    with request(sandbox, origin, version, "GET", "/events") as reply:
        pieces = reply.iter_raw()
        assert next(pieces).startswith(b"data: first")
        sandbox.sdk.credential_vault.delete()
        origin.client_has_first.set()
        with pytest.raises(httpx.TransportError):
            list(pieces)
    assert "401" in sandbox.curl_fails(f"https://{origin.name}/events")


def test_a_websocket_carries_each_message_at_once_and_masked(sandbox, origin):
    # Both ends would compress their frames if they were let, and that would hide the token.
    with connect(
        f"wss://{origin.name}/socket",
        sock=sandbox.connect(origin.address, 443),
        ssl=trust(sandbox),
        compression="deflate",
    ) as socket:
        assert socket.response.headers["x-echo"] == MASKED
        assert socket.recv(PATIENCE) == "welcome"
        # Frames have three sizes of length field.
        for text in ["short", "medium" * 100, "long" * 50_000, LOOKS_LIKE_A_START]:
            socket.send(text)
            assert socket.recv(PATIENCE) == f"{MASKED} {text}"
        socket.send(BLOCK[:1000])
        assert socket.recv(PATIENCE) == f"{MASKED} ".encode() + BLOCK[:1000]
        assert socket.ping().wait(PATIENCE)
    assert socket.close_code == 1000
    assert origin.versions == ["1.1"]


@pytest.fixture
def chat(sandboxes, grpc_calls, tmp_path, monkeypatch):
    sandbox = bound(sandboxes, grpc_chat.NAME)
    (tmp_path / "bundle").write_text(bundle(sandbox))
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    grpc_calls.clear()

    def chat(*messages):
        client = [sys.executable, "-m", "harness.mocks.grpc_chat", str(tmp_path / "bundle")]
        with sandbox.network():
            return json.loads(sh(*client, *messages))

    return chat


def test_grpc_goes_both_ways_in_turns_and_ends_with_masked_trailers(chat, grpc_calls):
    messages = ["one", "long" * 25_000, LOOKS_LIKE_A_START, "last"]
    call = chat(*messages)
    assert call["status"] == ["OK", ""]
    assert call["headers"]["x-echo"] == MASKED
    assert call["answers"] == [f"{MASKED} {message}" for message in messages]
    assert call["trailers"] == {"x-last-echo": MASKED}
    assert grpc_calls == [f"Bearer {TOKEN}"]


def test_a_grpc_error_reaches_a_client_that_is_still_sending(chat, grpc_calls):
    call = chat("one", "fail")
    assert call["status"] == ["PERMISSION_DENIED", f"not with {MASKED}"]
    assert call["answers"] == [f"{MASKED} one"]
    assert grpc_calls == [f"Bearer {TOKEN}"]
