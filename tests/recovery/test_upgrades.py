"""Stopping the server, replacing it, and starting it on what another version stored."""

import json
import signal
import socket
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from harness.lab.network import sh
from harness.lab.node import API, BINARY
from harness.lab.world import ECHO_PORT, SITE
from harness.leaks import knocking, nothing_denied_arrives
from harness.observe import footprint
from harness.sandboxes import Sandboxes, allow
from harness.sockets import connect, echoes, read_all
from harness.wait import eventually


def is_listening(address):
    try:
        connect(address).close()
    except ConnectionError:
        return False
    return True


def programs(node):
    """The id of the program that each pinned link runs, by the link's id."""
    pins = [pin for pin in node.state.glob("node/network/pins/*") if pin.name.isdigit()]
    shown = [json.loads(sh("bpftool", "-j", "link", "show", "pinned", str(pin))) for pin in pins]
    return {link["id"]: link["prog_id"] for link in shown}


def test_sigterm_lets_open_requests_finish_and_takes_no_new_ones(own_node):
    own_node.start()
    sandbox = Sandboxes(own_node).create()
    endpoint = sandbox.sdk.get_endpoint(44772)
    gateway, _, prefix = endpoint.endpoint.partition("/")

    def begin(address, method, path, headers, body):
        """The server has taken the request once it asks for the body."""
        connection, body = connect(address), json.dumps(body).encode()
        fields = {"Host": address, "Content-Type": "application/json", "Expect": "100-continue"}
        fields |= headers | {"Content-Length": len(body)}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        connection.sendall(f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode())
        reply = connection.makefile("rb", buffering=0)
        assert next(iter(list(iter(reply.readline, b"\r\n")))).startswith(b"HTTP/1.1 100")
        return connection, body

    key = {"OPEN-SANDBOX-API-KEY": own_node.key}
    requests = [
        begin(API, "PATCH", f"/v1/sandboxes/{sandbox.id}/metadata", key, {"sent": "late"}),
        begin(gateway, "POST", f"/{prefix}/command", endpoint.headers, {"command": "echo late"}),
    ]
    own_node.server.send_signal(signal.SIGTERM)
    eventually(lambda: not is_listening(API) and not is_listening(gateway))
    for connection, body in requests:
        connection.sendall(body)
    for connection, _ in requests:
        with connection:
            reply = read_all(connection)
        assert reply.startswith(b"HTTP/1.1 200") and b'"late"' in reply, reply
    assert own_node.stop() == 0

    own_node.start()
    assert sandbox.sdk.get_info().metadata == {"sent": "late"}


def test_a_restart_swaps_the_program_of_each_link_with_no_gap(own_node):
    own_node.start()
    sandbox = Sandboxes(own_node).create(allow(SITE))
    datagrams = sandbox.connect(SITE, ECHO_PORT, socket.SOCK_DGRAM)
    datagrams.settimeout(30)

    def restart(how):
        own_node.stop(how)
        own_node.start()

    with nothing_denied_arrives(own_node), knocking(sandbox), ThreadPoolExecutor(1) as pool:
        for how in [signal.SIGTERM, signal.SIGKILL]:
            before, restarting = programs(own_node), pool.submit(restart, how)
            # Only the program forwards, so a moment without it would lose one of these.
            while not restarting.done():
                assert echoes(datagrams)
            restarting.result()
            after = programs(own_node)
            assert len(before) == 2 and after.keys() == before.keys()
            assert set(after.values()).isdisjoint(before.values())


def test_a_newer_database_is_refused_and_nothing_is_touched(own_node):
    def set_format(number):
        with closing(sqlite3.connect(path)) as database:
            [[old]] = database.execute("PRAGMA user_version")
            database.execute(f"PRAGMA user_version = {number}")
        return old

    own_node.start()
    sandbox, path = Sandboxes(own_node).create(allow(SITE)), own_node.state / "sandgate.db"
    own_node.stop()
    ours = set_format(999)
    before = path.read_bytes(), footprint(own_node), programs(own_node)
    argv = [BINARY, "serve", "--config", own_node.config]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60, check=False)
    after = path.read_bytes(), footprint(own_node), programs(own_node)

    set_format(ours)
    own_node.start()
    assert done.returncode == 1 and "has format 999" in done.stderr, done.stderr
    assert after == before
    assert sandbox.fetch(f"http://{SITE}")["server"] == SITE
