"""A machine that runs Sandgate, with one link to the world."""

import json
import os
import re
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import httpx

from harness.lab.docker import Dockerd
from harness.lab.network import Namespace, ip
from harness.lab.world import NAME_SERVER, World
from harness.paths import REPOSITORY

BINARY = os.environ.get("SANDGATE", str(REPOSITORY / "target/debug/sandgate"))
API = "127.0.0.1:8080"
GATEWAY = "127.0.0.1:28888"

Table = Mapping[str, object]
Config = Mapping[str, Table | Sequence[Table]]


class Successor:
    """A server that another has started. It is not our child, so its exit code is not known."""

    def __init__(self, pid: int) -> None:
        self.pid, self._pidfd = pid, os.pidfd_open(pid)

    def send_signal(self, how: signal.Signals) -> None:
        signal.pidfd_send_signal(self._pidfd, how)

    def poll(self) -> int | None:
        return 0 if select.select([self._pidfd], [], [], 0)[0] else None

    def wait(self, timeout: float) -> int:
        if not select.select([self._pidfd], [], [], timeout)[0]:
            raise TimeoutError(f"the process {self.pid} has not ended")
        return 0


class Node:
    def __init__(self, world: World, *, ipv6: bool = True) -> None:
        world.links += 1
        number, self.slot = world.links, world.free_slots.pop(0)
        self.world = world
        self.binary = BINARY
        self.namespace = Namespace.create()
        self.directory = world.directory / f"node{number}"
        self.directory.mkdir()
        self.state = self.directory / "state"
        self.config = self.directory / "sandgate.toml"
        self.log = self.directory / "server.log"
        self.link = f"node{number}"
        self.address = f"198.51.100.{2 * self.slot + 1}"
        self.address_v6 = f"2001:db8:{number}::2"
        self.server: subprocess.Popen[str] | Successor | None = None
        self.key = ""
        self.docker: Dockerd | None = None
        self.defaults: dict[str, Table] = {
            "server": {"state_dir": str(self.state)},
            "egress": {"dns_upstreams": [NAME_SERVER], "extra_ca_files": [str(world.ca_file)]},
        }

        gateway, gateway_v6 = f"198.51.100.{2 * self.slot}", f"2001:db8:{number}::1"
        with world.namespace.entered():
            ip(
                f"link add {self.link} up type veth peer name eth0 netns {self.namespace.path}",
                f"address add {gateway}/31 dev {self.link}",
                f"address add {gateway_v6}/64 dev {self.link} nodad",
            )
        with self.namespace.entered():
            # A new namespace copies this from the machine, and Sandgate must not depend on it.
            Path("/proc/sys/net/ipv4/ip_forward").write_text("0")
            # Neighbour discovery cannot start until the link-local address has been probed.
            Path("/proc/sys/net/ipv6/conf/eth0/accept_dad").write_text("0")
            ip("link set eth0 up", f"address add {self.address}/31 dev eth0")
            ip(f"route add default via {gateway}")
            if ipv6:
                ip(f"address add {self.address_v6}/64 dev eth0")
                ip(f"route add default via {gateway_v6}")
        self.configure({})

    def configure(self, changes: Config) -> None:
        """A list of tables is written as `[[name]]`, and a dict inside a table as an inline one."""
        lines = []
        for name in {**self.defaults, **changes}:
            given = changes.get(name, {})
            if isinstance(given, Mapping):
                lines += [f"[{name}]", *_pairs({**self.defaults.get(name, {}), **given})]
            else:
                lines += [line for table in given for line in [f"[[{name}]]", *_pairs(table)]]
        self.config.write_text("\n".join(lines) + "\n")

    def use_docker(self, **settings: object) -> Dockerd:
        """Starts a daemon with these keys of daemon.json, and makes it the runtime."""
        self.docker = Dockerd(self.namespace, self.directory / "docker", **settings)
        self.defaults["runtime"] = {"type": "docker"}
        self.configure({})
        return self.docker

    def start(self, *, configured: bool = True) -> None:
        argv = [self.binary, "serve", *(["--config", str(self.config)] if configured else [])]
        env = {**os.environ, "DOCKER_HOST": self.docker.host} if self.docker else None
        with self.namespace.entered(), self.log.open("a") as log:
            server = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=log, text=True, env=env)
        self.server = server
        assert server.stdout
        with server.stdout as banner:
            for line in banner:
                if "API key" in line:
                    self.key = line.split()[-1]
                    return
        self.stop()
        raise RuntimeError(f"the server did not start: {self.log.read_text()}")

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        assert self.server
        server, self.server = self.server, None
        server.send_signal(how)
        return server.wait(30)

    def reload(self) -> "subprocess.Popen[str] | Successor":
        """Returns the old process, which drains."""
        assert self.server
        argv = [BINARY, "reload", "--config", str(self.config)]
        with self.namespace.entered():
            done = subprocess.run(argv, capture_output=True, text=True, timeout=120, check=False)
        if not (pid := re.fullmatch(r"The process (\d+) serves now.\n", done.stderr)):
            raise RuntimeError(f"{done.stderr}{self.log.read_text()[-3000:]}")
        old, self.server = self.server, Successor(int(pid[1]))
        return old

    def api(self) -> httpx.Client:
        """Use it inside the node's namespace."""
        headers = {"OPEN-SANDBOX-API-KEY": self.key}
        return httpx.Client(base_url=f"http://{API}/v1", headers=headers, timeout=60, verify=False)

    def pid(self, sandbox: str) -> int:
        if self.docker:
            return int(self.docker.get(f"/containers/sandgate-{sandbox}/json")["State"]["Pid"])
        return int((self.state / "node/runtime/bundles" / sandbox / "pid").read_text())

    def close(self) -> None:
        """Cgroups belong to no namespace, so sandboxes must be deleted and not left to die."""
        if self.server:
            with self.namespace.entered(), self.api() as api, suppress(httpx.TransportError):
                while items := api.get("/sandboxes").json()["items"]:
                    for item in items:
                        api.delete(f"/sandboxes/{item['id']}")
            self.stop()
        if self.docker:
            self.docker.close()
        with self.world.namespace.entered():
            ip(f"link delete {self.link}")
        self.world.free_slots.append(self.slot)
        self.namespace.close()


def _pairs(table: Table) -> list[str]:
    return [f"{key} = {_toml(value)}" for key, value in table.items()]


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return f"{{{', '.join(_pairs(value))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
