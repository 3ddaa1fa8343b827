"""Builds OCI images, with no container engine."""

import gzip
import hashlib
import io
import json
import platform
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Self

from harness.lab.network import sh

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
OCI = "application/vnd.oci.image"
MODIFIED = 1_700_000_000


@dataclass(frozen=True)
class Entry:
    content: bytes = b""
    mode: int = 0o644
    owner: int = 0
    kind: bytes = tarfile.REGTYPE
    target: str = ""
    xattrs: Mapping[str, bytes] = field(default_factory=dict)


def directory(mode: int = 0o755, owner: int = 0) -> Entry:
    return Entry(mode=mode, owner=owner, kind=tarfile.DIRTYPE)


def symlink(target: str) -> Entry:
    return Entry(mode=0o777, kind=tarfile.SYMTYPE, target=target)


def hard_link(target: str) -> Entry:
    return Entry(kind=tarfile.LNKTYPE, target=target)


def program(content: bytes) -> Entry:
    return Entry(content, mode=0o755)


def layer(files: Mapping[str, Entry | str | bytes] | Path) -> bytes:
    """A tar of a directory, or of exactly these entries in this order."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT) as tar:
        if isinstance(files, Path):
            tar.add(files, ".")
        else:
            for name, value in files.items():
                _add(tar, name, value)
    return packed.getvalue()


def digest(blob: bytes) -> str:
    return "sha256:" + hashlib.sha256(blob).hexdigest()


@dataclass(frozen=True)
class Image:
    layers: Sequence[bytes]
    """Plain tars, the lowest first."""
    env: Sequence[str] = ()
    user: str = ""
    working_dir: str = ""
    entrypoint: Sequence[str] = ()
    cmd: Sequence[str] = ()
    compression: str = "gzip"
    """Or "zstd", or empty."""
    architecture: str = ARCHITECTURE
    diff_ids: Sequence[str] = ()
    """What the configuration claims of the layers, if not the truth."""

    def plus(self, files: Mapping[str, Entry | str | bytes] | Path) -> Self:
        return replace(self, layers=[*self.layers, layer(files)])

    @cached_property
    def config(self) -> bytes:
        settings = {"Env": self.env, "User": self.user, "WorkingDir": self.working_dir}
        settings |= {"Entrypoint": self.entrypoint, "Cmd": self.cmd}
        diff_ids = self.diff_ids or [digest(tar) for tar in self.layers]
        return _json(
            architecture=self.architecture,
            os="linux",
            config={key: value for key, value in settings.items() if value},
            rootfs={"type": "layers", "diff_ids": diff_ids},
        )

    @cached_property
    def compressed(self) -> list[bytes]:
        return [_compress(tar, self.compression) for tar in self.layers]

    @cached_property
    def manifest(self) -> bytes:
        kind = f"{OCI}.layer.v1.tar+{self.compression}".rstrip("+")
        return _json(
            schemaVersion=2,
            mediaType=f"{OCI}.manifest.v1+json",
            config=_describe(f"{OCI}.config.v1+json", self.config),
            layers=[_describe(kind, blob) for blob in self.compressed],
        )

    def blobs(self) -> list[bytes]:
        return [self.config, *self.compressed]

    @staticmethod
    def index(*images: "Image", name: str = "") -> bytes:
        manifests = [
            _describe(f"{OCI}.manifest.v1+json", image.manifest)
            | {"platform": {"os": "linux", "architecture": image.architecture}}
            | ({"annotations": {"org.opencontainers.image.ref.name": name}} if name else {})
            for image in images
        ]
        return _json(schemaVersion=2, mediaType=f"{OCI}.index.v1+json", manifests=manifests)

    def docker_archive(self, name: str) -> bytes:
        """As `docker save` writes it. The name needs a tag."""
        layers = {f"{digest(tar)[7:]}/layer.tar": tar for tar in self.layers}
        paths = [f"{digest(tar)[7:]}/layer.tar" for tar in self.layers]
        config = f"{digest(self.config)[7:]}.json"
        manifest = json.dumps([{"Config": config, "RepoTags": [name], "Layers": paths}])
        return layer({**layers, config: self.config, "manifest.json": manifest})

    def oci_archive(self, name: str = "") -> bytes:
        blobs = {f"blobs/sha256/{digest(b)[7:]}": b for b in [*self.blobs(), self.manifest]}
        marker = _json(imageLayoutVersion="1.0.0")
        return layer({**blobs, "index.json": Image.index(self, name=name), "oci-layout": marker})


@cache
def busybox() -> Image:
    """A shell and its tools, with the accounts root and `app` (1000, also in group 2000)."""
    applets = set(sh("busybox", "--list").split()) - {"busybox"}
    files: dict[str, Entry | str] = {
        "bin": directory(),
        "bin/busybox": program(Path("/bin/busybox").read_bytes()),
        **{f"bin/{name}": symlink("busybox") for name in sorted(applets)},
        "etc": directory(),
        "etc/passwd": "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n",
        "etc/group": "root:x:0:\napp:x:1000:\nstaff:x:2000:app\n",
        "home": directory(),
        "home/app": directory(owner=1000),
        "root": directory(0o700),
        "tmp": directory(0o1777),
    }
    return Image([layer(files)], env=["PATH=/usr/local/bin:/usr/bin:/bin"], cmd=["sh"])


def non_root() -> Image:
    return replace(busybox(), user="app", working_dir="/home/app")


@cache
def no_shell() -> Image:
    """One file, `/hello`: no /etc, no /tmp. It prints "hello", and with an argument it stays."""
    return Image([layer({"hello": program(_compile("-static"))})])


@cache
def musl() -> Image:
    """Busybox, and `/hello` linked dynamically to musl."""
    hello = _compile()
    found = re.search(rb"/lib/ld-musl-\w+\.so\.1", hello)
    assert found, "musl-gcc made a program with another loader"
    loader = found[0].decode()
    files = {"lib": directory(), loader[1:]: program(Path(loader).read_bytes())}
    return busybox().plus({**files, "hello": program(hello)})


def _compile(*flags: str) -> bytes:
    source = """
        #include <unistd.h>
        int main(int count, char **words) {
            write(1, "hello\\n", 6);
            while (count > 1) pause();
        }
    """
    with tempfile.TemporaryDirectory() as scratch:
        sh("musl-gcc", *flags, "-x", "c", "-o", f"{scratch}/hello", "-", stdin=source)
        return Path(scratch, "hello").read_bytes()


def _add(tar: tarfile.TarFile, name: str, value: Entry | str | bytes) -> None:
    value = value.encode() if isinstance(value, str) else value
    entry = Entry(value) if isinstance(value, bytes) else value
    info = tarfile.TarInfo(name)
    info.type, info.mode, info.linkname = entry.kind, entry.mode, entry.target
    info.uid = info.gid = entry.owner
    info.size, info.mtime = len(entry.content), MODIFIED
    info.pax_headers = {
        f"SCHILY.xattr.{key}": value.decode(errors="surrogateescape")
        for key, value in entry.xattrs.items()
    }
    tar.addfile(info, io.BytesIO(entry.content))


@cache
def _compress(tar: bytes, how: str) -> bytes:
    if how == "zstd":
        return subprocess.run(["zstd"], input=tar, capture_output=True, check=True).stdout
    return gzip.compress(tar, compresslevel=1, mtime=0) if how else tar


def _describe(kind: str, blob: bytes) -> dict[str, object]:
    return {"mediaType": kind, "digest": digest(blob), "size": len(blob)}


def _json(**fields: object) -> bytes:
    return json.dumps(fields).encode()
