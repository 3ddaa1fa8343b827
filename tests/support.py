"""What the suites share: sandboxes from the stock SDK, and ways to watch them from both sides."""

import errno
import json
import os
import socket
import ssl
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from opensandbox import SandboxSync
from opensandbox.config import ConnectionConfigSync
from opensandbox.exceptions import SandboxException
from opensandbox.models.sandboxes import NetworkPolicy, NetworkRule

from lab import origin
from lab.network import Namespace, sh
from lab.node import API
from lab.world import family

REQUEST = {"image": {"uri": "host"}, "entrypoint": ["sleep", "infinity"], "resourceLimits": {}}


def allow(target, ports=None):
    return NetworkRule(action="allow", target=target, ports=ports)


def deny(target, ports=None):
    return NetworkRule(action="deny", target=target, ports=ports)


class Sandboxes:
    def __init__(self, node, image="host"):
        self.node, self.image = node, image
        self.made = []

    def create(self, *rules, default="deny", **options):
        """With `default=None` the request has no networkPolicy."""
        policy = default and NetworkPolicy(defaultAction=default, egress=list(rules))
        config = ConnectionConfigSync(domain=API, api_key=self.node.key)
        options.setdefault("image", None if "snapshot_id" in options else self.image)
        sdk = SandboxSync.create(connection_config=config, network_policy=policy, **options)
        self.made.append(Sandbox(self.node, sdk))
        return self.made[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sandbox in self.made:
            with suppress(SandboxException):
                sandbox.sdk.kill()
            sandbox.sdk.close()


class Sandbox:
    def __init__(self, node, sdk):
        self.node, self.sdk, self.id = node, sdk, sdk.id

    def run(self, command):
        """The exit code, and both streams as one text."""
        execution = self.sdk.commands.run(f"exec 2>&1; {command}")
        return execution.exit_code, execution.text

    def output(self, command):
        code, text = self.run(command)
        assert code == 0, text
        return text

    def fetch(self, arguments):
        """What the origin saw of a request that curl made."""
        return json.loads(self.output(f"curl -fsS --max-time 10 {arguments}"))

    def curl_fails(self, arguments):
        """Fails unless curl is turned away. Running into its time limit does not count."""
        code, text = self.run(f"curl -fsS --max-time 5 {arguments}")
        assert code in (6, 7, 22, 35, 52, 56), (code, text)
        return text

    def serve(self, port=8000):
        self.sdk.files.write_file("/tmp/origin.py", Path(origin.__file__).read_text())
        self.output(f"python3 /tmp/origin.py {port} &")
        eventually(lambda: self.run(f"curl -s 127.0.0.1:{port}")[0] == 0)

    @contextmanager
    def network(self):
        """Enters the sandbox's network with every capability, which no real sandbox has."""
        namespace = Namespace(f"/proc/{self.node.pid(self.id)}/ns/net")
        try:
            with namespace.entered():
                yield
        finally:
            namespace.close()

    def new_socket(self, address, kind=socket.SOCK_STREAM):
        with self.network():
            made = socket.socket(family(address), kind)
        made.settimeout(5)
        return made

    def connect(self, address, port, kind=socket.SOCK_STREAM):
        connection = self.new_socket(address, kind)
        connection.connect((address, port))
        return connection

    def tls(self, name, address, port=443):
        context = ssl.create_default_context(cafile=self.node.world.ca_file)
        return context.wrap_socket(self.connect(address, port), server_hostname=name)

    def is_refused(self, address, port, kind=socket.SOCK_STREAM):
        """Silence is an error, and not a refusal. But a reply is lost if the link closes while it
        is on its way, and no reset exists for UDP, so the question is put twice."""
        with self.new_socket(address, kind) as connection:
            try:
                connection.connect((address, port))
                with suppress(TimeoutError):
                    return not echoes(connection)
                return not echoes(connection)
            except ConnectionError:
                return True

    def resolve(self, name, kind="A"):
        return self.output(f"dig +short {kind} {name}").split()

    @property
    def address(self):
        with self.network():
            return json.loads(sh("ip", "-j", "-4", "address", "show", "eth0"))[0]["addr_info"][0][
                "local"
            ]


def echoes(connection, message=b"\x00ping"):
    connection.sendall(message)
    return connection.recv(65536) == message


def was_reset(connection):
    """Without sending or waiting. It can be true only once."""
    error = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    return error in (errno.ECONNRESET, errno.EPIPE, errno.ECONNREFUSED)


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


def ask(connection, host, target="/", headers=""):
    """One request on a connection that stays open. Returns the status and the body."""
    connection.sendall(f"GET {target} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n".encode())
    reply = connection.makefile("rb")
    status = int(reply.readline().split()[1])
    fields = dict(line.lower().split(b":", 1) for line in iter(reply.readline, b"\r\n"))
    return status, reply.read(int(fields[b"content-length"]))


def client(**options):
    return httpx.Client(verify=False, **options)


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


@contextmanager
def capture(node):
    """Yields a list that, after the block, holds the destination of each IP packet that the node
    sent to the world."""
    with node.world.namespace.entered():
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        tap.bind((node.link, 3))
    tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
    destinations = []
    with tap:
        yield destinations
        tap.settimeout(0.1)
        with suppress(TimeoutError):
            while True:
                packet, (_, protocol, direction, *_) = tap.recvfrom(64)
                if direction == socket.PACKET_HOST and protocol == 0x0800:
                    destinations.append(socket.inet_ntop(socket.AF_INET, packet[16:20]))
                elif direction == socket.PACKET_HOST and protocol == 0x86DD:
                    # The node's own neighbour discovery follows any IPv6 traffic by seconds.
                    if packet[6] == socket.IPPROTO_ICMPV6 and packet[40] in (135, 136):
                        continue
                    destinations.append(socket.inet_ntop(socket.AF_INET6, packet[24:40]))


def footprint(node):
    """All that Sandgate may leave on a node, apart from its database and its key."""

    def read(path):
        with suppress(OSError):
            return path.read_text()
        return ""

    ours = str(node.state)
    files = [
        path
        for part in (
            "node/runtime/bundles",
            "node/runtime/runc",
            "node/network/pins",
            "node/network/names",
            "runs",
        )
        for path in node.state.glob(f"{part}/*")
    ]
    mounts = Path("/proc/self/mounts").read_text().splitlines()
    return {
        "links": [link["ifname"] for link in json.loads(sh("ip", "-j", "link"))],
        "routes": sh("ip", "route"),
        "rules": sh("nft", "--stateless", "list", "ruleset"),
        "mounts": [line for line in mounts if ours in line],
        "files": sorted(files),
        "processes": sorted(
            process.name
            for process in Path("/proc").glob("[0-9]*")
            if ours in read(process / "mounts").partition("upperdir=")[2]
            or ours in read(process / "cmdline")
        ),
    }


def cgroups(sandbox):
    root = Path("/sys/fs/cgroup")
    return [*root.glob(f"sandgate-{sandbox}"), *root.glob(f"*/sandgate-{sandbox}")]


def held_by_server(node):
    """The server's edge links, eBPF policy entries and open descriptors."""
    descriptors = Path(f"/proc/{node.server.pid}/fdinfo")
    entries = 0
    for descriptor in descriptors.iterdir():
        with suppress(FileNotFoundError):
            info = dict(
                line.split(":\t", 1)
                for line in descriptor.read_text().splitlines()
                if ":\t" in line
            )
            # Hash maps and LPM tries. The LRU maps are only caches.
            if info.get("map_type") in ("1", "11"):
                entries += len(json.loads(sh("bpftool", "-j", "map", "dump", "id", info["map_id"])))
    edge = f"--net={node.state}/node/network/namespace"
    links = [link["ifname"] for link in json.loads(sh("nsenter", edge, "ip", "-j", "link"))]
    return {"entries": entries, "links": links, "descriptors": len(os.listdir(descriptors))}
