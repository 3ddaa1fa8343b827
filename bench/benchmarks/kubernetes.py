"""On a cluster of one node: cold creates, policy changes, claims, and what a sandbox costs."""

import asyncio
import json
import os
import secrets
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.calls import Caller
from benchmarks.pair import NO_TARGET, Pair, adding, under
from benchmarks.rig import Rig
from harness.lab import images
from harness.lab.cluster import Cluster, Object, core, is_ready, path
from harness.lab.cluster_release import SANDBOXES, Release
from harness.lab.network import Namespace
from harness.lab.world import OTHER

MANY, PORT = 100, 7100
STAY = ["tail", "-f", "/dev/null"]
OPEN = {"egress": [{"action": "allow", "target": OTHER, "ports": [PORT]}]}
GROUP = "sandbox.opensandbox.io/v1alpha1"


def kubernetes(rig: Rig, seconds: int) -> Iterator[Pair]:
    with Bench(rig) as bench:
        # The kubelet looks at a pod's volumes every 300 ms, and the token is one, as is execd.
        for peer, token in [("a bare pod", True), ("a pod with no volume", False)]:
            bare, target = partial(bench.bare_pod, token), adding(300, "ms") if token else NO_TARGET
            yield Pair("Create, Kubernetes", peer, "ms", bench.cold, bare, target, 2)

        sandbox = bench.create()
        for way, by_api in [("the API", True), ("an edit of the resource", False)]:
            change = partial(bench.change_policy, sandbox, by_api)
            yield Pair(
                f"Policy change, by {way}", "", "ms", change, None, under(200, "ms"), seconds
            )
        bench.clear()

        for work, unit, figure in bench.costs():
            yield Pair(work, "", unit, partial(float, figure), None, NO_TARGET, 0)

        pooled, fast = f"{MANY} pooled pods", under(900, "ms")
        yield Pair(f"{pooled}, one batch", "", "ms", bench.claim_batch, None, fast, 0.4)
        yield Pair(f"{pooled}, as many creates", "", "ms", bench.claim_each, None, NO_TARGET, 0.4)


class Bench(ExitStack):
    """Within it, the calling thread is in the node's namespace."""

    def __init__(self, rig: Rig) -> None:
        super().__init__()
        self.beacon = self.enter_context(socket.create_server((OTHER, PORT)))
        self.beacon.settimeout(60)
        self.cluster = self.enter_context(Cluster(rig.world))
        self.release = Release(self.cluster)
        self.image = self.cluster.registry.push("busybox:1", images.busybox())
        self.enter_context(self.cluster.node.namespace.entered())
        self.api = self.enter_context(self.release.api())
        self.request = {"image": {"uri": self.image}, "resourceLimits": {}, "networkPolicy": OPEN}

    def create(self, entrypoint: list[str] = STAY) -> str:
        reply = self.api.post("/sandboxes", json=self.request | {"entrypoint": entrypoint})
        return str(reply.raise_for_status().json()["id"])

    def clear(self) -> None:
        """Returns once the node is idle again."""
        for plural in ["pools", "batchsandboxes"]:
            self.cluster.api.delete(path(plural, SANDBOXES)).raise_for_status()
        for item in self.api.get("/sandboxes", params={"pageSize": 200}).json()["items"]:
            self.api.delete(f"/sandboxes/{item['id']}")
        self.cluster.wait("no pods", lambda: not self.cluster.items("pods", SANDBOXES), 600)

    def cold(self) -> float:
        """Until the create is answered and the entrypoint has made a connection."""
        start = time.monotonic()
        self.create(_calling())
        elapsed = self._called(start)
        self.clear()
        return elapsed

    def bare_pod(self, token: bool) -> float:
        """Until its command has made a connection, which is before its status says that it runs."""
        container = {"name": "bare", "image": self.image, "command": _calling()}
        spec = {"containers": [container], "automountServiceAccountToken": token}
        pod = core("Pod", SANDBOXES, f"bare-{secrets.token_hex(4)}", spec=spec)
        pod["spec"]["terminationGracePeriodSeconds"] = 1
        start = time.monotonic()
        self.cluster.api.post(path("pods", SANDBOXES), json=pod).raise_for_status()
        elapsed = self._called(start)
        self.cluster.api.delete(path("pods", SANDBOXES, pod["metadata"]["name"]))
        self.clear()
        return elapsed

    def change_policy(self, sandbox: str, by_api: bool) -> float:
        """Until a connection from the sandbox gets the opposite verdict."""
        inside = Namespace(f"/proc/{self.cluster.pid(self._pod(sandbox))}/ns/net")
        was_open = self._connects(inside)
        policy = {"defaultAction": "deny", "egress": [] if was_open else OPEN["egress"]}
        start = time.monotonic()
        if by_api:
            self.api.put(f"/sandboxes/{sandbox}/networkpolicy", json=policy).raise_for_status()
        else:
            self.cluster.patch("sandboxes", SANDBOXES, sandbox, {"spec": {"networkPolicy": policy}})
        while self._connects(inside) == was_open:
            if time.monotonic() > start + 60:
                raise TimeoutError("the change is not in force")
            time.sleep(0.002)
        inside.close()
        return (time.monotonic() - start) * 1000

    def costs(self) -> Iterator[tuple[str, str, float]]:
        """Of each of many cold sandboxes. A role's memory is that of its largest replica."""
        roles = ["api", "gateway", "agent"]
        pids = {role: [self.cluster.pid(pod) for pod in self.release.pods(role)] for role in roles}
        memory = {role: max(map(_memory, pids[role])) for role in roles}
        cpu = {role: sum(map(_cpu, pids[role])) for role in roles}
        writes = len(self.cluster.writes())
        with ThreadPoolExecutor(4) as threads:
            made = list(threads.map(lambda _: self.create(), range(MANY)))
        grown = {role: max(map(_memory, pids[role])) - memory[role] for role in roles}
        stored = [self.cluster.get(kind, SANDBOXES, made[0]) for kind in ["sandboxes", "pods"]]
        self.clear()
        writes = len(self.cluster.writes()) - writes
        for role in roles:
            spent = sum(map(_cpu, pids[role])) - cpu[role]
            yield f"Memory of the {role}, idle", "MiB", memory[role] / 1024
            yield f"Memory of the {role}, for each sandbox", "KiB", grown[role] / MANY
            yield f"CPU of the {role}, to create and delete", "ms", spent / MANY
        yield "Writes to Kubernetes, to create and delete", "writes", writes / MANY
        yield "A Sandbox and its pod, as JSON", "KiB", len(json.dumps(stored)) / 1024

    def claim_batch(self) -> float:
        """Until its status says that every member runs under its policy."""
        self._fill_pool()
        batch = _resource("BatchSandbox", replicas=MANY, poolRef="warm", networkPolicy=OPEN)
        place = path("batchsandboxes", SANDBOXES)
        watch = {"watch": "1", "resourceVersion": "0"}
        with self.cluster.api.stream("GET", place, params=watch) as events:
            start = time.monotonic()
            self.cluster.api.post(place, json=batch).raise_for_status()
            seen = (json.loads(line)["object"].get("status", {}) for line in events.iter_lines())
            next(status for status in seen if status.get("ready") == MANY)
            elapsed = time.monotonic() - start
        self.clear()
        return elapsed * 1000

    def claim_each(self) -> float:
        request = {"entrypoint": STAY, "networkPolicy": OPEN, "extensions": {"poolRef": "warm"}}

        async def measure() -> float:
            callers = [await Caller.connect(self.release.key) for _ in range(MANY)]
            start = time.monotonic()
            await asyncio.gather(*(one.call("POST /sandboxes", request) for one in callers))
            elapsed = time.monotonic() - start
            for caller in callers:
                caller.close()
            return elapsed * 1000

        self._fill_pool()
        elapsed = asyncio.run(measure())
        self.clear()
        return elapsed

    def _fill_pool(self) -> None:
        """It is at its greatest size, so no pod starts during a claim."""
        container = {"name": "main", "image": self.image, "command": STAY}
        sizes = dict.fromkeys(["bufferMin", "bufferMax", "poolMin", "poolMax"], MANY)
        template = {"spec": {"containers": [container]}}
        self.cluster.apply(_resource("Pool", template=template, capacitySpec=sizes))
        while sum(map(is_ready, self.cluster.items("pods", SANDBOXES))) < MANY:
            time.sleep(2)
        time.sleep(2)

    def _pod(self, name: str) -> Object:
        pod = self.cluster.get("pods", SANDBOXES, name)
        assert pod
        return pod

    def _called(self, start: float) -> float:
        self.beacon.accept()[0].close()
        return (time.monotonic() - start) * 1000

    def _connects(self, inside: Namespace) -> bool:
        try:
            with inside.entered():
                socket.create_connection((OTHER, PORT), 5).close()
        except ConnectionError:
            return False
        self.beacon.accept()[0].close()
        return True


def _calling() -> list[str]:
    return ["sh", "-c", f"nc {OTHER} {PORT}; exec {' '.join(STAY)}"]


def _resource(kind: str, **spec: object) -> Object:
    return core(kind, SANDBOXES, "warm", spec=spec) | {"apiVersion": GROUP}


def _memory(pid: int | None) -> int:
    """In KiB, without the pages of the binary, which replicas on a node share."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0])


def _cpu(pid: int | None) -> float:
    """In ms."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) * 1000 / os.sysconf("SC_CLK_TCK")
