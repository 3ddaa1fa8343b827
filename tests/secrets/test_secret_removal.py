"""A secret that is removed is never sent again, and what it authenticated is cut."""

import ssl
import threading
from contextlib import ExitStack, suppress

import pytest
from h2.connection import H2Connection

from harness.lab.network import sh
from harness.sandboxes import allow
from harness.sockets import ask, was_reset
from harness.vault import (
    SECRET,
    STEM,
    Connection,
    bearer,
    bind,
    binding,
    credential,
    rotate,
    start_with,
)
from harness.wait import eventually

IN_BODY = bearer() | {
    "substitutions": [{"credential": "token", "placeholder": "HERE", "in": ["body"]}]
}
WEBSOCKET = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a\r\n"


class Streams:
    """Opens one of each kind of long request under a path, and watches both of their ends."""

    def __init__(self, sandbox, origin, held):
        self.sandbox, self.origin, self.held = sandbox, origin, held
        self.far_ends = {}

    def tls(self, protocol="http/1.1"):
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols([protocol])
        plain = self.sandbox.connect(self.origin.address, 443)
        return self.held(context.wrap_socket(plain, server_hostname=self.origin.name))

    def open(self, root):
        """The client's end and the origin's, for each."""
        release, pairs = threading.Event(), []
        self.held(ExitStack()).callback(release.set)

        def hold(exchange):
            if exchange.path.endswith("websocket"):
                exchange.head(101, {"Upgrade": "websocket", "Connection": "Upgrade"})
            elif not exchange.path.endswith("unanswered"):
                exchange.head(200, {"Content-Length": 1000})
            self.far_ends[exchange.path] = exchange.connection
            release.wait(120)

        for kind in ["websocket", "download", "unanswered", "http2"]:
            path, near = f"{root}/{kind}", self.tls("h2" if kind == "http2" else "http/1.1")
            self.origin.routes[path] = hold
            near.sendall(self.request(kind, path))
            eventually(lambda path=path: path in self.far_ends)
            assert self.origin.last.authorization.startswith("Bearer ")
            if kind == "websocket":
                assert b" 101 " in near.recv(1000)
            pairs.append((near, self.far_ends.pop(path)))
        return pairs

    def request(self, kind, path):
        if kind != "http2":
            more = WEBSOCKET if kind == "websocket" else ""
            return f"GET {path} HTTP/1.1\r\nHost: {self.origin.name}\r\n{more}\r\n".encode()
        client = H2Connection()
        client.initiate_connection()
        head = {":method": "GET", ":scheme": "https", ":authority": self.origin.name, ":path": path}
        client.send_headers(1, list(head.items()), end_stream=True)
        return client.data_to_send()


def resets(pairs):
    return {was_reset(end) for pair in pairs for end in pair}


@pytest.fixture
def sandbox(sandboxes, origin):
    return bind(sandboxes.create(allow("*.sites.example")), origin, IN_BODY)


def test_only_what_loses_its_secret_is_cut_and_before_the_answer(sandbox, origin, held):
    vault, streams = sandbox.sdk.credential_vault, Streams(sandbox, origin, held)
    other = binding(origin.name, "other", bearer("second"), paths=["/other/*"])
    vault.patch(credentials={"add": [credential("second", "2nd-value")]}, bindings={"add": [other]})
    under_way = {root: streams.open(root) for root in ["/a", "/b", "/other"]}

    def change(cuts=None, **patch):
        vault.patch(**patch)
        assert cuts is None or resets(under_way.pop(cuts)) == {True}
        assert all(resets(pairs) == {False} for pairs in under_way.values())

    change(credentials={"replace": [credential(value="rotated-value")]})
    change(bindings={"add": [binding(origin.name, "closer", bearer("second"), paths=["/a/*"])]})
    change("/b", bindings={"replace": [binding(origin.name, paths=["/a/**/*d", "/a/*2", "/a/w*"])]})
    change("/other", credentials={"delete": ["second"]}, bindings={"delete": ["other", "closer"]})
    change("/a", bindings={"replace": [binding("bystander.sites.example")]})

    vault.patch(bindings={"replace": [binding(origin.name)]})
    last = streams.open("/last")
    vault.delete()
    assert resets(last) == {True}


@pytest.fixture
def uploaded(origin, monkeypatch):
    """All that the origin reads of request bodies."""
    seen = bytearray()

    def body(exchange):
        while piece := exchange.rfile.read1():
            seen.extend(piece)
        raise ConnectionError

    monkeypatch.setattr("harness.mocks.recorder.Exchange.body", body)
    return seen


def begin_upload(sandbox, origin, uploaded, framing):
    """Returns a function that sends more of the body."""
    connection = Connection(sandbox, origin)

    def send(data):
        framed = b"%x\r\n%s\r\n" % (len(data), data) if "chunked" in framing else data
        connection.sock.sendall(framed)

    connection.sock.sendall(f"PUT / HTTP/1.1\r\nHost: {origin.name}\r\n{framing}\r\n\r\n".encode())
    send(b"start\n")
    eventually(lambda: b"start" in uploaded)
    return connection, send


@pytest.mark.parametrize("framing", ["Transfer-Encoding: chunked", f"Content-Length: {2 << 20}"])
def test_an_open_upload_follows_a_rotation_and_ends_with_a_deletion(
    sandbox, origin, uploaded, framing
):
    connection, send = begin_upload(sandbox, origin, uploaded, framing)
    with connection:
        send(b"one HE")
        eventually(lambda: b"one" in uploaded)
        rotate(sandbox, "rotated-value")
        send(b"RE two\n")
        eventually(lambda: b"two" in uploaded)
        assert (b"rotated-value" in uploaded, STEM.encode() in uploaded) == (True, False)

        sandbox.sdk.credential_vault.delete()
        assert was_reset(connection.sock)
        with suppress(OSError):
            send(b"HERE three\n")
    assert uploaded.count(b"rotated-value") == 1


def test_an_open_upload_stops_swapping_when_its_substitution_goes(sandbox, origin, uploaded):
    connection, send = begin_upload(sandbox, origin, uploaded, "Transfer-Encoding: chunked")
    with connection:
        sandbox.sdk.credential_vault.patch(bindings={"replace": [binding(origin.name)]})
        send(b"HERE end\n")
        eventually(lambda: b"end" in uploaded)
    assert b"HERE end" in uploaded


def test_a_request_whose_handshake_outlasts_a_deletion_is_never_sent(sandbox, origin):
    dialling, deleted = threading.Event(), threading.Event()

    def stall(*_):
        dialling.set()
        deleted.wait(30)

    origin.tls.sni_callback = stall
    with Connection(sandbox, origin) as connection:
        connection.request("GET", "/")
        assert dialling.wait(15)
        sandbox.sdk.credential_vault.delete()
        deleted.set()
        with pytest.raises(OSError):
            connection.getresponse()
    assert origin.requests == []


def test_a_request_whose_connect_outlasts_a_deletion_goes_without_its_secret(
    sandbox, origin, world
):
    def nft(script):
        with world.namespace.entered():
            return sh("nft", script)

    chain = "chain syn { type filter hook input priority 0; "
    nft(f"table ip slow {{ {chain} ip daddr {origin.address} counter drop; }}; }}")
    with Connection(sandbox, origin) as connection:
        try:
            connection.request("GET", "/")
            eventually(lambda: "packets 0" not in nft("list table ip slow"))
            sandbox.sdk.credential_vault.delete()
        finally:
            nft("delete table ip slow")
        connection.sock.settimeout(20)
        assert connection.getresponse().status == 200
    assert origin.last.authorization == ""


def test_an_echo_is_still_masked_after_the_last_binding_has_gone(sandbox, origin):
    origin.routes["/old"] = lambda reply: reply.answer(SECRET.encode())
    with Connection(sandbox, origin) as connection:
        sandbox.sdk.credential_vault.delete()
        assert connection.ask(target="/old") == (200, b"*" * len(SECRET))
    with sandbox.connect(origin.address, 80) as plain:
        assert ask(plain, origin.name, "/old") == (200, b"*" * len(SECRET))


def test_a_secret_that_leaves_a_file_or_the_guardrail_is_cut_off(
    own_node, origin, held, monkeypatch
):
    def secret(name, source='env = "TOKEN"'):
        scope = f'hosts = ["{origin.name}"]\npaths = ["/{name}/**"]'
        return f'[[secret]]\nname = "{name}"\nsource = {{ {source} }}\n{scope}\nauth = "bearer"\n'

    monkeypatch.setenv("TOKEN", SECRET)
    everything, guardrail = 'default = "allow"\n', own_node.directory / "guardrail.toml"
    guardrail.write_text(everything + secret("guarded"))
    own_node.defaults["egress"] = {**own_node.defaults["egress"], "guardrail": "guardrail.toml"}
    wait = "touch ../asked; until [ -e ../go ]; do sleep 0.05; done; echo $TOKEN"
    slow = secret("slow", f'command = ["sh", "-c", "{wait}"]')
    sandbox = start_with(own_node, everything + secret("kept") + secret("filed") + slow)
    streams = Streams(sandbox, origin, held)
    kept, filed, guarded = (streams.open(root) for root in ["/kept", "/filed", "/guarded"])
    waiting = streams.tls()
    waiting.sendall(streams.request("download", "/slow/a"))
    eventually((own_node.directory / "asked").exists)

    def are_cut(*ends):
        for end in ends:
            eventually(lambda end=end: was_reset(end))

    (own_node.directory / "policies/main.toml").write_text(everything + secret("kept"))
    are_cut(waiting, *sum(filed, ()))
    (own_node.directory / "go").touch()
    assert resets(guarded) == {False}
    guardrail.write_text(everything)
    are_cut(*sum(guarded, ()))
    assert resets(kept) == {False}
    assert "/slow/a" not in {request.target for request in origin.requests}
