"""One node with many running sandboxes, beside a node with one."""

import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from statistics import mean, median

import httpx

from benchmarks import traffic
from benchmarks.pair import NO_TARGET, Pair, Target, at_least, at_most, under
from benchmarks.processes import kernel_kibibytes, kibibytes, own_cpu_seconds, server
from benchmarks.rig import SANDBOX, Rig, Subject
from harness.lab.node import GATEWAY, Node

LANES = [
    ("Ingress", "req/s", traffic.ingress),
    ("Kernel lane", "Gbit/s", traffic.kernel),
    ("Checked lane", "req/s", traffic.checked),
    ("Inspected lane", "req/s", traffic.inspected),
    ("Cached DNS", "queries/s", traffic.dns),
]
# Long enough for the server's timers to fire.
IDLE_SECONDS = 32
# By then the server has given back what its last work freed, and its spare threads have ended.
SETTLE_SECONDS = 17


def scale(rig: Rig, seconds: int) -> Iterator[Pair]:
    with closing(Node(rig.world)) as node:
        node.start()
        yield _once("Idle CPU, no sandbox", "ms/s", _idle_cpu(node), under(1, "ms/s"))
        resident = kibibytes(server(node), "VmRSS") / 1024
        yield _once("Idle memory, no sandbox", "MiB", resident, under(30, "MiB"))
        private = kibibytes(server(node), "RssAnon") / 1024
        yield _once("Of that, not mapped from files", "MiB", private, NO_TARGET)
        node.stop()

        subject, many = Subject(rig, node, flow_log=True), f"{rig.sandboxes:,} sandboxes"
        single = Subject(rig, rig.new_node(), flow_log=True)
        time.sleep(SETTLE_SECONDS)
        before = kibibytes(subject.pid, "VmRSS"), kernel_kibibytes()
        made, times = _fill(node, rig.sandboxes - 1)
        few = max(1, min(20, len(times) // 2))
        last, first = partial(median, times[-few:]), partial(median, times[:few])
        yield Pair(f"The last creates of {many}", "the first", "ms", last, first, at_most(1.5), 0)

        yield _once(f"Idle CPU, {many}", "ms/s", _idle_cpu(node), under(1, "ms/s"))
        ours = (kibibytes(subject.pid, "VmRSS") - before[0]) / len(made)
        kernel = (kernel_kibibytes() - before[1]) / len(made)
        execd = mean(kibibytes(node.pid(sandbox), "RssAnon") for sandbox in made)
        yield _once(f"The server's memory for each of {many}", "KiB", ours, under(64, "KiB"))
        yield _once("The kernel's memory for each", "KiB", kernel, NO_TARGET)
        yield _once("execd's private memory for each", "KiB", execd, NO_TARGET)

        for lane, unit, load in LANES:
            crowded, alone = load(rig, subject, 1), load(rig, single, 1)
            work = f"{lane}, {many}"
            yield Pair(work, "one sandbox", unit, crowded, alone, at_least(0.9), seconds)
        restart = partial(_restart, node, made[-1])
        yield Pair(f"A restart with {many}", "", "ms", restart, None, under(2000, "ms"), 0.5)


def _once(work: str, unit: str, value: float, target: Target) -> Pair:
    return Pair(work, "", unit, lambda: value, None, target, 0)


def _fill(node: Node, count: int) -> tuple[list[str], list[float]]:
    """Creates sandboxes one after another. Returns their ids, and how long each took."""
    made, times = [], []
    with node.namespace.entered(), node.api() as api:
        for _ in range(count):
            start = time.monotonic()
            made.append(api.post("/sandboxes", json=SANDBOX).raise_for_status().json()["id"])
            times.append((time.monotonic() - start) * 1000)
    return made, times


def _idle_cpu(node: Node) -> float:
    """Milliseconds of CPU in a second, once the work before it has died down."""
    time.sleep(SETTLE_SECONDS)
    before = own_cpu_seconds(server(node))
    time.sleep(IDLE_SECONDS)
    return (own_cpu_seconds(server(node)) - before) * 1000 / IDLE_SECONDS


def _restart(node: Node, sandbox: str) -> float:
    """From the start of the new process to an answer from inside a sandbox."""
    with node.namespace.entered(), node.api() as api, httpx.Client(verify=False) as client:
        token = api.get(f"/sandboxes/{sandbox}/endpoints/44772").json()["headers"]
        node.stop()
        start = time.monotonic()
        node.start()
        while client.get(f"http://{GATEWAY}/{sandbox}/44772/ping", headers=token).is_error:
            if time.monotonic() - start > 60:
                raise RuntimeError("the sandbox did not come back")
            time.sleep(0.005)
        return (time.monotonic() - start) * 1000
