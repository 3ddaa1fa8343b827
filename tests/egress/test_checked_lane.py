"""Connections that are decided by SNI or Host."""

import hashlib
import json
import os
import socket
import ssl
import struct
import time

import pytest
from websockets.sync.client import connect

from harness.lab.network import ip, sh
from harness.lab.world import FAREWELL, GREETER, GREETING, OTHER, SITE
from harness.observe import capture
from harness.sandboxes import Sandboxes, allow, deny
from harness.sockets import ask, read_all
from harness.wait import eventually

ALERT, SERVER_HELLO = 21, 22


@pytest.fixture
def sandbox(sandboxes):
    return sandboxes.create(allow("allowed.example"))


def test_an_allowed_name_works_while_the_others_fail_at_once(sandbox):
    for scheme, port in [("https", 443), ("http", 80)]:
        assert sandbox.fetch(f"{scheme}://allowed.example/a?b=c")["path"] == "/a?b=c"
        sandbox.curl_fails(f"{scheme}://denied.example")
        sandbox.curl_fails(f"{scheme}://{OTHER}")
        sandbox.curl_fails(f"{scheme}://{SITE}")
        sandbox.curl_fails(f"--resolve shared.example:{port}:{SITE} {scheme}://shared.example")


def test_the_second_request_on_a_connection_is_decided_too(sandbox):
    connection = sandbox.connect(SITE, 80)
    assert ask(connection, "allowed.example")[0] == 200
    assert ask(connection, "Allowed.Example.:80")[0] == 200
    denial = b"sandgate: denied by: default deny (networkPolicy)\n"
    assert ask(connection, "shared.example") == (403, denial)


def test_each_request_goes_to_its_own_host(sandboxes):
    connection = sandboxes.create(allow("allowed.example"), allow("other.example")).connect(
        SITE, 80
    )
    for host, address in [("allowed.example", SITE), ("other.example", OTHER)] * 2:
        assert json.loads(ask(connection, host)[1])["server"] == address


GOOD = "GET / HTTP/1.1\r\nHost: allowed.example\r\n"
HIDDEN = "GET /hidden HTTP/1.1\r\nHost: shared.example\r\n\r\n"


@pytest.mark.parametrize(
    ("stream", "last_status"),
    [
        (f"{GOOD}\r\n{HIDDEN}", 403),
        (f"{GOOD}Connection: upgrade\r\nUpgrade: h2c\r\n\r\n{HIDDEN}", 403),
        (f"{GOOD}Host: shared.example\r\n\r\n", 400),
        (f"{GOOD}Content-Length: 0\r\nContent-Length: {len(HIDDEN)}\r\n\r\n{HIDDEN}", 400),
        ("GET http://shared.example/hidden HTTP/1.1\r\nHost: allowed.example\r\n\r\n", 400),
        ("GET /hidden HTTP/1.1\r\nHost: shared.example@allowed.example\r\n\r\n", 400),
        ("GET /hidden HTTP/1.1\r\nHost: allowed.example:80.shared.example\r\n\r\n", 400),
        ("CONNECT allowed.example:80 HTTP/1.1\r\nHost: allowed.example\r\n\r\n", 403),
    ],
)
def test_a_second_host_cannot_hide_behind_an_allowed_one(sandbox, stream, last_status):
    connection = sandbox.connect(SITE, 80)
    connection.sendall(stream.encode())
    connection.shutdown(socket.SHUT_WR)
    replies = read_all(connection).decode()
    assert replies.split("HTTP/1.1 ")[-1].startswith(str(last_status))
    assert "/hidden" not in replies


def test_an_allowed_name_sent_elsewhere_goes_to_its_own_address(sandbox, node):
    with capture(node) as reached:
        for url, port in [("https://allowed.example", 443), ("http://allowed.example", 80)]:
            assert (
                sandbox.fetch(f"--resolve allowed.example:{port}:{OTHER} {url}")["server"] == SITE
            )
    assert SITE in reached
    assert OTHER not in reached


def test_under_default_allow_a_flow_keeps_its_address_unless_its_name_is_denied(sandboxes):
    sandbox = sandboxes.create(deny("denied.example"), default="allow")
    pinned = f"--resolve allowed.example:443:{OTHER} https://allowed.example"
    assert sandbox.fetch(pinned)["server"] == OTHER
    assert sandbox.fetch(f"https://{OTHER}")["server"] == OTHER
    sandbox.curl_fails(f"--resolve denied.example:443:{OTHER} https://denied.example")

    hesitant = sandbox.connect(OTHER, 443)
    time.sleep(1.2)
    hesitant.sendall(client_hello("denied.example"))
    assert hesitant.recv(1)[0] == ALERT


def client_hello(name, extension=b"", record_size=16384):
    """OpenSSL's own hello, with one more extension at its front."""
    sent = ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name)
    with pytest.raises(ssl.SSLWantReadError):
        client.do_handshake()
    body, at = sent.read()[9:], 34
    for width in (1, 2, 1):
        at += width + int.from_bytes(body[at : at + width])
    extensions = extension + body[at + 2 :]
    body = body[:at] + len(extensions).to_bytes(2) + extensions
    message = b"\x01" + len(body).to_bytes(3) + body
    parts = [message[at : at + record_size] for at in range(0, len(message), record_size)]
    return b"".join(b"\x16\x03\x01" + len(part).to_bytes(2) + part for part in parts)


@pytest.mark.parametrize("record_size", [16384, 100])
@pytest.mark.parametrize(
    ("name", "reply"), [("allowed.example", SERVER_HELLO), ("shared.example", ALERT)]
)
def test_a_large_split_hello_with_grease_ech_gets_the_same_verdict(
    sandbox, name, reply, record_size
):
    ech = b"\x00\x00\x01\x00\x01\x07\x00\x20" + os.urandom(32) + b"\x07\xd0" + os.urandom(2000)
    hello = client_hello(name, b"\xfe\x0d" + len(ech).to_bytes(2) + ech, record_size)
    connection = sandbox.connect(SITE, 443)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for segment in [hello[:1], hello[1:4], hello[4:1400], hello[1400:]]:
        connection.sendall(segment)
        time.sleep(0.05)
    assert connection.recv(1)[0] == reply


@pytest.mark.parametrize("scheme", ["https", "http"])
def test_large_bodies_cross_intact_both_ways(sandbox, scheme):
    size = 32 << 20
    digest = hashlib.sha256(bytes(range(256)) * (size // 256)).hexdigest()
    sandbox.output(f"curl -fsS -o body '{scheme}://allowed.example/bytes?count={size}'")
    assert sandbox.output("sha256sum body").split()[0] == digest
    for framing in ["", "-H 'Transfer-Encoding: chunked'"]:
        assert (
            sandbox.fetch(f"{framing} --data-binary @body {scheme}://allowed.example")["sha256"]
            == digest
        )


def test_websockets_and_event_streams_cross_plain_http_unbuffered(sandbox):
    with connect("ws://allowed.example/", sock=sandbox.connect(SITE, 80)) as websocket:
        websocket.send("hello")
        assert websocket.recv(5) == "hello"
    stream = sandbox.connect(SITE, 80)
    stream.sendall(b"GET /events?pause=600 HTTP/1.1\r\nHost: allowed.example\r\n\r\n")
    assert b"data: first\n" in stream.makefile("rb")


def test_a_half_closed_client_still_gets_its_reply(sandbox):
    request = b"GET /events?pause=0.3 HTTP/1.1\r\nHost: allowed.example\r\n\r\n"
    for connection in [sandbox.connect(SITE, 80), sandbox.tls("allowed.example", SITE)]:
        connection.sendall(request)
        socket.socket.shutdown(connection, socket.SHUT_WR)
        assert b"data: second" in read_all(connection)


def test_a_server_may_speak_first_on_a_checked_port(sandboxes):
    connection = sandboxes.create(deny("denied.example"), default="allow").connect(GREETER, 443)
    assert connection.recv(100) == GREETING
    connection.sendall(b"bye ")
    connection.shutdown(socket.SHUT_WR)
    assert read_all(connection) == b"bye " + FAREWELL


def test_a_client_that_gives_up_on_a_silent_origin_is_forgotten(sandbox):
    def upstream():
        return sh("ss", "-Htn", "state", "established", f"dst {SITE}:80")

    with sandbox.connect(SITE, 80) as stream:
        stream.sendall(b"GET /events?pause=600 HTTP/1.1\r\nHost: allowed.example\r\n\r\n")
        assert stream.recv(12) == b"HTTP/1.1 200"
        assert upstream()
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    eventually(lambda: not upstream())


def test_a_name_is_reached_over_ipv4_when_the_node_cannot_route_ipv6(own_node):
    ip("route delete ::/0")
    own_node.start()
    sandbox = Sandboxes(own_node).create(allow("allowed.example"))
    assert sandbox.fetch("-6 https://allowed.example")["server"] == SITE
