"""Each runtime, as the tests see it from outside. Another runtime is another subclass."""

import signal
import sqlite3
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from opensandbox import SandboxManagerSync
from opensandbox.config import ConnectionConfigSync

from harness.lab import images
from harness.lab.cluster_images import with_programs
from harness.lab.node import API, Node
from harness.lab.registry import Registry
from harness.observe import footprint, held_by_server
from harness.sandboxes import Sandboxes
from harness.wait import eventually


@cache
def toolbox():
    """Busybox and the machine's curl, since busybox's own TLS checks no certificate."""
    return with_programs(images.busybox(), "/usr/bin/curl")


class Platform:
    """A node with a running server, a registry, and a directory that may be mounted."""

    lacks = frozenset()
    """Tests that are marked `needs` with one of these are not collected for it."""
    imposed_variables = ()
    """How the names begin that the runtime itself puts in the environment."""

    def __init__(self, world, node=None):
        self.node = node or Node(world)
        self.registry = Registry(world, self.node.namespace)
        self.private_registry = Registry(world, self.node.namespace, private=True)
        self.image = self.registry.push("toolbox", toolbox())
        self.shared = self.node.directory / "shared"
        self.shared.mkdir()
        self.node.defaults |= {
            "images": {"insecure_registries": [self.registry.host, self.private_registry.host]},
            "storage": {"allowed_host_paths": [str(self.shared)]},
        }
        self.changes = {}

    def start(self):
        self.node.configure(self.changes)
        self.node.start()

    def restart(self, how=signal.SIGTERM):
        self.node.stop(how)
        self.start()

    def reconfigure(self, changes):
        self.changes = changes
        self.restart()

    def sandboxes(self):
        return Sandboxes(self.node, self.image)

    def manager(self):
        return SandboxManagerSync.create(ConnectionConfigSync(domain=API, api_key=self.node.key))

    def snapshot(self, sandbox, **options):
        made = sandbox.sdk.create_snapshot(**options).id
        with self.manager() as manager:
            eventually(lambda: manager.get_snapshot(made).status.state != "Creating", 60)
            status = manager.get_snapshot(made).status
        assert status.state == "Ready", status.message
        return made

    def first_processes(self):
        """The pid of each sandbox that runs, by its id, pooled ones included."""
        raise NotImplementedError

    def holdings(self):
        """All that sandboxes, snapshots and volumes take up."""
        raise NotImplementedError

    def lose_snapshots(self):
        """Removes them from the runtime, unknown to the server."""
        raise NotImplementedError

    def held_by_server(self):
        return held_by_server(self.node)

    def settle(self):
        """Waits for what the runtime removes after a delete has been answered."""

    def forget(self, sandbox):
        """Removes its record, while the server is down."""
        with closing(sqlite3.connect(self.node.state / "sandgate.db")) as database, database:
            database.execute("DELETE FROM sandboxes WHERE id = ?", [sandbox])

    def reset(self):
        """Leaves the server as a test expects to find it."""
        if not self.node.server:
            self.start()
        with self.node.api() as api:
            for kind in ["sandboxes", "snapshots"]:
                for item in api.get(f"/{kind}", params={"pageSize": 200}).json()["items"]:
                    api.delete(f"/{kind}/{item['id']}").raise_for_status()

    def close(self):
        self.registry.close()
        self.private_registry.close()
        self.node.close()


class Local(Platform):
    def first_processes(self):
        pids = {}
        for bundle in self.node.state.glob("node/runtime/bundles/*"):
            with suppress(FileNotFoundError, ValueError):
                pids[bundle.name] = self.node.pid(bundle.name)
        return {name: pid for name, pid in pids.items() if Path(f"/proc/{pid}/root").exists()}

    def lose_snapshots(self):
        for record in self.node.state.glob("images/snapshots/*"):
            record.unlink()

    def holdings(self):
        stored = ["images/snapshots/*", "images/layers/snapshot-*", "images/leases/*"]
        kept = map(self.node.state.glob, [*stored, "data/volumes/*", "node/runtime/pins/*"])
        return footprint(self.node) | {"kept": sorted(path for paths in kept for path in paths)}


class Docker(Platform):
    def __init__(self, world, **settings):
        super().__init__(world)
        self.daemon = self.node.use_docker(**settings)

    def first_processes(self):
        running = [item["Names"][0] for item in self.daemon.get("/containers/json")]
        ids = [name.removeprefix("/sandgate-") for name in running]
        return {sandbox: self.node.pid(sandbox) for sandbox in ids}

    def lose_snapshots(self):
        found = self.daemon.cli("images", "--quiet", "sandgate-snapshot")
        self.daemon.cli("rmi", *found.split())

    def holdings(self):
        pins = sorted(self.node.state.glob("node/*/pins/*"))
        return footprint(self.node) | self.daemon.holdings() | {"pins": pins}
