"""The gateway and each lane, set up once for Sandgate and once for a peer."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from functools import partial

from harness.load import dnsperf, iperf, wrk
from harness.pair import Pair, at_least
from harness.rig import GUARDED_SITE, GUEST, OUR_SITE, PEER, PEER_SITE, THREADS, Rig, Subject
from lab.network import sh
from lab.node import GATEWAY
from lab.world import NAME_SERVER, OTHER, SITE

SMALL = "location / { return 200 'hello, world'; }"


def logging(rig: Rig, work: str, unit: str, load: Callable[[Subject], float]) -> Pair:
    on, off = partial(load, rig.logged), partial(load, rig.unlogged)
    return Pair(work, "the flow log off", unit, on, off, at_least(0.9))


def ingress(rig: Rig, seconds: int) -> Iterator[Pair]:
    insides = {"ours": rig.logged.sandbox, "unlogged": rig.unlogged.sandbox, "theirs": rig.guest}
    for name, inside in insides.items():
        rig.nginx(name, inside, 8000, 1, f"server {{ listen 8000; {SMALL} }}")
    proxy = f"""
        upstream guest {{ server {GUEST}:8000; keepalive 256; keepalive_requests 1000000000; }}
        server {{
            listen {GATEWAY} reuseport;
            location /guest/8000/ {{
                proxy_pass http://guest/; proxy_http_version 1.1; proxy_set_header Connection "";
                proxy_set_header X-Forwarded-For $remote_addr;
            }}
        }}
    """
    rig.nginx("proxy", rig.peer_node.namespace, 28888, THREADS, proxy)

    def load(subject: Subject) -> float:
        return wrk(subject.node.namespace, f"http://{GATEWAY}/{subject.id}/8000/", 64, seconds)

    work, ours = "Ingress, small replies", partial(load, rig.logged)
    theirs = partial(wrk, rig.peer_node.namespace, f"http://{GATEWAY}/guest/8000/", 64, seconds)
    yield Pair(work, "nginx", "req/s", ours, theirs, at_least(0.6))
    yield logging(rig, work, "req/s", load)
    with rig.node.namespace.entered(), rig.node.api() as api:
        path = f"/sandboxes/{rig.logged.id}/endpoints/8000?expires={int(time.time()) + 3600}"
        signed = partial(wrk, rig.node.namespace, api.get(path).json()["url"], 64, seconds)
    yield Pair("Ingress, a signed route", "an open one", "req/s", signed, ours, at_least(0.9))


def kernel(rig: Rig, seconds: int) -> Iterator[Pair]:
    rig.daemon(rig.world.namespace, 5201, "iperf3", "--server", "--bind", SITE)
    for subject in [rig.logged, rig.unlogged]:
        with subject.sandbox.entered():
            sh("dig", f"@{NAME_SERVER}", OUR_SITE)
    # Short turns, because the figure drifts with where the scheduler puts the two ends.
    ours, theirs = (partial(iperf, inside, SITE, 1) for inside in [rig.logged.sandbox, rig.guest])
    work = "Kernel lane, one stream"
    yield Pair(work, "unfiltered veth", "Gbit/s", ours, theirs, at_least(0.95), seconds)
    yield logging(rig, work, "Gbit/s", lambda subject: iperf(subject.sandbox, SITE, 1))


def checked(rig: Rig, seconds: int) -> Iterator[Pair]:
    (rig.directory / "large").write_bytes(os.urandom(4 << 20))
    pem = rig.world.key_and_chain
    origin = f"""server {{
        listen {SITE}:443 ssl; ssl_certificate {pem}; ssl_certificate_key {pem};
        {SMALL} location /large {{ root {rig.directory}; }}
    }}"""
    rig.nginx("origin", rig.world.namespace, 443, 1, origin)
    passthrough = f"""
        global
            nbthread {THREADS}
            maxconn 4096
        listen sni
            bind {PEER}:443
            mode tcp
            option splice-auto
            timeout connect 10s
            timeout client 60s
            timeout server 60s
            tcp-request inspect-delay 5s
            tcp-request content accept if {{ req.ssl_sni -i {PEER_SITE} }}
            tcp-request content reject
            server origin {SITE}:443\n"""
    rig.daemon(
        rig.peer_node.namespace, 443, "haproxy", "-db", "-f", rig.write("haproxy.cfg", passthrough)
    )
    for size, path, connections in [("small", "", 64), ("4 MiB", "large", 8)]:
        ours = partial(wrk, rig.logged.sandbox, f"https://{OUR_SITE}/{path}", connections, seconds)
        theirs = partial(wrk, rig.guest, f"https://{PEER_SITE}/{path}", connections, seconds)
        yield Pair(
            f"Checked lane, {size} replies", "haproxy, by SNI", "req/s", ours, theirs, at_least(0.8)
        )
    url = f"https://{OUR_SITE}/"
    yield logging(
        rig, "Checked lane, small replies", "req/s", lambda it: wrk(it.sandbox, url, 64, seconds)
    )


def inspected(rig: Rig, seconds: int) -> Iterator[Pair]:
    token = secrets.token_hex(20)
    pem, roots, url = rig.world.key_and_chain, rig.world.ca_file, f"https://{GUARDED_SITE}/"
    tls = f"ssl_protocols TLSv1.3; ssl_certificate {pem}; ssl_certificate_key {pem};"
    # wrk fails on a 401, so every request that is counted had the token added.
    origin = f"""server {{
        listen {OTHER}:443 ssl; {tls}
        if ($http_authorization != "Bearer {token}") {{ return 401; }}
        {SMALL} location /echo {{ return 200 $http_authorization; }}
    }}"""
    rig.nginx("guarded", rig.world.namespace, 443, 1, origin)
    with rig.guest.entered():
        status = sh("curl", "-sS", "--cacert", str(roots), "-o/dev/null", "-w%{http_code}", url)
    if status != "401":
        raise RuntimeError(f"the origin answered {status} to a request without the token")

    auth = {"type": "bearer", "credential": "token"}
    vault = {
        "credentials": [{"name": "token", "source": {"type": "inline", "value": token}}],
        "bindings": [{"name": "origin", "match": {"hosts": [GUARDED_SITE]}, "auth": auth}],
    }
    for subject in [rig.logged, rig.unlogged]:
        with subject.node.namespace.entered(), subject.node.api() as api:
            api.post(f"/sandboxes/{subject.id}/credential-vault", json=vault).raise_for_status()
        trusted = f"/proc/{subject.node.pid(subject.id)}/root/etc/ssl/certs/ca-certificates.crt"
        with subject.sandbox.entered():
            sh("dig", f"@{NAME_SERVER}", GUARDED_SITE)
            echo = sh("curl", "-sS", "--cacert", trusted, f"{url}echo")
        if echo != f"Bearer {'*' * len(token)}":
            raise RuntimeError(f"the token was not added and then masked: {echo}")

    proxy = f"""
        upstream origin {{ server {OTHER}:443; keepalive 256; keepalive_requests 1000000000; }}
        server {{
            listen {PEER}:8443 ssl reuseport; {tls}
            location / {{
                proxy_pass https://origin; proxy_http_version 1.1; proxy_set_header Connection "";
                proxy_set_header Host {GUARDED_SITE};
                proxy_set_header Authorization "Bearer {token}";
                proxy_ssl_protocols TLSv1.3; proxy_ssl_server_name on;
                proxy_ssl_name {GUARDED_SITE};
                proxy_ssl_verify on; proxy_ssl_trusted_certificate {roots};
            }}
        }}
    """
    rig.nginx("injector", rig.peer_node.namespace, 8443, THREADS, proxy)
    mitmproxy = [
        "--quiet",
        f"--mode=reverse:https://{GUARDED_SITE}",
        f"--listen-host={PEER}",
        "--listen-port=8444",
        f"--modify-headers=/~q/Authorization/Bearer {token}",
        f"--set=confdir={rig.directory}/mitmproxy",
        f"--set=ssl_verify_upstream_trusted_ca={roots}",
    ]
    rig.daemon(rig.peer_node.namespace, 8444, "mitmdump", *mitmproxy)
    # With 64 connections, mitmproxy would spend much of each turn on their handshakes.
    peers = [("nginx, TLS on both sides", 8443, 64, 0.6), ("mitmproxy", 8444, 16, 20)]
    work = "Inspected lane, small replies"
    for peer, port, connections, least in peers:
        ours = partial(wrk, rig.logged.sandbox, url, connections, seconds)
        theirs = partial(wrk, rig.guest, f"https://{PEER_SITE}:{port}/", connections, seconds)
        yield Pair(work, peer, "req/s", ours, theirs, at_least(least))
    yield logging(rig, work, "req/s", lambda subject: wrk(subject.sandbox, url, 64, seconds))


def dns(rig: Rig, seconds: int) -> Iterator[Pair]:
    names = [f"host{number}.example" for number in range(1000)]
    for number, name in enumerate(names):
        rig.world.zone.add(name, "A", f"192.0.2.{number % 250 + 1}", ttl=3600)
    queries = rig.write("queries", "".join(f"{name} A\n" for name in names))
    options = [f"--server={NAME_SERVER}", f"--listen-address={PEER}", "--cache-size=10000"]
    plain = [
        "--keep-in-foreground",
        "--conf-file=/dev/null",
        "--pid-file=",
        "--no-resolv",
        "--no-hosts",
    ]
    rig.daemon(rig.peer_node.namespace, 53, "dnsmasq", "--bind-interfaces", *plain, *options)
    ours = partial(dnsperf, rig.logged.sandbox, PEER, queries, seconds)
    theirs = partial(dnsperf, rig.guest, PEER, queries, seconds)
    yield Pair("Cached DNS", "dnsmasq", "queries/s", ours, theirs, at_least(0.7))
    yield logging(
        rig, "Cached DNS", "queries/s", lambda it: dnsperf(it.sandbox, PEER, queries, seconds)
    )
