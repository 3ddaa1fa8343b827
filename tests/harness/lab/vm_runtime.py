"""An OCI runtime with the network of Kata and Firecracker: the container runs in a virtual machine,
whose tap device is mirrored to the pod's veth. It is runc, with the bundle rewritten."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from harness.lab.machine import IMAGES, QEMU
from harness.paths import HARNESS

KERNEL = IMAGES / "bookworm"
# The container's files become the guest's initramfs, beside Debian's, which has the drivers.
LAUNCH = r"""
set -e
address=$(ip -o -4 address show eth0 | awk '{{print $4}}')
gateway=$(ip -4 route show default | awk '{{print $3}}')
ip tuntap add tap0 mode tap
ip link set tap0 up
for pair in eth0:tap0 tap0:eth0; do
    tc qdisc add dev ${{pair%:*}} ingress
    tc filter add dev ${{pair%:*}} ingress u32 match u32 0 0 \
        action mirred egress redirect dev ${{pair#*:}}
done
read -r hardware </sys/class/net/eth0/address
cd /files
cat >start <<END
#!/bin/sh
modprobe -a virtio_pci virtio_net
ip="/guest/bin/busybox ip"
mkdir -p /guest/proc
mount -t proc proc /guest/proc
for device in "null c 1 3" "random c 1 8" "urandom c 1 9"; do
    /guest/bin/busybox mknod /guest/dev/\$device
done
\$ip link set lo up
\$ip link set eth0 up
\$ip address add ${{address%/*}}/32 dev eth0
\$ip route add $gateway dev eth0
\$ip route add default via $gateway
exec /guest/bin/busybox chroot /guest {command}
END
chmod +x start
find start guest | busybox cpio -o -H newc | cat - {kernel}/initrd >initrd
exec {qemu} -m 768 -serial stdio -kernel {kernel}/kernel -initrd initrd \
    -append "console=ttyS0 quiet mitigations=off rdinit=/start" \
    -nic tap,ifname=tap0,script=no,downscript=no,model=virtio-net-pci,mac=$hardware
"""


def install(directory: Path) -> Path:
    """Returns a program that takes runc's arguments."""
    program = directory / "vm-runtime"
    variables = f"SANDGATE_MACHINES={IMAGES} PYTHONPATH={HARNESS.parent} PYTHONDONTWRITEBYTECODE=1"
    program.write_text(f'#!/bin/sh\n{variables} exec {sys.executable} -m {__name__} "$@"\n')
    program.chmod(0o755)
    return program


def _rewrite(bundle: Path, config: dict[str, Any]) -> None:
    def bind(source: object, target: str) -> dict[str, object]:
        return {"source": str(source), "destination": target, "type": "bind", "options": ["rbind"]}

    kernel = [it for it in config["mounts"] if it["destination"] in ("/proc", "/dev", "/sys")]
    own = [it for it in config["mounts"] if it["type"] == "bind"]
    tools = [
        bind(it, it) for it in ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", str(IMAGES)]
    ]
    config["mounts"] = [*kernel, *tools, bind(bundle / "rootfs", "/files/guest")]
    config["mounts"] += [bind(it["source"], f"/files/guest{it['destination']}") for it in own]
    config["root"] = {"path": str(bundle / "outer")}
    (bundle / "outer").mkdir()

    process = config["process"]
    command = shlex.join(["/bin/busybox", "env", *process["env"], *process["args"]])
    script = LAUNCH.format(command=command, kernel=KERNEL, qemu=shlex.join(QEMU))
    process |= {"args": ["/bin/sh", "-c", script], "env": ["PATH=/usr/sbin:/usr/bin"], "cwd": "/"}
    for held in process["capabilities"].values():
        held.append("CAP_NET_ADMIN")
    tun = {"type": "c", "major": 10, "minor": 200}
    config["linux"]["devices"] = [tun | {"path": "/dev/net/tun"}]
    config["linux"]["resources"]["devices"].append(tun | {"allow": True, "access": "rwm"})
    del config["linux"]["seccomp"]


def main(arguments: list[str]) -> None:
    if "create" in arguments:
        file = Path(arguments[arguments.index("--bundle") + 1], "config.json")
        config = json.loads(file.read_text())
        if config["annotations"]["io.kubernetes.cri.container-type"] == "container":
            _rewrite(file.parent, config)
            file.write_text(json.dumps(config))
    os.execvp("runc", ["runc", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
