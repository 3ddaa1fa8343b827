"""Each kind of input at a usual size and at ten times that. Cost must grow no faster than size."""

import json
import resource
import socket
import ssl
from collections.abc import Callable, Iterator
from functools import partial

import httpx

from benchmarks import traffic
from benchmarks.pair import Pair, at_most
from benchmarks.processes import own_cpu_seconds
from benchmarks.rig import OUR_SITE, Rig
from harness.lab.network import sh
from harness.lab.node import BINARY, GATEWAY
from harness.lab.world import SITE

LINEAR = at_most(12)
"""Ten times, and a little for sorting and for caches."""


def sizes(rig: Rig, seconds: int) -> Iterator[Pair]:
    sandbox = rig.new_sandbox(rig.node)
    kinds: list[tuple[str, int, Callable[[int], float]]] = [
        ("A policy file of {:,} rules", 1000, partial(_rules, rig)),
        ("A policy file with {:,} includes", 100, partial(_includes, rig)),
        ("A policy file with {:,} secrets", 100, partial(_secrets, rig)),
        ("A networkPolicy of {:,} rules", 1000, partial(_network_policy, rig, sandbox)),
        ("An API body of {:,} bytes", 100_000, partial(_body, rig)),
        ("JSON that nests {:,} deep", 10_000, partial(_nesting, rig)),
        ("A head of {:,} bytes at the gateway", 6000, partial(_head, rig)),
        ("A ClientHello of {:,} bytes", 2000, partial(_hello, rig)),
    ]
    for work, usual, cost in kinds:
        large, small = partial(cost, 10 * usual), partial(cost, usual)
        yield Pair(work.format(10 * usual), f"{usual:,}", "µs of CPU", large, small, LINEAR, 0.5)


def _rules(rig: Rig, count: int) -> float:
    rule = "[[allow]]\nhosts = 'h{0}.example'\npaths = '/v{0}/**'\n"
    return _check(rig, "".join(map(rule.format, range(count))))


def _includes(rig: Rig, count: int) -> float:
    parts = [rig.write(f"part{n}.toml", f"allow.hosts = 'h{n}.example'") for n in range(count)]
    return _check(rig, f"include = {json.dumps(parts)}")


def _secrets(rig: Rig, count: int) -> float:
    secret = (
        "[[secret]]\nname = 's{0}'\nhosts = 'h{0}.example'\nsource.env = 'V'\nauth = 'bearer'\n"
    )
    return _check(rig, "default = 'allow'\n" + "".join(map(secret.format, range(count))))


def _check(rig: Rig, policy: str) -> float:
    path = rig.write("sized.toml", policy)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    sh(BINARY, "policy", "check", path)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1e6


def _network_policy(rig: Rig, sandbox: str, count: int) -> float:
    rules = [{"action": "allow", "target": f"h{n}.example"} for n in range(count)]
    body = json.dumps({"egress": rules})
    return _call(rig, "PUT", f"/sandboxes/{sandbox}/networkpolicy", body, 200, 3)


def _body(rig: Rig, size: int) -> float:
    """It is parsed whole, and then refused for its `templateId`."""
    variables = {f"V{number:07}": "value" for number in range(size // 21)}
    return _call(rig, "POST", "/sandboxes", json.dumps({"env": variables, "templateId": 1}), 501, 5)


def _nesting(rig: Rig, depth: int) -> float:
    body = '{"templateId":' + "[" * depth + "]" * depth + "}"
    return _call(rig, "POST", "/sandboxes", body, 501, 20)


def _call(rig: Rig, method: str, path: str, body: str, status: int, times: int) -> float:
    with rig.node.namespace.entered(), rig.node.api() as api:

        def call() -> None:
            reply = api.request(method, path, content=body)
            if reply.status_code != status:
                raise RuntimeError(f"{method} {path}: {reply.status_code} {reply.text[:200]}")

        return _server_cpu(rig, call, times)


def _head(rig: Rig, size: int) -> float:
    traffic.serve_inside(rig, rig.logged.sandbox)
    url, padding = f"http://{GATEWAY}/{rig.logged.id}/8000/", {"Padding": "a" * size}
    with rig.node.namespace.entered(), httpx.Client(headers=padding, verify=False) as client:
        return _server_cpu(rig, lambda: client.get(url).raise_for_status(), 100)


def _hello(rig: Rig, size: int) -> float:
    traffic.checked(rig, rig.logged, 1)
    context = ssl.create_default_context(cafile=rig.world.ca_file)
    context.set_alpn_protocols(["http/1.1", *["a" * 99] * (size // 100 - 5)])

    def shake_hands() -> None:
        with socket.create_connection((SITE, 443)) as connection:
            context.wrap_socket(connection, server_hostname=OUR_SITE).close()

    with rig.logged.sandbox.entered():
        return _server_cpu(rig, shake_hands, 50)


def _server_cpu(rig: Rig, work: Callable[[], object], times: int) -> float:
    before = own_cpu_seconds(rig.logged.pid)
    for _ in range(times):
        work()
    return (own_cpu_seconds(rig.logged.pid) - before) * 1e6 / times
