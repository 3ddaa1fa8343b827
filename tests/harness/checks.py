"""Questions that several parts of the suite ask of a sandbox."""

import json
import os
from pathlib import Path

import pytest
from opensandbox.exceptions import SandboxApiException

from harness.wait import eventually


def refusal(sandboxes, **options):
    """The status, code and message with which a create is refused."""
    with pytest.raises(SandboxApiException) as raised:
        sandboxes.create(**options)
    # The SDK parses the body of only some statuses.
    body = json.loads(raised.value.response_body)
    return raised.value.status_code, body["code"], body["message"]


def ending(sandbox):
    """Its status, once it has ended."""
    eventually(lambda: sandbox.sdk.get_info().status.state in ("Terminated", "Failed"), 30)
    return sandbox.sdk.get_info().status


def limits(sandbox):
    """Microseconds of CPU in 100 ms, bytes of memory, and processes, from cgroup v1 or v2."""
    files = ["cpu.max cpu/cpu.cfs_quota_us", "memory.max memory/memory.limit_in_bytes"]
    read = "cd /sys/fs/cgroup; cat {} 2>/dev/null".format
    texts = [sandbox.run(read(names))[1] for names in [*files, "pids.max pids/pids.max"]]
    return [int(text.split()[0]) for text in texts]


def default_memory():
    """The limit of a sandbox on one machine that asks for none, in whole MiB."""
    return min(4 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2) >> 20


def cgroups_of(pid):
    """The directories of the cgroups that were made for a process."""
    ours = Path("/proc/self/cgroup").read_text().splitlines()
    theirs = set(Path(f"/proc/{pid}/cgroup").read_text().splitlines()) - set(ours)
    root, names = Path("/sys/fs/cgroup"), {line.split(":", 2)[2][1:] for line in theirs}
    found = [path for name in names for path in [*root.glob(name), *root.glob(f"*/{name}")]]
    assert found
    return found


def serve(sandbox, text, port=8000):
    sandbox.sdk.files.write_file("/tmp/site/index.html", text)
    sandbox.output(f"httpd -p {port} -h /tmp/site")
