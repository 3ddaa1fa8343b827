"""What the server may do to its node."""

import re
from contextlib import suppress
from pathlib import Path

OWN = """chown dac_override fowner fsetid lease net_admin net_bind_service net_raw
    sys_admin sys_chroot sys_ptrace"""
LOCAL_RUNTIME = "dac_read_search kill mknod setfcap setgid setpcap setuid"
NUMBERS = {
    name.lower(): int(number)
    for name, number in re.findall(
        r"(?m)^#define CAP_(\w+)\s+(\d+)", Path("/usr/include/linux/capability.h").read_text()
    )
}


def capabilities(node):
    """Each value that a set has in some thread of the server."""
    found = set()
    for thread in Path(f"/proc/{node.server.pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            sets = re.findall(r"Cap(\w+):\t(\w+)", (thread / "status").read_text())
            found |= {(name, int(bits, 16)) for name, bits in sets}
    return found


def only(names):
    bits = sum(1 << NUMBERS[name] for name in names.split())
    return {("Inh", 0), ("Amb", 0), ("Prm", bits), ("Eff", bits), ("Bnd", bits)}


def test_every_thread_has_only_what_the_local_runtime_needs(node, sandboxes):
    sandboxes.create().output("true")
    assert capabilities(node) == only(f"{OWN} {LOCAL_RUNTIME}")


def test_with_docker_it_keeps_less(own_node):
    own_node.use_docker()
    own_node.start()
    assert capabilities(own_node) == only(OWN)
