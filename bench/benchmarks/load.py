"""The load generators. Each fails if any of its requests did.

`proxy` is the process that carries the load. Its CPU time, and its children's, is shared out over
the requests.
"""

import json
import re
from statistics import quantiles

from benchmarks import websocket
from benchmarks.pair import Reading
from benchmarks.processes import cpu_seconds
from harness.lab.network import Namespace, sh

MILLISECONDS = {"us": 0.001, "ms": 1, "s": 1000}


def wrk(
    client: Namespace, url: str, proxy: int | None, connections: int, seconds: int, *more: str
) -> Reading:
    """Requests a second. `more` are further options."""
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=10s", "--latency", *more]
    before = cpu_seconds(proxy) if proxy else 0
    with client.entered():
        report = sh("wrk", *options, url)
    count = _figure(r"(\d+) requests in", report)
    if "Socket errors" in report or "Non-2xx" in report or not count:
        raise RuntimeError(f"some requests failed:\n{report}")
    p99, unit = _groups(r"99%\s+([\d.]+)(\w+)", report)
    return Reading(
        _figure(r"Requests/sec:\s+([\d.]+)", report),
        p99_ms=float(p99) * MILLISECONDS[unit],
        cpu_us=(cpu_seconds(proxy) - before) * 1e6 / count if proxy else None,
    )


def reconnecting(client: Namespace, url: str, proxy: int | None) -> Reading:
    """New connections a second. They are few at a time, since wrk spins during a handshake."""
    return wrk(client, url, proxy, 8, 1, "--header=Connection: close")


def h2load(client: Namespace, url: str, proxy: int, seconds: int) -> Reading:
    """HTTP/2 requests a second, on 4 connections of 16 streams."""
    before = cpu_seconds(proxy)
    with client.entered():
        report = sh("h2load", "-c4", "-m16", f"--duration={seconds}", url)
    count = _figure(r"(\d+) succeeded", report)
    if " 0 failed" not in report or not count:
        raise RuntimeError(f"some requests failed:\n{report}")
    return Reading(count / seconds, cpu_us=(cpu_seconds(proxy) - before) * 1e6 / count)


def messages(client: Namespace, url: str, proxy: int, seconds: int) -> Reading:
    """WebSocket round trips a second, on 64 connections."""
    before = cpu_seconds(proxy)
    with client.entered():
        count = websocket.round_trips(url, 64, seconds)
    return Reading(count / seconds, cpu_us=(cpu_seconds(proxy) - before) * 1e6 / count)


def iperf(client: Namespace, address: str, seconds: int) -> Reading:
    """Gbit/s."""
    with client.entered():
        report = json.loads(sh("iperf3", "--json", "--client", address, "--time", str(seconds)))
    return Reading(float(report["end"]["sum_received"]["bits_per_second"]) / 1e9)


def dnsperf(client: Namespace, server: str, proxy: int, queries: str, seconds: int) -> Reading:
    """Queries a second."""
    argv = ["dnsperf", "-s", server, "-d", queries, "-q", "64"]
    with client.entered():
        # Printing each answer slows the client, so latency has a short run of its own.
        answers = re.findall(r"^> NOERROR .* ([\d.]+)$", sh(*argv, "-v", "-n", "5"), re.MULTILINE)
        before = cpu_seconds(proxy)
        report = sh(*argv, "-l", str(seconds))
    count = _figure(r"Queries sent:\s+(\d+)", report)
    if _figure(r"NOERROR (\d+)", report) != count:
        raise RuntimeError(f"some queries failed:\n{report}")
    return Reading(
        _figure(r"Queries per second:\s+([\d.]+)", report),
        p99_ms=quantiles(map(float, answers), n=100)[-1] * 1000,
        cpu_us=(cpu_seconds(proxy) - before) * 1e6 / count,
    )


def _figure(pattern: str, report: str) -> float:
    return float(_groups(pattern, report)[0])


def _groups(pattern: str, report: str) -> tuple[str, ...]:
    found = re.search(pattern, report)
    if not found:
        raise RuntimeError(f"no {pattern} in:\n{report}")
    return found.groups()
