"""A node of the cluster: containerd, a kubelet and kube-proxy, in mount and pid namespaces of their
own. The paths that they insist on are private, and every pod ends with the node."""

import json
import os
import signal
import subprocess
from pathlib import Path

from harness.lab import vm_runtime
from harness.lab.cluster_cgroups import Cgroup
from harness.lab.cluster_control import DNS_SERVICE, TOOLS, ControlPlane
from harness.lab.network import ip, sh
from harness.lab.node import Node

PODS, PODS_V6 = "10.244.0.0/16", "fd00:244::/32"
SECOND_HANDLER = "other"
"""For a RuntimeClass. It is runc again, with its state in /run/other."""

INIT = """
set -e
# This mounts over what the machine has, without making a directory on it.
mkdir upper work state kubelet pods
mount -t overlay lab -o lowerdir=/var/lib,upperdir=upper,workdir=work /var/lib
mount -t tmpfs lab /var/log
mount -t tmpfs lab /run
mkdir -p /var/lib/sandgate /var/lib/kubelet /var/log/pods
mount --bind state /var/lib/sandgate
mount --bind kubelet /var/lib/kubelet
mount --bind pods /var/log/pods
# The kubelet rewrites these, and they are the whole machine's.
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \\
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    cat /proc/sys/$name >/run/${name##*/}
    mount --bind /run/${name##*/} /proc/sys/$name
done
mount --make-rshared /

containerd --config containerd.toml >containerd.log 2>&1 &
kube-proxy --kubeconfig "$KUBECONFIG" --hostname-override "$NAME" --cluster-cidr "$PODS" \\
    --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --oom-score-adj 0 \\
    --conntrack-tcp-timeout-close-wait 0 --iptables-min-sync-period 0 >kube-proxy.log 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.05; done
kubelet --kubeconfig "$KUBECONFIG" --hostname-override "$NAME" --node-ip "$ADDRESS" \\
    --config kubelet.yml --housekeeping-interval 1m >kubelet.log 2>&1 &
wait $!
"""
CONTAINERD = """
version = 2
root = "{directory}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "{tools}/lib/cni", conf_dir = "{directory}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
runc = {{ runtime_type = "io.containerd.runc.v2" }}
{second} = {{ runtime_type = "io.containerd.runc.v2", options = {{ Root = "/run/{second}" }} }}
vm = {{ runtime_type = "io.containerd.runc.v2", options = {{ BinaryName = "{vm}" }} }}
# Debian has no shim for runsc, so runc's shim runs it.
runsc = {{ runtime_type = "io.containerd.runc.v2", options = {{ BinaryName = "runsc" }} }}
"""
MASQUERADE = f"""
table inet lab {{
    chain leaving {{
        type nat hook postrouting priority srcnat
        ip saddr {PODS} ip daddr != {PODS} oifname eth0 masquerade
        ip6 saddr {PODS_V6} oifname eth0 masquerade
    }}
}}
"""


class Worker:
    """`cni` configures one plugin. On a bridge pods have both families, and otherwise IPv4."""

    def __init__(
        self, node: Node, control: ControlPlane, cni: dict[str, object], pause: str
    ) -> None:
        self.node, self.name = node, node.link
        self.directory = control.directory / self.name
        self.state = self.directory / "state"
        """What pods know as /var/lib/sandgate, without the mounts beneath it."""
        self.pods, self.pods_v6 = f"10.244.{node.slot}.0/24", f"fd00:244:{node.slot}::/64"
        (self.directory / "cni").mkdir(parents=True)
        (self.directory / "cni/lab.conflist").write_text(json.dumps(self._network(cni)))
        self._route()

        settings = {"directory": self.directory, "tools": TOOLS, "second": SECOND_HANDLER}
        settings["vm"] = vm_runtime.install(self.directory)
        (self.directory / "containerd.toml").write_text(CONTAINERD.format(pause=pause, **settings))
        self._start(control)

    def _start(self, control: ControlPlane) -> None:
        node, self.cgroup = self.node, Cgroup()
        kubelet = self._kubelet(control) | {"cgroupRoot": f"/{self.cgroup.name}"}
        (self.directory / "kubelet.yml").write_text(json.dumps(kubelet))
        env = {
            "PATH": f"{TOOLS}/bin:{os.environ['PATH']}",
            "SSL_CERT_FILE": str(node.world.ca_file),
            "KUBECONFIG": str(control.system_kubeconfig),
            "NAME": self.name,
            "ADDRESS": node.address,
            "PODS": PODS,
        }
        flags = ["--mount", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"]
        with node.namespace.entered(), (self.directory / "init.log").open("w") as log:
            argv = ["unshare", *flags, "bash", "-c", INIT]
            self._process = subprocess.Popen(
                argv, cwd=self.directory, env=env, stdout=log, stderr=log
            )

    @property
    def root(self) -> Path:
        """The node's own view of the files."""
        return Path(f"/proc/{self._init()}/root")

    def check(self) -> None:
        if self._process.poll() is not None:
            said = [
                f"{log.name}: {log.read_text()[-1500:]}" for log in self.directory.glob("*.log")
            ]
            raise RuntimeError("\n".join([f"{self.name} has stopped", *said]))

    def close(self) -> None:
        if self._process.poll() is None:
            os.kill(self._init(), signal.SIGKILL)
        self.cgroup.thaw()
        self._process.wait(120)
        self.cgroup.remove()

    def _init(self) -> int:
        pid = self._process.pid
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())

    def _network(self, plugin: dict[str, object]) -> dict[str, object]:
        ranges, routes = [[{"subnet": self.pods}]], [{"dst": "0.0.0.0/0"}]
        if plugin["type"] == "bridge":
            ranges.append([{"subnet": self.pods_v6}])
            routes.append({"dst": "::/0"})
            plugin = {"bridge": "cni0", "isGateway": True, "hairpinMode": True, **plugin}
        leases = str(self.directory / "leases")
        ipam = {"type": "host-local", "ranges": ranges, "routes": routes, "dataDir": leases}
        return {"cniVersion": "1.0.0", "name": "lab", "plugins": [{"ipam": ipam, **plugin}]}

    def _route(self) -> None:
        """Nodes reach each other's pods through the world, which sees only nodes otherwise."""
        with self.node.world.namespace.entered():
            Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
            ip(f"route add {self.pods} via {self.node.address}")
        with self.node.namespace.entered():
            Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
            Path("/proc/sys/net/ipv6/conf/all/forwarding").write_text("1")
            Path("/proc/sys/net/ipv6/conf/default/accept_dad").write_text("0")
            sh("nft", "-f", "-", stdin=MASQUERADE)

    def _kubelet(self, control: ControlPlane) -> dict[str, object]:
        return {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": str(control.ca_file)}},
            "authorization": {"mode": "AlwaysAllow"},
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "volumePluginDir": str(self.directory / "plugins"),
            "cgroupDriver": "cgroupfs",
            "enforceNodeAllocatable": ["none"],
            "failCgroupV1": False,
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "1Mi"},
            "localStorageCapacityIsolation": False,
            "clusterDNS": [DNS_SERVICE],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "maxPods": 250,
            "podPidsLimit": 4096,
            "kubeAPIQPS": 500,
            "kubeAPIBurst": 500,
            "registryPullQPS": 0,
            "serializeImagePulls": False,
            "featureGates": {"KubeletCrashLoopBackOffMax": True},
            "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
        }
