"""The origin of each lane, and the load that one of our sandboxes puts on it.

Each function starts what it needs the first time, and returns a turn that is ready to run.
"""

import os
import secrets
import sys
from collections.abc import Callable
from functools import cache, partial

from benchmarks.load import dnsperf, iperf, wrk
from benchmarks.pair import Reading
from benchmarks.rig import GUARDED_SITE, OUR_SITE, PEER, Rig, Subject
from harness.lab.network import Namespace, sh
from harness.lab.node import GATEWAY
from harness.lab.world import NAME_SERVER, OTHER, SITE

Turn = Callable[[], Reading]

SMALL = "location / { return 200 'hello, world'; }"
PLAIN_URL = f"http://{SITE}:8081/"
"""Not on a web port, so it stays in the kernel lane."""
TOKEN = secrets.token_hex(20)


def ingress(rig: Rig, subject: Subject, seconds: int) -> Turn:
    serve_inside(rig, subject.sandbox)
    url = f"http://{GATEWAY}/{subject.id}/8000/"
    return partial(wrk, subject.node.namespace, url, subject.pid, 64, seconds)


def kernel(rig: Rig, subject: Subject, seconds: int) -> Turn:
    _plain_origins(rig)

    def turn() -> Reading:
        resolve(subject, OUR_SITE)
        # Short turns, because the figure drifts with where the scheduler puts the two ends.
        return iperf(subject.sandbox, SITE, 1)

    return turn


def checked(rig: Rig, subject: Subject, seconds: int) -> Turn:
    _tls_origin(rig)
    return partial(wrk, subject.sandbox, f"https://{OUR_SITE}/", subject.pid, 64, seconds)


def inspected(rig: Rig, subject: Subject, seconds: int) -> Turn:
    _give_token(rig, subject)
    url = f"https://{GUARDED_SITE}/"
    return partial(wrk, subject.sandbox, url, subject.pid, 64, seconds)


def dns(rig: Rig, subject: Subject, seconds: int) -> Turn:
    return partial(dnsperf, subject.sandbox, PEER, subject.pid, queries(rig), seconds)


def resolve(subject: Subject, name: str) -> None:
    with subject.sandbox.entered():
        sh("dig", f"@{NAME_SERVER}", name)


def tls(rig: Rig) -> str:
    pem = rig.world.key_and_chain
    return f"ssl_certificate {pem}; ssl_certificate_key {pem};"


@cache
def serve_inside(rig: Rig, inside: Namespace) -> None:
    (rig.directory / "mebibyte").write_bytes(os.urandom(1 << 20))
    # `return` would answer before the body is read. Proxying to itself makes nginx read it first.
    server = f"""server {{
        listen 8000; large_client_header_buffers 4 64k; {SMALL}
        location /mebibyte {{ root {rig.directory}; }}
        location /upload {{
            client_max_body_size 2m; client_body_buffer_size 2m;
            proxy_pass http://127.0.0.1:8000/;
            proxy_pass_request_body off; proxy_set_header Content-Length "";
        }}
    }}"""
    rig.nginx(f"inside-{id(inside)}", inside, 8000, 1, server)


def echo_inside(rig: Rig, inside: Namespace) -> None:
    rig.daemon(inside, 8001, sys.executable, "-m", "benchmarks.websocket", "0.0.0.0", "8001")


def posting(rig: Rig, size: int) -> str:
    """The option that makes wrk send a body of this size."""
    script = f'wrk.method = "POST"; wrk.body = string.rep("x", {size})'
    return "--script=" + rig.write(f"post-{size}.lua", script)


@cache
def queries(rig: Rig) -> str:
    names = [f"host{number}.example" for number in range(1000)]
    for number, name in enumerate(names):
        rig.world.zone.add(name, "A", f"192.0.2.{number % 250 + 1}", ttl=3600)
    return rig.write("queries", "".join(f"{name} A\n" for name in names))


@cache
def _plain_origins(rig: Rig) -> None:
    rig.daemon(rig.world.namespace, 5201, "iperf3", "--server", "--bind", SITE)
    rig.nginx("plain", rig.world.namespace, 8081, 1, f"server {{ listen {SITE}:8081; {SMALL} }}")


@cache
def _tls_origin(rig: Rig) -> None:
    (rig.directory / "large").write_bytes(os.urandom(4 << 20))
    origin = f"""server {{
        listen {SITE}:443 ssl; {tls(rig)}
        {SMALL} location /large {{ root {rig.directory}; }}
    }}"""
    rig.nginx("origin", rig.world.namespace, 443, 1, origin)


@cache
def _guarded_origin(rig: Rig) -> None:
    # wrk fails on a 401, so every request that is counted had the token added.
    origin = f"""server {{
        listen {OTHER}:443 ssl; ssl_protocols TLSv1.3; {tls(rig)}
        if ($http_authorization != "Bearer {TOKEN}") {{ return 401; }}
        {SMALL} location /echo {{ return 200 $http_authorization; }}
    }}"""
    rig.nginx("guarded", rig.world.namespace, 443, 1, origin)
    options = ["-sS", "--cacert", str(rig.world.ca_file), "-o/dev/null", "-w%{http_code}"]
    with rig.guest.entered():
        status = sh("curl", *options, f"https://{GUARDED_SITE}/")
    if status != "401":
        raise RuntimeError(f"the origin answered {status} to a request without the token")


@cache
def _give_token(rig: Rig, subject: Subject) -> None:
    _guarded_origin(rig)
    auth = {"type": "bearer", "credential": "token"}
    vault = {
        "credentials": [{"name": "token", "source": {"type": "inline", "value": TOKEN}}],
        "bindings": [{"name": "origin", "match": {"hosts": [GUARDED_SITE]}, "auth": auth}],
    }
    with subject.node.namespace.entered(), subject.node.api() as api:
        api.post(f"/sandboxes/{subject.id}/credential-vault", json=vault).raise_for_status()
    trusted = f"/proc/{subject.node.pid(subject.id)}/root/etc/ssl/certs/ca-certificates.crt"
    resolve(subject, GUARDED_SITE)
    with subject.sandbox.entered():
        echo = sh("curl", "-sS", "--cacert", trusted, f"https://{GUARDED_SITE}/echo")
    if echo != f"Bearer {'*' * len(TOKEN)}":
        raise RuntimeError(f"the token was not added and then masked: {echo}")
