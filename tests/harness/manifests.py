"""Pools and batches, applied as a user of OpenSandbox's operator writes them."""

import json

from opensandbox import SandboxSync
from opensandbox.config import ConnectionConfigSync

from harness.lab.cluster import condition, path
from harness.lab.cluster_release import SANDBOXES
from harness.lab.node import API
from harness.sandboxes import Sandbox
from harness.wait import eventually

PATIENCE = 180
SLEEP = ["sleep", "9999"]
POOL, BATCH = "sandgate.internal/pool", "sandgate.internal/batch"


class Resource:
    def __init__(self, cluster, plural, name, namespace=SANDBOXES):
        self.cluster, self.plural, self.name, self.namespace = cluster, plural, name, namespace

    def get(self):
        return self.cluster.get(self.plural, self.namespace, self.name)

    @property
    def status(self):
        return self.get().get("status", {})

    @property
    def members(self):
        return [member["name"] for member in self.status.get("members", [])]

    @property
    def pods(self):
        """Those that it made and that are not being deleted, by name."""
        label = POOL if self.plural == "pools" else BATCH
        pods = self.cluster.items("pods", self.namespace, f"{label}={self.name}")
        staying = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        return {pod["metadata"]["name"]: pod for pod in staying}

    def edit(self, **spec):
        self.cluster.patch(self.plural, self.namespace, self.name, {"spec": spec})
        return self

    def delete(self):
        reply = self.cluster.api.delete(path(self.plural, self.namespace, self.name))
        assert reply.status_code in (200, 404), reply.text

    def until(self, **wanted):
        """Waits for a status of the present spec that has these fields, or whose Ready condition
        has them. Returns that condition."""
        seen = {}

        def matches():
            found = self.get()
            seen.update(found.get("status", {}) | condition(found, "Ready"))
            is_current = seen.get("observedGeneration") == found["metadata"]["generation"]
            return is_current and all(seen.get(key) == value for key, value in wanted.items())

        try:
            eventually(matches, PATIENCE)
        except AssertionError as error:
            error.add_note(f"{self.name} should have {wanted}, and has {seen}")
            raise
        return seen

    def ready(self, **wanted):
        self.until(status="True", **wanted)
        return self


class Manifests:
    """On leaving, it deletes what it made and waits until the pods are gone."""

    def __init__(self, platform, namespace=SANDBOXES):
        self.platform, self.cluster, self.namespace = platform, platform.cluster, namespace
        self.made, self.clients = [], []

    def template(self, command=SLEEP, spec=None, **container):
        main = {"name": "sandbox", "image": self.platform.image, "command": command} | container
        return {
            "metadata": {"labels": {"app": "example"}},
            "spec": {"containers": [main]} | (spec or {}),
        }

    def pool(self, name, size, most=100, **spec):
        capacity = {"bufferMin": size, "bufferMax": size, "poolMin": 0, "poolMax": most}
        usual = {"template": self.template(), "scaleStrategy": {"maxUnavailable": "100%"}}
        return self.create("Pool", "pools", name, usual | {"capacitySpec": capacity} | spec)

    def batch(self, name, **spec):
        """With no poolRef it has a template."""
        usual = {} if "poolRef" in spec else {"template": self.template()}
        return self.create("BatchSandbox", "batchsandboxes", name, usual | spec)

    def create(self, kind, plural, name, spec):
        manifest = {
            "apiVersion": "sandbox.opensandbox.io/v1alpha1",
            "kind": kind,
            "metadata": {"name": name, "namespace": self.namespace},
            "spec": spec,
        }
        self.cluster.kubectl("create", "--filename=-", stdin=json.dumps(manifest))
        self.made.append(Resource(self.cluster, plural, name, self.namespace))
        return self.made[-1]

    def connect(self, name):
        config = ConnectionConfigSync(domain=API, api_key=self.platform.node.key)
        self.clients.append(SandboxSync.connect(name, connection_config=config))
        return Sandbox(self.platform.node, self.clients[-1])

    def wait_until_gone(self, *pods):
        def there():
            return {pod["metadata"]["name"] for pod in self.cluster.items("pods", self.namespace)}

        eventually(lambda: not there() & set(pods), PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in self.clients:
            client.close()
        for resource in self.made:
            resource.delete()
        self.platform.reset()
        eventually(lambda: not self.cluster.items("pods", self.namespace, "app=example"), PATIENCE)
