"""A registry that answers as a test tells it to, for what a real one would never do."""

import ssl
from contextlib import suppress
from http.server import ThreadingHTTPServer
from threading import Thread

from harness.lab.images import OCI, digest
from harness.lab.world import SITE
from harness.mocks.recorder import Exchange

MARK = "words-of-the-reply"


class ScriptedRegistry(ThreadingHTTPServer):
    """`routes` has a function for a path, which is given the `Exchange`. Other paths get "ok"."""

    def __init__(self, world, address=SITE, *, namespace=None, tls=True):
        with (namespace or world.namespace).entered():
            super().__init__((address, 0), Exchange)
        self.host = f"{address}:{self.server_address[1]}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        self.requests, self.routes, self.connections = [], {}, 0
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if tls else None
        if self.tls:
            self.tls.load_cert_chain(world.key_and_chain)
        Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def offer(self, name, image, manifest=None):
        """Serves the image as `name:latest`, and returns the reference to pull."""
        manifest = manifest or image.manifest
        kind = {"Content-Type": f"{OCI}.manifest.v1+json"}
        for version in ["latest", digest(manifest)]:
            self.routes[f"/v2/{name}/manifests/{version}"] = answer(manifest, kind)
        for blob in image.blobs():
            self.routes[blob_path(name, blob)] = answer(blob)
        return f"{self.host}/{name}"

    def server_bind(self):
        # The base class would look the address up in DNS.
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def finish_request(self, request, client_address):
        self.connections += 1
        with suppress(OSError):
            if self.tls:
                request = self.tls.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, client_address)

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


def blob_path(name, blob):
    return f"/v2/{name}/blobs/{digest(blob)}"


def answer(body, headers=None, status=200):
    return lambda exchange: exchange.answer(body, headers, status)


def redirect(url):
    return answer(b"", {"Location": url}, 307)


def challenge(realm):
    return answer(b"", {"WWW-Authenticate": f'Bearer realm="{realm}",service="lab"'}, 401)
