"""A real Kubernetes cluster on the lab's nodes. All that it stores is in memory."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from harness.lab import cluster_images
from harness.lab.cluster_control import DNS_SERVICE, TOOLS, ControlPlane
from harness.lab.cluster_worker import Worker
from harness.lab.network import sh
from harness.lab.node import Node
from harness.lab.registry import Registry
from harness.lab.world import NAME_SERVER, World

Object = dict[str, Any]

WRITES = {"create", "update", "patch", "delete", "deletecollection"}
VOLUMES = 24
GROUPS = {
    "sandboxes": "apis/sandgate.internal/v1",
    "batchsandboxes": "apis/sandbox.opensandbox.io/v1alpha1",
    "pools": "apis/sandbox.opensandbox.io/v1alpha1",
    "leases": "apis/coordination.k8s.io/v1",
    "deployments": "apis/apps/v1",
    "daemonsets": "apis/apps/v1",
}


class Cluster:
    """The first worker also has the control plane. Every worker pulls from `registry`, and the
    cluster's DNS service leads to the world's name server."""

    def __init__(self, world: World, cni: str = "bridge") -> None:
        if not (TOOLS / "bin/kubelet").exists():
            raise RuntimeError(f"{TOOLS} has no Kubernetes: use `make test-kubernetes`")
        self.world = world
        self.workers: list[Worker] = []
        with ExitStack() as self._undo:
            self.node = self._new_node()
            self.directory = self.node.directory / "cluster"
            self.directory.mkdir()
            sh("mount", "-t", "tmpfs", "-o", "mode=755", "lab", str(self.directory))
            self._undo.callback(sh, "umount", "--lazy", str(self.directory))
            self._undo.callback(self._keep_logs)
            self.registry = self._undo.enter_context(Registry(world, tls=True))
            self.pause = self.registry.push("pause:1", cluster_images.pause())

            self.control = ControlPlane(self.node, self.directory)
            self._undo.callback(self.control.close)
            self.api, self.wait = self.control.api, self.control.wait
            self.control.start()
            self.apply(*_dns_service(), *self._volumes())
            self.add_worker(cni)
            self._undo = self._undo.pop_all()

    def add_worker(self, cni: str, **settings: object) -> Worker:
        """`settings` are added to those of the CNI plugin."""
        node = self._new_node() if self.workers else self.node
        return self.join(Worker(node, self.control, {"type": cni, **settings}, self.pause))

    def join(self, worker: Worker) -> Worker:
        """Returns once the worker is ready."""
        self._undo.callback(worker.close)
        self.workers.append(worker)

        def ready() -> bool:
            worker.check()
            found = self.get("nodes", name=worker.name)
            return bool(found and is_ready(found) and not found["spec"].get("taints"))

        self.wait(worker.name, ready)
        return worker

    def kubectl(self, *arguments: str, stdin: str | None = None) -> str:
        options = [f"--kubeconfig={self.control.kubeconfig}", f"--cache-dir={self.directory}/cache"]
        return sh(str(TOOLS / "bin/kubectl"), *options, *arguments, stdin=stdin)

    def apply(self, *objects: Object) -> None:
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("apply", "--server-side", "--validate=false", "--filename=-", stdin=listed)

    def get(self, plural: str, namespace: str = "", name: str = "") -> Object | None:
        reply = self.api.get(path(plural, namespace, name))
        return None if reply.status_code == 404 else dict(reply.raise_for_status().json())

    def items(self, plural: str, namespace: str = "", labels: str = "") -> list[Object]:
        reply = self.api.get(path(plural, namespace), params={"labelSelector": labels})
        return list(reply.raise_for_status().json()["items"])

    def patch(self, plural: str, namespace: str, name: str, changes: Object) -> None:
        headers = {"Content-Type": "application/merge-patch+json"}
        place = path(plural, namespace, name)
        self.api.patch(place, json=changes, headers=headers).raise_for_status()

    def worker_of(self, pod: Object) -> Worker:
        return next(worker for worker in self.workers if worker.name == pod["spec"]["nodeName"])

    def pid(self, pod: Object) -> int | None:
        """That of the first process of its one container, if it runs. Its status may be behind."""
        if "nodeName" not in pod["spec"]:
            return None
        pids = self.worker_of(pod).cgroup.processes(pod["metadata"]["uid"])
        return next(filter(_is_first, pids), None)

    def logs(self, namespace: str) -> str:
        """What the containers of its pods have printed, those before a restart included."""
        files = sorted(self.directory.glob(f"*/pods/{namespace}_*/*/*.log"))
        return "".join(f"==> {file.parents[1].name}\n{file.read_text()}" for file in files)

    def requests(self) -> list[Object]:
        """The audit events so far, without those of Kubernetes's own parts."""
        lines = self.control.audit_log.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def writes(self) -> list[Object]:
        """Those of `requests` that stored something or tried to, except for renewing a lease."""
        stored = [event for event in self.requests() if event["verb"] in WRITES]
        passing = ("leases", "tokenreviews")
        return [event for event in stored if event["objectRef"]["resource"] not in passing]

    def close(self) -> None:
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_node(self) -> Node:
        node = Node(self.world)
        self._undo.callback(node.close)
        return node

    def _volumes(self) -> list[Object]:
        """The lab has no provisioner, so claims bind to these. None is used twice."""
        default = {"storageclass.kubernetes.io/is-default-class": "true"}
        made: list[Object] = [
            {
                "apiVersion": "storage.k8s.io/v1",
                "kind": "StorageClass",
                "metadata": {"name": "lab", "annotations": default},
                "provisioner": "kubernetes.io/no-provisioner",
            }
        ]
        for number in range(VOLUMES):
            directory = self.directory / f"volume{number}"
            directory.mkdir()
            directory.chmod(0o777)
            spec = {
                "storageClassName": "lab",
                "capacity": {"storage": "100Gi"},
                "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
                "hostPath": {"path": str(directory)},
            }
            made.append(core("PersistentVolume", "", directory.name, spec=spec))
        return made

    def _keep_logs(self) -> None:
        for log in [*self.directory.glob("*.log"), *self.directory.glob("*/*.log")]:
            shutil.copy(log, self.node.directory / f"{log.parent.name}-{log.name}")
        (self.node.directory / "pods.log").write_text(self.logs("*"))


def core(kind: str, namespace: str, name: str, **fields: object) -> Object:
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}


def path(plural: str, namespace: str = "", name: str = "") -> str:
    within = f"/namespaces/{namespace}" if namespace else ""
    return f"/{GROUPS.get(plural, 'api/v1')}{within}/{plural}/{name}".rstrip("/")


def condition(found: Object, kind: str) -> Object:
    """Empty if the object has none of that type."""
    conditions = found.get("status", {}).get("conditions", [])
    return next((item for item in conditions if item["type"] == kind), {})


def is_ready(found: Object) -> bool:
    leaving = "deletionTimestamp" in found["metadata"]
    return condition(found, "Ready").get("status") == "True" and not leaving


def _is_first(pid: int) -> bool:
    """Whether a shim started it, and it is neither the pod's pause nor runc."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        parent = status.partition("PPid:")[2].split()[0]
        is_own = not status.split()[1].startswith(("hello", "runc"))
        return is_own and Path(f"/proc/{parent}/comm").read_text().startswith("containerd-shim")
    except OSError:
        return False


def _dns_service() -> list[Object]:
    ports = [{"name": kind.lower(), "protocol": kind, "port": 53} for kind in ["UDP", "TCP"]]
    labels = {"kubernetes.io/service-name": "kube-dns"}
    endpoints = {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": "kube-dns", "namespace": "kube-system", "labels": labels},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [NAME_SERVER]}],
        "ports": ports,
    }
    spec = {"clusterIP": DNS_SERVICE, "ports": ports}
    return [core("Service", "kube-system", "kube-dns", spec=spec), endpoints]
