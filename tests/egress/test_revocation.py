"""When a rule goes, the connections that it allowed are reset, and no others."""

import signal
import socket
import ssl
import threading

import pytest
from h2.connection import H2Connection

from harness.lab.world import ECHO_PORT, OTHER, OTHER_V6, SITE, SITE_V6, family
from harness.observe import capture
from harness.sandboxes import Sandboxes, allow
from harness.sockets import ask, echoes, was_reset
from harness.vault import Connection, bind, start_with
from harness.wait import eventually


@pytest.fixture
def both_ends(world, held):
    """Opens a kernel-lane connection, and returns the sandbox's end and the world's."""

    def connect(sandbox, address):
        with world.namespace.entered():
            listener = held(socket.create_server((address, 0), family=family(address)))
        near = held(sandbox.connect(address, listener.getsockname()[1]))
        far = held(listener.accept()[0])
        far.settimeout(5)
        return near, far

    return connect


def carries(near, far):
    near.sendall(b"up")
    far.sendall(b"down")
    return (far.recv(2), near.recv(4)) == (b"up", b"down")


def test_each_lane_is_reset_before_the_answer_and_only_for_that_rule(sandboxes, origin, held):
    names = ["allowed.example", "other.example", origin.name]
    sandbox, neighbour = (bind(sandboxes.create(*map(allow, names)), origin) for _ in range(2))

    def connections(owner, name, address):
        owner.resolve(name)
        web = [held(owner.tls(name, address)), held(owner.connect(address, 80))]
        assert all(ask(connection, name)[0] == 200 for connection in web)
        return web, held(owner.connect(address, ECHO_PORT))

    kept = {
        "allowed.example": connections(sandbox, "allowed.example", SITE),
        "other.example": connections(neighbour, "other.example", OTHER),
    }
    lost_web, lost_stream = connections(sandbox, "other.example", OTHER)
    # Its last request was denied, which must not count against it.
    assert ask(kept["allowed.example"][0][1], "denied.example")[0] == 403
    inspected = held(Connection(sandbox, origin))
    assert inspected.ask() == (200, b"ok")

    sandbox.sdk.delete_egress_rules(["other.example"])
    assert [was_reset(connection) for connection in [*lost_web, lost_stream]] == [True] * 3
    assert inspected.ask() == (200, b"ok")
    sandbox.sdk.delete_egress_rules([origin.name])
    assert was_reset(inspected.sock)
    for name, (web, stream) in kept.items():
        assert all(ask(connection, name)[0] == 200 for connection in web)
        assert echoes(stream)


@pytest.mark.parametrize(("lost", "kept"), [(OTHER, SITE), (OTHER_V6, SITE_V6)])
def test_the_kernel_lane_resets_both_ends_in_whatever_state(sandboxes, both_ends, lost, kept):
    sandbox = sandboxes.create(allow(lost), allow(kept))
    survivor = both_ends(sandbox, kept)
    fresh, used, waiting, half_closed, answered = (both_ends(sandbox, lost) for _ in range(5))
    assert carries(*used)
    # It has nothing left to send, so only a reset can tell it that no reply will come.
    waiting[0].sendall(b"request")
    assert waiting[1].recv(7) == b"request"
    half_closed[0].shutdown(socket.SHUT_WR)
    assert half_closed[1].recv(1) == b""
    answered[1].shutdown(socket.SHUT_WR)
    assert answered[0].recv(1) == b""

    sandbox.sdk.delete_egress_rules([lost])
    pairs = [fresh, used, waiting, half_closed, answered]
    assert [was_reset(near) for near, _ in pairs] == [True] * 5
    for _, far in pairs:
        eventually(lambda far=far: was_reset(far))
    assert carries(*survivor)


def test_a_connection_that_races_a_change_is_never_left_hanging(sandboxes):
    sandbox, done, outcomes = sandboxes.create(), threading.Event(), set()

    def converse():
        while not done.is_set():
            try:
                with sandbox.new_socket(SITE) as connection:
                    connection.settimeout(20)
                    connection.connect((SITE, ECHO_PORT))
                    while not done.is_set() and echoes(connection):
                        outcomes.add("echo")
            except ConnectionError:
                done.wait(0.001)
            except TimeoutError:
                outcomes.add("hang")

    clients = [threading.Thread(target=converse) for _ in range(4)]
    for client in clients:
        client.start()
    try:
        for _ in range(30):
            sandbox.sdk.patch_egress_rules([allow(SITE)])
            eventually(lambda: outcomes)
            sandbox.sdk.delete_egress_rules([SITE])
    finally:
        done.set()
        for client in clients:
            client.join()
    assert outcomes == {"echo"}


def test_an_idle_connection_is_still_known_after_a_crash(own_node, both_ends):
    own_node.start()
    sandbox = Sandboxes(own_node).create(allow(SITE), allow(OTHER))
    kept, (near, far) = both_ends(sandbox, SITE), both_ends(sandbox, OTHER)
    own_node.stop(signal.SIGKILL)
    own_node.start()
    with own_node.api() as api:
        path = f"/sandboxes/{sandbox.id}/networkpolicy"
        api.request("DELETE", path, json=[OTHER]).raise_for_status()
    assert was_reset(near)
    eventually(lambda: was_reset(far))
    with capture(own_node) as reached:
        assert carries(*kept) and sandbox.is_refused(OTHER, ECHO_PORT)
    assert OTHER not in reached


def test_the_origin_of_a_checked_connection_is_reset_too(sandboxes, origin, held):
    sandbox, ended = sandboxes.create(allow(origin.name)), []

    def wait_for_the_end(exchange):
        exchange.answer()
        try:
            ended.append(socket.socket.recv(exchange.connection, 1))
        except ConnectionResetError:
            ended.append("reset")

    origin.routes["/"] = wait_for_the_end
    assert ask(held(sandbox.tls(origin.name, origin.address)), origin.name)[0] == 200
    sandbox.sdk.delete_egress_rules([origin.name])
    eventually(lambda: ended)
    assert ended == ["reset"]


def rules(host, *paths, streams=(SITE, OTHER)):
    return f"""
        [[allow]]
        hosts = ["{host}"]
        paths = {list(paths)}
        [[allow]]
        cidrs = {list(streams)}
        ports = ["1024-65535"]
    """


@pytest.mark.parametrize("changed", ["file", "guardrail"])
def test_a_request_under_way_is_cut_when_its_path_is_no_longer_allowed(
    own_node, origin, held, both_ends, changed
):
    guardrail = own_node.directory / "guardrail.toml"
    guardrail.write_text('default = "allow"')
    own_node.defaults["egress"] = {**own_node.defaults["egress"], "guardrail": "guardrail.toml"}
    sandbox = start_with(own_node, rules(origin.name, "/kept/**", "/lost/**"))
    release = threading.Event()

    def events(exchange):
        exchange.stream(chunk for chunk in [b"first", b"last"] if chunk == b"first" or wait())

    def unanswered(exchange):
        wait()
        exchange.answer(b"last")

    def wait():
        return release.wait(60)

    def websocket(exchange):
        exchange.echo_frames()

    def tls(protocol="http/1.1"):
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols([protocol])
        plain = sandbox.connect(origin.address, 443)
        return held(context.wrap_socket(plain, server_hostname=origin.name))

    def read_until(connection, marker):
        seen = b""
        while marker not in seen:
            seen += (piece := connection.recv(65536))
            assert piece

    def begin(connection, path, marker, headers=""):
        before = len(origin.requests)
        connection.sendall(f"GET {path} HTTP/1.1\r\nHost: {origin.name}\r\n{headers}\r\n".encode())
        eventually(lambda: len(origin.requests) > before)
        read_until(connection, marker)
        return connection

    def over_http2(path):
        connection, client = tls("h2"), H2Connection()
        client.initiate_connection()
        head = {":method": "GET", ":scheme": "https", ":authority": origin.name, ":path": path}
        client.send_headers(1, list(head.items()), end_stream=True)
        connection.sendall(client.data_to_send())
        read_until(connection, b"first")
        return connection

    def under_way(root):
        origin.routes |= {f"{root}/{route.__name__}": route for route in routes}
        upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a\r\n"
        return [
            begin(tls(), f"{root}/websocket", b"\r\n\r\n", upgrade),
            begin(tls(), f"{root}/events", b"first"),
            begin(tls(), f"{root}/unanswered", b""),
            begin(held(sandbox.connect(origin.address, 80)), f"{root}/events", b"first"),
            over_http2(f"{root}/events"),
        ]

    routes = [events, unanswered, websocket]
    kept, lost = under_way("/kept"), under_way("/lost")
    kept_stream, lost_stream = both_ends(sandbox, SITE), both_ends(sandbox, OTHER)
    finished = begin(tls(), "/lost/done", b"\r\n\r\nok")

    if changed == "file":
        text = rules(origin.name, "/kept/**", streams=[SITE])
        (own_node.directory / "policies/main.toml").write_text(text)
    else:
        denials = (
            f'[[deny]]\nhosts = "{origin.name}"\npaths = "/lost/**"\n[[deny]]\ncidrs = "{OTHER}"'
        )
        guardrail.write_text(f'default = "allow"\n{denials}')
    for connection in [*lost, *lost_stream]:
        eventually(lambda connection=connection: was_reset(connection))

    release.set()
    kept[0].sendall(b"\x81\x84\0\0\0\0last")
    for connection in kept:
        read_until(connection, b"last")
    assert carries(*kept_stream)
    assert ask(finished, origin.name, "/kept/next") == (200, b"ok")
