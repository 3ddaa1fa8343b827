"""A real Docker daemon that shares nothing with the machine's own."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from harness.lab.network import Namespace, sh

CGROUPS = Path("/sys/fs/cgroup")
FIXED_PATHS = ["/run/containerd", "/run/docker"]
"""Shims and plugins have their sockets here, whatever the settings say."""
CONTAINERD = """
version = 2
root = "{0}/containerd"
state = "{0}/shims"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
grpc.address = "{0}/containerd.sock"
"""


class Dockerd:
    """Runs in `namespace`, with its bridge and firewall rules, as on a user's machine. `settings`
    are keys of daemon.json, read at each start."""

    def __init__(self, namespace: Namespace, directory: Path, **settings: object) -> None:
        directory.mkdir()
        self.namespace, self.directory, self.settings = namespace, directory, settings
        self.socket = directory / "docker.sock"
        self.host = f"unix://{self.socket}"
        self.root = directory / "data"
        self.log = directory / "log"
        self.cgroup = f"sandgate-lab-{secrets.token_hex(4)}"
        self.api = httpx.Client(
            transport=httpx.HTTPTransport(uds=str(self.socket)),
            base_url="http://docker.invalid",
            timeout=120,
        )
        self._daemon: subprocess.Popen[bytes] | None = None

        for path in FIXED_PATHS:
            Path(path).mkdir(exist_ok=True)
            if not _is_private(path):
                sh("mount", "-t", "tmpfs", "lab", path)
        (directory / "containerd.toml").write_text(CONTAINERD.format(directory))
        self._containerd = self._spawn("containerd", "--config", f"{directory}/containerd.toml")
        try:
            self._await(self._containerd, (directory / "containerd.sock").exists)
            self.start()
        except BaseException:
            self.close()
            raise

    def start(self) -> None:
        settings = {
            "hosts": [self.host],
            "data-root": str(self.root),
            "exec-root": f"{self.directory}/run",
            "pidfile": f"{self.directory}/pid",
            "containerd": f"{self.directory}/containerd.sock",
            "cgroup-parent": f"/{self.cgroup}",
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "insecure-registries": ["203.0.113.0/24"],
        }
        if " 20." in sh("dockerd", "--version"):
            settings["deprecated-key-path"] = f"{self.directory}/key.json"
        config = self.directory / "daemon.json"
        config.write_text(json.dumps(settings | self.settings))
        self._daemon = self._spawn("dockerd", "--config-file", str(config))
        self._await(self._daemon, self._answers)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        assert self._daemon
        daemon, self._daemon = self._daemon, None
        daemon.send_signal(how)
        daemon.wait(60)

    def cli(self, *arguments: str) -> str:
        """The client that was installed with the daemon, which needs no plugin to build."""
        client = ["env", "DOCKER_BUILDKIT=1", "/usr/bin/docker", "--host", self.host]
        return sh(*client, "--config", f"{self.directory}/client", *arguments).strip()

    def get(self, path: str, **query: str) -> Any:
        return self.api.get(path, params=query).raise_for_status().json()

    def load(self, archive: bytes) -> None:
        reply = self.api.post("/images/load", content=archive).raise_for_status()
        if "Loaded image" not in reply.text:
            raise RuntimeError(reply.text)

    def holdings(self) -> dict[str, list[str]]:
        """What a sandbox may leave behind. Pulled images are meant to stay, and are left out."""
        images = self.get("/images/json", all="1")
        return {
            "containers": sorted(item["Id"] for item in self.get("/containers/json", all="1")),
            "volumes": sorted(item["Name"] for item in self.get("/volumes")["Volumes"] or []),
            "images": sorted(item["Id"] for item in images if item["Labels"]),
            "cgroups": sorted(str(path) for top in self._cgroups() for path in top.glob("*/")),
        }

    def close(self) -> None:
        """Cgroups belong to no namespace, so containers must be removed and not left to die."""
        try:
            if not self._daemon and self.root.exists():
                self.start()
            if self._daemon and self._daemon.poll() is None:
                for container in self.get("/containers/json", all="1"):
                    self.api.delete(f"/containers/{container['Id']}", params={"force": "1"})
                self.stop()
        finally:
            self._containerd.terminate()
            self._containerd.wait(30)
            self.api.close()
        for top in self._cgroups():
            for cgroup, _, _ in os.walk(top, topdown=False):
                os.rmdir(cgroup)
        points = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
        for point in reversed(points):
            if Path(point).is_relative_to(self.directory):
                sh("umount", "--lazy", point)
        shutil.rmtree(self.root, ignore_errors=True)

    def _spawn(self, *argv: str) -> subprocess.Popen[bytes]:
        # Without the machine's proxy settings, among others.
        env = {"PATH": os.environ["PATH"]}
        with self.namespace.entered(), self.log.open("a") as log:
            return subprocess.Popen(argv, stdout=log, stderr=log, env=env)

    def _await(self, process: subprocess.Popen[bytes], ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 60
        while not ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Docker did not start: {self.log.read_text()[-2000:]}")
            time.sleep(0.05)

    def _answers(self) -> bool:
        with suppress(httpx.TransportError):
            return self.api.get("/_ping").is_success
        return False

    def _cgroups(self) -> list[Path]:
        found = [*CGROUPS.glob(self.cgroup), *CGROUPS.glob(f"*/{self.cgroup}")]
        # Under cgroup v1, some hierarchies have several names.
        return sorted({path.resolve() for path in found})


def _is_private(path: str) -> bool:
    return f"lab {path} tmpfs" in Path("/proc/self/mounts").read_text()
