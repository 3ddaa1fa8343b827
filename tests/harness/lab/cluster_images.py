"""The images that a cluster needs, made of the machine's own programs."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.lab import images
from harness.lab.images import Entry, Image
from harness.lab.network import sh
from harness.lab.node import BINARY

ROOTS = "/etc/ssl/certs/ca-certificates.crt"


def pause() -> Image:
    """What holds a pod's namespaces open."""
    return replace(images.no_shell(), entrypoint=["/hello", "stay"])


def product() -> Image:
    """What the Dockerfile makes, without its base image, which the lab cannot pull."""
    with tempfile.TemporaryDirectory() as scratch:
        sh("strip", "-o", f"{scratch}/sandgate", BINARY)
        binary = Path(scratch, "sandgate").read_bytes()
    files: dict[str, Entry | bytes] = {
        "usr/local/bin/sandgate": images.program(binary),
        ROOTS[1:]: Path(ROOTS).read_bytes(),
    }
    base = with_programs(images.busybox(), shutil.which("nft") or "nft", libraries_of=[BINARY])
    return replace(
        base.plus(files),
        env=["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
        entrypoint=["/usr/local/bin/sandgate"],
        cmd=["serve"],
        compression="",
    )


def with_programs(image: Image, *programs: str, libraries_of: Sequence[str] = ()) -> Image:
    """Adds a layer with programs of the machine, and the libraries that they load."""
    files: dict[str, Entry] = {}
    for path in [*programs, *re.findall(r"(/\S+) \(0x", sh("ldd", *programs, *libraries_of))]:
        files |= {str(parent)[1:]: images.directory() for parent in Path(path).parents[-2::-1]}
        files[path[1:]] = images.program(Path(path).read_bytes())
    return image.plus(files)
