"""A stock virtual machine as a node of the cluster, with cgroup v2 and systemd's cgroup driver."""

import json
from pathlib import Path

from harness.lab.cluster_control import TOOLS, ControlPlane
from harness.lab.cluster_worker import PODS, Worker
from harness.lab.machine import GUEST, Machine
from harness.lab.network import ip, sh

PROGRAMS = [
    "bin/kubelet",
    "bin/kube-proxy",
    *(f"lib/cni/{it}" for it in ["ptp", "host-local", "loopback"]),
]
RUNSC = "/usr/local/bin/quiet-runsc"
RUNSC_SCRIPT = """#!/bin/sh
# runc's shim reads the output of `start` to its end, and a gofer would keep that open.
case " $* " in *" start "*) exec >/dev/null 2>&1 ;; esac
exec runsc "$@"
"""


def programs(directory: Path) -> Path:
    """An archive of what the guest lacks, for `Machine`."""
    archive = directory / "programs.tar"
    sh("tar", "-chPf", str(archive), *(str(TOOLS / program) for program in PROGRAMS))
    return archive


class GuestWorker(Worker):
    """`node` is a `Machine` that was given `programs`. Files have the same paths there as here."""

    node: Machine

    def check(self) -> None:
        if self.node.qemu.poll() is not None:
            raise RuntimeError("the guest has stopped")

    def close(self) -> None:
        logs = "journalctl --no-pager -u 'lab-*'; tail -n 200 /var/log/pods/*/*/*.log || true"
        (self.node.directory / "guest.log").write_text(self.node.run(logs))

    def _route(self) -> None:
        with self.node.world.namespace.entered():
            Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
            ip(f"route add {self.pods} via {self.node.address}")
        with self.node.namespace.entered():
            ip(f"route add {self.pods} via {GUEST}")

    def _start(self, control: ControlPlane) -> None:
        kubelet = self._kubelet(control) | {
            "cgroupDriver": "systemd",
            "runtimeRequestTimeout": "10m",
        }
        (self.directory / "kubelet.yml").write_text(json.dumps(kubelet))
        containerd = self.directory / "containerd.toml"
        usual = 'runc = { runtime_type = "io.containerd.runc.v2"'
        text = containerd.read_text().replace(
            usual, f"{usual}, options = {{ SystemdCgroup = true }}"
        )
        containerd.write_text(text.replace('"runsc" }', f'"{RUNSC}", SystemdCgroup = true }}'))
        self.node.run(f"install /dev/stdin {RUNSC}", RUNSC_SCRIPT)

        roots, kubeconfig = self.node.world.ca_file, control.system_kubeconfig
        files = [containerd, self.directory / "kubelet.yml", self.directory / "cni/lab.conflist"]
        for file in [*files, roots, kubeconfig, control.ca_file]:
            self.node.run(f"install -D /dev/stdin {file}", file.read_text())
        node = f"--kubeconfig {kubeconfig} --hostname-override {self.name}"
        self.node.run(
            "tar -xPf sandgate.tar; echo 1 >/proc/sys/net/ipv4/ip_forward; "
            f"iptables -t nat -A POSTROUTING -s {PODS} ! -d {PODS} -j MASQUERADE; "
            "run='systemd-run -p Delegate=yes -p KillMode=process -p Restart=always -u'; "
            f"$run lab-containerd -E SSL_CERT_FILE={roots} containerd --config {containerd}; "
            f"$run lab-proxy {TOOLS}/bin/kube-proxy {node} --cluster-cidr {PODS}; "
            f"$run lab-kubelet {TOOLS}/bin/kubelet {node} --node-ip {GUEST} "
            f"--config {self.directory}/kubelet.yml --housekeeping-interval 1m"
        )
