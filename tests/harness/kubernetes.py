"""Kubernetes as a platform. What a test does to "the server" is done to the node's agent."""

import signal
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from harness.lab.cluster import Cluster
from harness.lab.cluster_release import NAMESPACE, SANDBOXES, Release, merged
from harness.lab.network import sh
from harness.observe import held_by_server
from harness.platforms import Platform, toolbox
from harness.sandboxes import Sandboxes
from harness.wait import eventually


class ClusterNode:
    """Stands in for a `Node` of the lab."""

    def __init__(self, cluster, worker):
        self.cluster, self.worker = cluster, worker
        self.release, self.server = None, None

    def __getattr__(self, name):
        return getattr(self.worker.node, name)

    @property
    def key(self):
        return self.release.key

    @property
    def log(self):
        self.worker.node.log.write_text(self.cluster.logs(NAMESPACE))
        return self.worker.node.log

    def api(self):
        return self.release.api()

    def start(self):
        self.release.start_agent(self.worker)
        self.server = True

    def stop(self, how=signal.SIGTERM):
        self.server = None
        self.release.stop_agent(self.worker, how)

    def pod(self, sandbox):
        [pod] = [pod for pod in self.cluster.items("pods") if pod["metadata"]["name"] == sandbox]
        return pod

    def pid(self, sandbox):
        return self.cluster.pid(self.pod(sandbox))

    def close(self):
        self.cluster.close()


class Kubernetes(Platform):
    lacks = frozenset({"snapshots", "own links", "own containers"})
    """The CNI makes a pod's link. The kubelet and containerd unpack its image, mount its volumes,
    write its /etc/hosts and choose its seccomp filter."""
    imposed_variables = ("HOSTNAME", "KUBERNETES_")

    def __init__(self, world, values=None):
        self.cluster = Cluster(world)
        self.release, self.values = None, values or {}
        try:
            super().__init__(world, ClusterNode(self.cluster, self.cluster.workers[0]))
            # Where every worker can pull it.
            self.image = self.cluster.registry.push("toolbox:1", toolbox())
        except BaseException:
            self.cluster.close()
            raise

    def start(self):
        if not self.release:
            registries = [self.registry.host, self.private_registry.host]
            config = {
                "storage": self.node.defaults["storage"],
                "images": {"trusted_registries": registries},
            }
            self.release = Release(self.cluster, merged({"config": config}, self.values))
            self.node.release = self.release
        self.node.start()

    def reconfigure(self, changes):
        self.release.upgrade({"config": changes})

    def add_node(self, cni, **settings):
        """It has no agent until it is started, and gets sandboxes only within `placing_on`."""
        worker = self.cluster.add_worker(cni, **settings)
        self._schedule_on(self.node.worker)
        node = ClusterNode(self.cluster, worker)
        node.release = self.release
        return node

    @contextmanager
    def placing_on(self, node):
        self._schedule_on(node.worker)
        try:
            yield Sandboxes(node, self.image)
        finally:
            self._schedule_on(self.node.worker)

    def pods(self):
        return self.cluster.items("pods", labels="sandgate.internal/role=sandbox")

    def first_processes(self):
        pids = {pod["metadata"]["name"]: self.cluster.pid(pod) for pod in self.pods()}
        return {name: pid for name, pid in pids.items() if pid}

    def holdings(self):
        self.settle()
        stored = self._stored().items()
        return {kind: sorted(item["metadata"]["name"] for item in items) for kind, items in stored}

    def held_by_server(self):
        """An agent keeps in `agent` what a server keeps in `node`."""
        [agent] = self.release.pods("agent", self.node.worker)
        with TemporaryDirectory() as state:
            Path(state, "node").symlink_to(self.node.worker.root / "var/lib/sandgate/agent")
            server = SimpleNamespace(pid=self.cluster.pid(agent))
            held = held_by_server(SimpleNamespace(state=state, server=server))
        # Each replica connects when it first has something to say, and stays.
        calls = "( sport = :28891 or dport = :28890 or dport = :443 )"
        listed = sh("nsenter", f"--net=/proc/{server.pid}/ns/net", "ss", "-Htnp", calls)
        return held | {"descriptors": held["descriptors"] - listed.count(f"pid={server.pid},")}

    def settle(self):
        def leaving():
            items = [item["metadata"] for items in self._stored().values() for item in items]
            there = {item["uid"] for item in items}
            owners = {owner["uid"] for item in items for owner in item.get("ownerReferences", [])}
            return any("deletionTimestamp" in item for item in items) or owners - there

        eventually(lambda: not leaving(), 120)

    def forget(self, sandbox):
        self.cluster.kubectl("delete", "sandbox", f"--namespace={SANDBOXES}", sandbox)

    def reset(self):
        if not self.node.server:
            self.start()
        with self.node.api() as api:
            for item in api.get("/sandboxes", params={"pageSize": 200}).json()["items"]:
                # A member goes with its batch.
                assert api.delete(f"/sandboxes/{item['id']}").status_code in (204, 404)

    def _stored(self):
        kinds = ["pods", "sandboxes", "secrets", "persistentvolumeclaims"]
        return {kind: self.cluster.items(kind, SANDBOXES) for kind in kinds}

    def _schedule_on(self, chosen):
        for worker in self.cluster.workers:
            changes = {"spec": {"unschedulable": worker is not chosen}}
            self.cluster.patch("nodes", "", worker.name, changes)

        # The controllers have seen it by then, and the scheduler has the same watch.
        def is_tainted(worker):
            return bool(self.cluster.get("nodes", name=worker.name)["spec"].get("taints"))

        workers = self.cluster.workers
        eventually(lambda: all(is_tainted(one) == (one is not chosen) for one in workers), 60)
