"""Sandgate on the lab's cluster, installed from its chart with helm."""

import json
import os
import secrets
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import httpx

from harness.lab import cluster_images
from harness.lab.cluster import Cluster, Object, is_ready
from harness.lab.cluster_control import TOOLS
from harness.lab.cluster_worker import Worker
from harness.lab.network import sh
from harness.lab.node import API, GATEWAY
from harness.paths import REPOSITORY

CHART = REPOSITORY / "control/deploy/helm"
NAMESPACE, SANDBOXES = "sandgate", "sandboxes"
HAS_AGENT = "lab/agent"


class Release:
    """In the first node's namespace its Services are at `API` and `GATEWAY`, as a server is on any
    other node of the lab."""

    def __init__(self, cluster: Cluster, values: Object | None = None) -> None:
        self.cluster, self.key = cluster, secrets.token_hex(16)
        image = cluster.registry.push("sandgate:1", cluster_images.product())
        repository, _, tag = image.rpartition(":")

        def beside_the_tests(address: str) -> Object:
            service = {"type": "NodePort", "nodePort": int(address.partition(":")[2])}
            node = {"kubernetes.io/hostname": cluster.workers[0].name}
            return {"service": service, "nodeSelector": node}

        # Without requests of their own, pods would reserve their limits, and only two would fit.
        container = {"name": "sandbox", "resources": {"requests": {"cpu": "0", "memory": "0"}}}
        config = {
            "kubernetes": {"pod_template": {"spec": {"containers": [container]}}},
            "gateway": {"public_address": GATEWAY, "access": "public"},
            "egress": {"extra_ca_files": ["world.pem"]},
        }
        defaults = {
            "image": {"repository": repository, "tag": tag},
            "apiKey": self.key,
            "drainSeconds": 0,
            "config": config,
            "files": {"world.pem": cluster.world.ca_file.read_text()},
            "api": beside_the_tests(API),
            "gateway": beside_the_tests(GATEWAY),
            "agent": {"nodeSelector": {HAS_AGENT: "yes"}},
        }
        self.values = merged(defaults, values or {})
        for worker in cluster.workers:
            self._label(worker, "yes")
        self.upgrade({})

    def upgrade(self, changes: Object) -> None:
        """Installs the first values with these changes, and waits until only new pods are left."""
        file = self.cluster.directory / "values.json"
        file.write_text(json.dumps(merged(self.values, changes)))
        options = [f"--namespace={NAMESPACE}", "--create-namespace", f"--values={file}"]
        options.append(f"--kubeconfig={self.cluster.control.kubeconfig}")
        helm(self.cluster.directory, "upgrade", "--install", "sandgate", str(CHART), *options)
        self.settle()

    def settle(self) -> None:
        """Waits until every role has all its pods, and they are ready."""
        try:
            self.cluster.wait("Sandgate's pods", self._is_whole)
            with self.cluster.node.namespace.entered():
                self.cluster.wait("Sandgate's Services", self._is_served)
        except (TimeoutError, RuntimeError) as error:
            pods = self.cluster.kubectl("get", "pods,events", f"--namespace={NAMESPACE}")
            error.add_note(pods[-3000:] + self.cluster.logs(NAMESPACE)[-5000:])
            raise

    def pods(self, role: str, worker: Worker | None = None) -> list[Object]:
        pods = self.cluster.items("pods", NAMESPACE, f"sandgate.internal/role={role}")
        return [pod for pod in pods if not worker or pod["spec"].get("nodeName") == worker.name]

    def api(self) -> httpx.Client:
        """Use it inside the first node's namespace."""
        headers = {"OPEN-SANDBOX-API-KEY": self.key}
        return httpx.Client(base_url=f"http://{API}/v1", headers=headers, timeout=120, verify=False)

    def schedule_agent(self, worker: Worker) -> None:
        """It need not become ready."""
        self._label(worker, "yes")
        self.cluster.wait("an agent", lambda: self.pods("agent", worker))

    def start_agent(self, worker: Worker) -> None:
        self.schedule_agent(worker)
        self.settle()

    def stop_agent(self, worker: Worker, how: signal.Signals = signal.SIGTERM) -> None:
        """It stays down until `start_agent`."""
        [pod] = self.pods("agent", worker)
        pid = self.cluster.pid(pod)
        assert pid
        if how == signal.SIGKILL:
            # If it died before its pod was deleted, the kubelet would start it again.
            os.kill(pid, signal.SIGSTOP)
        self._label(worker, None)
        if how == signal.SIGKILL:
            self.cluster.wait("a deletion", lambda: not is_ready(self.pods("agent", worker)[0]))
            os.kill(pid, how)
        self.cluster.wait("the agent to end", lambda: not self.pods("agent", worker))

    def _label(self, worker: Worker, value: str | None) -> None:
        self.cluster.patch("nodes", "", worker.name, {"metadata": {"labels": {HAS_AGENT: value}}})

    def _is_whole(self) -> bool:
        wanted = 0
        for plural, total, updated in [
            ("deployments", "replicas", "updatedReplicas"),
            ("daemonsets", "desiredNumberScheduled", "updatedNumberScheduled"),
        ]:
            for item in self.cluster.items(plural, NAMESPACE):
                status = item["status"]
                count = item["spec"].get(total, status.get(total, 0))
                seen = status.get("observedGeneration") == item["metadata"]["generation"]
                if not seen or status.get(updated, 0) != count:
                    return False
                wanted += count
        pods = self.cluster.items("pods", NAMESPACE)
        for pod in pods:
            for container in pod["status"].get("containerStatuses", []):
                if container["restartCount"] > 15:
                    raise RuntimeError(f"{pod['metadata']['name']} keeps failing")
        return len(pods) == wanted and all(map(is_ready, pods))

    def _is_served(self) -> bool:
        """kube-proxy follows the pods, a little later."""
        rules = sh("iptables", "-t", "nat", "-S").splitlines()
        targets = [rule.split()[-1] for rule in rules if "-j DNAT" in rule and "sandgate/" in rule]
        pods = self.pods("api") + self.pods("gateway")
        if {to.partition(":")[0] for to in targets} != {pod["status"]["podIP"] for pod in pods}:
            return False
        with suppress(httpx.TransportError), self.api() as api:
            urls = [f"http://{API}/health", f"http://{GATEWAY}/status.ok"]
            return all(api.get(url).is_success for url in urls)
        return False


def helm(home: Path, *arguments: str) -> str:
    places = [f"HELM_{kind}_HOME={home}/helm" for kind in ["CACHE", "CONFIG", "DATA"]]
    return sh("env", *places, f"KUBECACHEDIR={home}/cache", str(TOOLS / "bin/helm"), *arguments)


def merged(base: Object, changes: Mapping[str, object]) -> Object:
    """Tables are merged, and all else is replaced."""
    result = dict(base)
    for key, value in changes.items():
        result[key] = merged(base.get(key, {}), value) if isinstance(value, Mapping) else value
    return result
