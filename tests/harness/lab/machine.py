"""A stock virtual machine that runs the Debian package under systemd.

Its one network card is a tap device in a node's namespace, which routes it to the world. SSH brings
its API and gateway to that namespace's loopback, where they are on any other node.
"""

import os
import subprocess
import time
from pathlib import Path

from harness.lab.network import ip, sh
from harness.lab.node import API, GATEWAY, Node
from harness.lab.world import NAME_SERVER, World
from harness.paths import REPOSITORY

IMAGES = Path(os.environ.get("SANDGATE_MACHINES", REPOSITORY / "target/machines"))
GUEST, GUEST_V6 = "203.0.113.254", "2001:db8:ffff::2"
KEY = "the-key-of-the-stock-machine"
BOOT_SECONDS = 600
QEMU = [str(IMAGES / "qemu/usr/bin/qemu-system-x86_64"), "-nodefaults", "-accel", "tcg"]
QEMU += ["-cpu", "max,-avx,-avx2", "-display", "none", "-device", "virtio-rng-pci"]


class Machine(Node):
    """`release` names a directory that `.ci/machine` has made. `package` is copied to /root."""

    def __init__(self, world: World, release: str, package: Path) -> None:
        super().__init__(world)
        self.image, self.key = IMAGES / release, KEY
        self.defaults = {
            "server": {"api_key": KEY},
            "egress": {"dns_upstreams": [NAME_SERVER], "extra_ca_files": ["/etc/sandgate/lab.pem"]},
        }
        self.configure({})
        self.connection: subprocess.Popen[bytes] | None = None
        self._route()
        with self.namespace.entered():
            self.qemu = subprocess.Popen(self._command(package), stdin=subprocess.DEVNULL)
        try:
            self._connect()
            self.run(f"head -c {package.stat().st_size} /dev/vdb >sandgate{package.suffix}")
        except BaseException:
            self.close()
            raise

    def run(self, script: str, stdin: str = "") -> str:
        """Runs it as root, and returns its output."""
        with self.namespace.entered():
            return sh(*self._ssh(), f"set -e; {script}", stdin=stdin).strip()

    def install(self) -> None:
        self.run("dpkg --install sandgate.deb")
        self.run("cat >/etc/sandgate/lab.pem", self.world.ca_file.read_text())
        self.send_configuration()

    def send_configuration(self) -> None:
        self.run("cat >/etc/sandgate/sandgate.toml", self.config.read_text())

    def await_server(self) -> None:
        self.run(f"timeout {BOOT_SECONDS} sh -c 'until curl -sf {API}/health; do sleep 1; done'")

    def reboot(self) -> None:
        assert self.connection
        self.run("systemd-run --on-active=1 --timer-property=AccuracySec=1ms systemctl reboot")
        self.connection.wait(BOOT_SECONDS)
        self._connect()

    def close(self) -> None:
        for process in filter(None, [self.connection, self.qemu]):
            process.kill()
            process.wait()
        super().close()

    def _route(self) -> None:
        with self.namespace.entered():
            ip("tuntap add guest mode tap", "link set guest up")
            ip("address add 203.0.113.253/30 dev guest")
            ip("address add 2001:db8:ffff::1/64 dev guest nodad")
            for switch in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"]:
                Path("/proc/sys/net", switch).write_text("1")
        with self.world.namespace.entered():
            ip(f"route replace {GUEST} via {self.address}")
            ip(f"route replace {GUEST_V6} via {self.address_v6}")

    def _command(self, package: Path) -> list[str]:
        options = {
            "-smp": "2",
            "-m": "3G",
            "-serial": f"file:{self.directory / 'console.log'}",
            "-kernel": str(self.image / "kernel"),
            "-initrd": str(self.image / "initrd"),
            "-append": "root=/dev/vda rw console=ttyS0 quiet mitigations=off",
            "-nic": "tap,ifname=guest,script=no,downscript=no,model=virtio-net-pci",
        }
        argv = [*QEMU, *(it for pair in options.items() for it in pair)]
        for disk in [self.image / "disk", package]:
            argv += ["-drive", f"file={disk},format=raw,if=virtio,snapshot=on"]
        return argv

    def _ssh(self, *more: str) -> list[str]:
        options = ["BatchMode=yes", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"]
        options += ["LogLevel=ERROR", "ConnectTimeout=30", f"ControlPath={self.directory}/ssh"]
        login = ["-F", "none", "-i", str(self.image / "key"), f"root@{GUEST}"]
        return ["ssh", *(f"-o{option}" for option in options), *more, *login]

    def _connect(self) -> None:
        """Opens the connection that carries the ports, and that each command shares."""
        argv = self._ssh(
            "-MN", "-oServerAliveInterval=20", *(f"-L{it}:{it}" for it in [API, GATEWAY])
        )
        deadline = time.monotonic() + BOOT_SECONDS
        while not (self.directory / "ssh").exists():
            if time.monotonic() > deadline or self.qemu.poll() is not None:
                raise RuntimeError(f"no boot: {(self.directory / 'console.log').read_text()}")
            if not self.connection or self.connection.poll() is not None:
                with self.namespace.entered():
                    self.connection = subprocess.Popen(argv, stderr=subprocess.DEVNULL)
            time.sleep(1)
        self.run("systemctl is-system-running --wait || true")
