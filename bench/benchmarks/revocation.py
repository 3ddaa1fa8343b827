"""How long a policy change takes that has to reset many connections."""

import resource
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

from benchmarks.pair import Pair, under
from benchmarks.rig import Rig
from harness.lab.network import Namespace, ip, sh
from harness.lab.world import NAME_SERVER

CONNECTIONS = 1000
NAME, ADDRESS = "revoked.sites.example", "203.0.113.140"
VAULT = {
    "credentials": [{"name": "token", "source": {"type": "inline", "value": "a secret value"}}],
    "bindings": [
        {
            "name": "origin",
            "match": {"hosts": [NAME]},
            "auth": {"type": "bearer", "credential": "token"},
        }
    ],
}


def revocation(rig: Rig, _seconds: int) -> Iterator[Pair]:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    rig.world.zone.add(NAME, "A", ADDRESS, ttl=3600)
    with rig.world.namespace.entered():
        ip(f"address replace {ADDRESS} dev lo")
    pem = rig.world.key_and_chain
    origin = f"""server {{
        listen {ADDRESS}:443 ssl; listen {ADDRESS}:8443 ssl; keepalive_timeout 1h;
        ssl_certificate {pem}; ssl_certificate_key {pem}; return 204;
    }}"""
    rig.nginx("revoked", rig.world.namespace, 8443, 1, origin)

    for lane, port in [("kernel", 8443), ("checked", 443), ("inspected", 443)]:
        sandbox = rig.new_sandbox(rig.node)
        if lane == "inspected":
            with rig.node.namespace.entered(), rig.node.api() as api:
                api.post(f"/sandboxes/{sandbox}/credential-vault", json=VAULT).raise_for_status()
        work = f"Revoking {CONNECTIONS:,} connections, {lane} lane"
        yield Pair(work, "", "ms", partial(revoke, rig, sandbox, port), None, under(50, "ms"))


def revoke(rig: Rig, sandbox: str, port: int) -> float:
    """From the API request to its answer, by which time every connection must have been reset."""
    path = f"/sandboxes/{sandbox}/networkpolicy"
    inside = Namespace(f"/proc/{rig.node.pid(sandbox)}/ns/net")
    with rig.node.namespace.entered(), rig.node.api() as api, closing(inside), ExitStack() as held:
        api.put(path, json={"egress": [{"action": "allow", "target": NAME}]}).raise_for_status()
        with inside.entered():
            sh("dig", f"@{NAME_SERVER}", NAME)
            connections = [held.enter_context(used(port)) for _ in range(CONNECTIONS)]
        if any(map(has_failed, connections)):
            raise RuntimeError("a connection failed before the change")
        start = time.perf_counter()
        api.put(path, json={}).raise_for_status()
        elapsed = time.perf_counter() - start
        if not all(map(has_failed, connections)):
            raise RuntimeError("a connection outlived its rule")
    return elapsed * 1000


def used(port: int) -> ssl.SSLSocket:
    """A connection that has had one reply, and is idle."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    plain = socket.create_connection((ADDRESS, port), 10)
    connection = context.wrap_socket(plain, server_hostname=NAME)
    connection.sendall(f"GET / HTTP/1.1\r\nHost: {NAME}\r\n\r\n".encode())
    if not connection.recv(4096).startswith(b"HTTP/1.1 204"):
        raise RuntimeError("the origin was not reached")
    return connection


def has_failed(connection: socket.socket) -> bool:
    return connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0
