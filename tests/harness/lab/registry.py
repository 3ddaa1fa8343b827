"""A real image registry: Debian's docker-registry."""

import ctypes
import itertools
import json
import signal
import socket
import ssl
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import httpx

from harness.lab.images import Image, digest
from harness.lab.network import Namespace
from harness.lab.world import SITE, World

USER, PASSWORD = "builder", "open sesame"

_ports = itertools.count(5000)


class Registry:
    """It listens on loopback in `namespace`, or without one at a public address of the world.

    With `private` it wants USER and PASSWORD. With `tls`, which needs the world's address, its
    certificate comes from `world.ca_file`. With `token_service` it sends clients to that URL, and
    then takes any token.
    """

    def __init__(
        self,
        world: World,
        namespace: Namespace | None = None,
        *,
        private: bool = False,
        tls: bool = False,
        token_service: str = "",
    ) -> None:
        address, port = "127.0.0.1" if namespace else SITE, next(_ports)
        self.host = f"{address}:{port}"
        self.namespace = namespace or world.namespace
        self.directory = world.directory / f"registry{port}"
        self.directory.mkdir()
        self.log = self.directory / "log"

        http: dict[str, object] = {"addr": self.host}
        storage = {"filesystem": {"rootdirectory": str(self.directory)}}
        config = {"version": "0.1", "log": {"level": "error"}, "storage": storage, "http": http}
        if tls:
            http["tls"] = {"certificate": str(world.key_and_chain), "key": str(world.key_and_chain)}
        if private:
            users = self.directory / "htpasswd"
            users.write_text(f"{USER}:{_bcrypt(PASSWORD)}\n")
            config["auth"] = {"htpasswd": {"realm": "lab", "path": str(users)}}
        if token_service:
            config["auth"] = {"silly": {"realm": token_service, "service": "lab"}}
        config_file = self.directory / "config.yml"
        config_file.write_text(json.dumps(config))

        self._client = httpx.Client(
            base_url=f"{'https' if tls else 'http'}://{self.host}/v2",
            auth=(USER, PASSWORD) if private or token_service else None,
            verify=ssl.create_default_context(cafile=world.ca_file),
            trust_env=False,
            timeout=60,
        )
        with self.namespace.entered(), self.log.open("w") as log:
            argv = ["docker-registry", "serve", str(config_file)]
            self._process = subprocess.Popen(argv, stdout=log, stderr=log)
            while not _listens(address, port):
                if self._process.poll() is not None:
                    raise RuntimeError(f"the registry did not start: {self.log.read_text()}")
                time.sleep(0.02)

    def push(self, name: str, *images: Image) -> str:
        """Takes `repository[:tag]`, and returns the reference to pull. Several images make an
        index of platforms."""
        repository, _, tag = name.partition(":")
        tag = tag or "latest"
        with self.namespace.entered():
            for image in images:
                for blob in image.blobs():
                    self._upload(repository, blob)
                target = tag if len(images) == 1 else digest(image.manifest)
                self._put_manifest(repository, target, image.manifest)
            if len(images) > 1:
                self._put_manifest(repository, tag, Image.index(*images))
        return f"{self.host}/{repository}:{tag}"

    def stored(self, blob: bytes) -> Path:
        """The file that the registry serves for a blob, without checking it again."""
        name = digest(blob).removeprefix("sha256:")
        return self.directory / "docker/registry/v2/blobs/sha256" / name[:2] / name / "data"

    def downloads(self, blob: bytes) -> int:
        """How often the blob has been sent."""
        lines = self.log.read_text().splitlines()
        return sum('"GET ' in line and f"/blobs/{digest(blob)} " in line for line in lines)

    @contextmanager
    def stalled(self) -> Iterator[None]:
        """Pulls wait during the block."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self._client.close()
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _upload(self, repository: str, blob: bytes) -> None:
        if self._client.head(f"/{repository}/blobs/{digest(blob)}").is_success:
            return
        started = self._client.post(f"/{repository}/blobs/uploads/").raise_for_status()
        place = httpx.URL(started.headers["Location"]).copy_add_param("digest", digest(blob))
        self._client.put(place, content=blob).raise_for_status()

    def _put_manifest(self, repository: str, target: str, manifest: bytes) -> None:
        headers = {"Content-Type": json.loads(manifest)["mediaType"]}
        path = f"/{repository}/manifests/{target}"
        self._client.put(path, content=manifest, headers=headers).raise_for_status()


def _listens(address: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


def _bcrypt(password: str) -> str:
    """The registry reads no other kind of hash."""
    crypt = ctypes.CDLL("libcrypt.so.1").crypt
    crypt.restype = ctypes.c_char_p
    return bytes(crypt(password.encode(), b"$2b$04$" + b"." * 22)).decode()
