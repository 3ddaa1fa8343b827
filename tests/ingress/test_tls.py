"""TLS on the gateway and the API, and what it carries: HTTP/2, WebSockets and gRPC."""

import json
import socket
import ssl
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest
import trustme

from harness.browser import chromium
from harness.gateway import serve_website, told
from harness.lab.network import sh
from harness.lab.node import API, Node
from harness.paths import TESTS
from harness.sandboxes import Sandboxes
from harness.wait import eventually

PORTS = {"server": 8080, "gateway": 28888}
FAR_AHEAD = 4_000_000_000
ECHOES = """() => new Promise((settle, fail) => {
    const socket = new WebSocket(`wss://${location.host}/`);
    socket.onopen = () => socket.send("hello");
    socket.onmessage = event => settle(event.data);
    socket.onerror = fail;
})"""


class Secured:
    """A node that had a sandbox before it was given a certificate."""

    def __init__(self, node):
        self.node, self.authority = node, trustme.CA()
        self.chain, self.key, self.ca = [node.directory / name for name in ["chain", "key", "ca"]]
        self.authority.cert_pem.write_to_path(str(self.ca))
        self.context = ssl.create_default_context(cafile=self.ca)
        node.start()
        self.sandbox = serve_website(Sandboxes(node).create(secure_access=True))
        node.stop()

        self.install(self.issue())
        files = {"tls_certificate": str(self.chain), "tls_key": str(self.key)}
        # Clients accept no wildcard certificate directly under a top-level name.
        node.configure({"server": files, "gateway": files | {"domain": "sandbox.localhost"}})
        node.start()
        headers = {"OPEN-SANDBOX-API-KEY": node.key}
        base = f"https://{API}/v1/sandboxes"
        self.api = httpx.Client(base_url=base, headers=headers, verify=self.context, timeout=60)

    def issue(self):
        return self.authority.issue_cert("127.0.0.1", "*.sandbox.localhost")

    def install(self, leaf):
        leaf.cert_chain_pems[0].write_to_path(str(self.chain))
        leaf.private_key_pem.write_to_path(str(self.key))

    def url(self, port=8000, **query):
        return self.api.get(f"/{self.sandbox.id}/endpoints/{port}", params=query).json()["url"]

    def serves(self, leaf):
        """Whether each listener does."""
        wanted = ssl.PEM_cert_to_DER_cert(leaf.cert_chain_pems[0].bytes().decode())
        found = []
        for port in PORTS.values():
            plain = socket.create_connection(("127.0.0.1", port), timeout=10)
            with self.context.wrap_socket(plain, server_hostname="127.0.0.1") as secure:
                found.append(secure.getpeercert(binary_form=True) == wanted)
        return found


@pytest.fixture(scope="module")
def secured(world):
    node = Node(world)
    with node.namespace.entered():
        secured = Secured(node)
        yield secured
        secured.api.delete(f"/{secured.sandbox.id}").raise_for_status()
    node.close()


def test_both_listeners_speak_tls_and_say_so_to_the_service(secured):
    for query in [{"expires": FAR_AHEAD}, {"use_server_proxy": True}]:
        url = secured.url(**query)
        assert url.startswith("https://")
        assert secured.api.get(url).json()["headers"]["x-forwarded-proto"] == "https"


def test_a_certificate_is_swapped_without_a_restart_and_half_a_swap_harms_nothing(secured):
    first, second = secured.issue(), secured.issue()
    secured.install(first)
    eventually(lambda: all(secured.serves(first)))

    def has_complained():
        assert all(secured.serves(first))
        return secured.node.log.read_text().count("it is not the certificate's key") >= 2

    link = secured.url(expires=FAR_AHEAD)
    with secured.api.stream("GET", f"{link}events?pause=5") as events:
        second.cert_chain_pems[0].write_to_path(str(secured.chain))
        eventually(has_complained)
        secured.install(second)
        eventually(lambda: all(secured.serves(second)))
        assert events.read() == b"data: first\n\ndata: second\n\n"


def test_a_browser_gets_http2_a_secure_cookie_and_websockets(secured):
    with chromium(secured.node) as browser:
        page = browser.new_page(ignore_https_errors=True)
        page.goto(secured.url(style="host", expires=FAR_AHEAD) + told())
        assert urlsplit(page.url).hostname == f"{secured.sandbox.id}-8000.sandbox.localhost"
        protocol = "performance.getEntriesByType('navigation')[0].nextHopProtocol"
        assert page.evaluate(protocol) == "h2"
        [cookie] = page.context.cookies()
        assert cookie["name"] == "__Host-sandgate-link"
        assert cookie["secure"] and cookie["httpOnly"]
        assert page.evaluate(ECHOES) == "hello"


def test_grpc_goes_both_ways_to_a_loopback_service_and_ends_with_trailers(secured, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    program = [sys.executable, "-m", "harness.mocks.grpc_port"]
    name = urlsplit(secured.url(50051, style="host", expires=FAR_AHEAD)).hostname

    def call(*messages):
        return json.loads(sh(*program, "28888", name, str(secured.ca), *messages))

    with secured.sandbox.network():
        service = subprocess.Popen([*program, "50051"], stdout=subprocess.PIPE)
    with service:
        try:
            assert service.stdout.readline() == b"listening\n"
            long = "long" * 25_000
            assert call("one", long) == [["ONE", long.upper()], ["OK", ""], "word"]
            assert call("one", "fail") == [["ONE"], ["NOT_FOUND", "as you wish"], "word"]
            assert call("fail") == [[], ["NOT_FOUND", "as you wish"], "word"]
        finally:
            service.kill()
