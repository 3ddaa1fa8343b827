"""Sandboxes from the stock SDK, and ways to send traffic from inside them."""

import json
import socket
import ssl
from contextlib import contextmanager, suppress
from pathlib import Path

from opensandbox import SandboxSync
from opensandbox.config import ConnectionConfigSync
from opensandbox.exceptions import SandboxException
from opensandbox.models.sandboxes import NetworkPolicy, NetworkRule

from harness.lab import origin
from harness.lab.network import Namespace, sh
from harness.lab.node import API
from harness.lab.world import family
from harness.sockets import echoes
from harness.wait import eventually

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
