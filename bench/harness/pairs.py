"""Each piece of work, set up once for Sandgate and once for its peer."""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from opensandbox import SandboxSync
from opensandbox.config import ConnectionConfigSync
from opensandbox.models.execd_sync import ExecutionHandlersSync
from opensandbox.models.sandboxes import NetworkPolicy, NetworkRule

from harness.load import dnsperf, iperf, wrk
from harness.rig import GUARDED_SITE, GUEST, OUR_SITE, PEER, PEER_SITE, THREADS, Rig
from lab.network import sh
from lab.node import API, GATEWAY
from lab.world import NAME_SERVER, OTHER, SITE

SMALL = "location / { return 200 'hello, world'; }"


@dataclass
class Pair:
    work: str
    peer: str
    unit: str
    ours: Callable[[], float]
    theirs: Callable[[], float]
    least_ratio: float | None = None
    most: float | None = None
    """A ceiling on our own figure, where the target is not a ratio."""
    samples_per_round: int = 1


def ingress(rig: Rig, seconds: int) -> Iterator[Pair]:
    for name, inside in [("ours", rig.sandbox), ("theirs", rig.guest)]:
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
    ours = partial(wrk, rig.node.namespace, f"http://{GATEWAY}/{rig.sandbox_id}/8000/", 64, seconds)
    theirs = partial(wrk, rig.peer_node.namespace, f"http://{GATEWAY}/guest/8000/", 64, seconds)
    yield Pair("Ingress, small replies", "nginx", "req/s", ours, theirs, 0.6)


def kernel(rig: Rig, seconds: int) -> Iterator[Pair]:
    rig.daemon(rig.world.namespace, 5201, "iperf3", "--server", "--bind", SITE)
    with rig.sandbox.entered():
        sh("dig", f"@{NAME_SERVER}", OUR_SITE)
    # Short turns, because the figure drifts with where the scheduler puts the two ends.
    ours, theirs = (partial(iperf, inside, SITE, 1) for inside in [rig.sandbox, rig.guest])
    yield Pair(
        "Kernel lane, one stream", "unfiltered veth", "Gbit/s", ours, theirs, 0.95, None, seconds
    )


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
        ours = partial(wrk, rig.sandbox, f"https://{OUR_SITE}/{path}", connections, seconds)
        theirs = partial(wrk, rig.guest, f"https://{PEER_SITE}/{path}", connections, seconds)
        yield Pair(f"Checked lane, {size} replies", "haproxy, by SNI", "req/s", ours, theirs, 0.8)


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
    with rig.node.namespace.entered(), rig.node.api() as api:
        api.post(f"/sandboxes/{rig.sandbox_id}/credential-vault", json=vault).raise_for_status()
    trusted = f"/proc/{rig.node.pid(rig.sandbox_id)}/root/etc/ssl/certs/ca-certificates.crt"
    with rig.sandbox.entered():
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
    for peer, port, connections, least in peers:
        ours = partial(wrk, rig.sandbox, url, connections, seconds)
        theirs = partial(wrk, rig.guest, f"https://{PEER_SITE}:{port}/", connections, seconds)
        yield Pair("Inspected lane, small replies", peer, "req/s", ours, theirs, least)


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
    ours = partial(dnsperf, rig.sandbox, PEER, queries, seconds)
    theirs = partial(dnsperf, rig.guest, PEER, queries, seconds)
    yield Pair("Cached DNS", "dnsmasq", "queries/s", ours, theirs, 0.7)


def create(rig: Rig, seconds: int) -> Iterator[Pair]:
    policy = NetworkPolicy(egress=[NetworkRule(action="allow", target=OUR_SITE)])

    def ours() -> float:
        arrivals: list[float] = []
        handlers = ExecutionHandlersSync(on_stdout=lambda _: arrivals.append(time.monotonic()))
        with rig.node.namespace.entered():
            config = ConnectionConfigSync(domain=API, api_key=rig.node.key)
            start = time.monotonic()
            with SandboxSync.create(
                "host", connection_config=config, network_policy=policy
            ) as sandbox:
                sandbox.commands.run("echo ready", handlers=handlers)
                sandbox.kill()
        return (arrivals[0] - start) * 1000

    # runc's default container on the node's own root, with no network and no API.
    bundle = rig.directory / "bundle"
    (bundle / "rootfs").mkdir(parents=True)
    sh("runc", "spec", "--bundle", str(bundle))
    spec = json.loads((bundle / "config.json").read_text())
    spec["process"] |= {"terminal": False, "args": ["echo", "ready"], "rlimits": []}
    for path in filter(os.path.exists, ["/usr", "/lib", "/lib64"]):
        spec["mounts"].append({"destination": path, "source": path, "options": ["bind", "ro"]})
    (bundle / "config.json").write_text(json.dumps(spec))

    def theirs() -> float:
        start = time.monotonic()
        sh(
            "runc",
            "--root",
            str(bundle / "state"),
            "run",
            "--bundle",
            str(bundle),
            "sandgate-bench",
            stdin="",
        )
        return (time.monotonic() - start) * 1000

    yield Pair(
        "SDK create to first output", "bare runc run", "ms", ours, theirs, None, 150, 2 * seconds
    )


ALL = {work.__name__: work for work in [ingress, kernel, checked, inspected, dns, create]}
