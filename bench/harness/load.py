"""The load generators. Each returns one figure, and fails if any of its requests did."""

import json
import re

from lab.network import Namespace, sh


def wrk(client: Namespace, url: str, connections: int, seconds: int) -> float:
    """Requests a second."""
    with client.entered():
        report = sh("wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=10s", url)
    if "Socket errors" in report or "Non-2xx" in report:
        raise RuntimeError(f"some requests failed:\n{report}")
    return _figure(r"Requests/sec:\s+([\d.]+)", report)


def iperf(client: Namespace, address: str, seconds: int) -> float:
    """Gbit/s."""
    with client.entered():
        report = json.loads(sh("iperf3", "--json", "--client", address, "--time", str(seconds)))
    return float(report["end"]["sum_received"]["bits_per_second"]) / 1e9


def dnsperf(client: Namespace, server: str, queries: str, seconds: int) -> float:
    """Queries a second."""
    with client.entered():
        report = sh("dnsperf", "-s", server, "-d", queries, "-l", str(seconds), "-q", "64")
    if _figure(r"NOERROR (\d+)", report) != _figure(r"Queries sent:\s+(\d+)", report):
        raise RuntimeError(f"some queries failed:\n{report}")
    return _figure(r"Queries per second:\s+([\d.]+)", report)


def _figure(pattern: str, report: str) -> float:
    found = re.search(pattern, report)
    if not found:
        raise RuntimeError(f"no {pattern} in:\n{report}")
    return float(found[1])
