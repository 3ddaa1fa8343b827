"""What execd needs from a sandbox: hardly any memory, and nothing of the image."""

import io
from pathlib import Path

import httpx
import pytest
from opensandbox.exceptions import SandboxApiException
from opensandbox.models.filesystem import ContentReplaceEntry, DirectoryListEntry, SearchEntry

from harness.wait import eventually

SIZE = 256 << 20


def memory_kib(sandbox, field):
    status = Path(f"/proc/{sandbox.node.pid(sandbox.id)}/status").read_text()
    return next(int(line.split()[1]) for line in status.splitlines() if line.startswith(field))


class Filler(io.RawIOBase):
    def __init__(self):
        self.left = SIZE

    def read(self, size):
        size = min(size, self.left)
        self.left -= size
        return b"x" * size


def test_an_idle_execd_holds_at_most_a_mebibyte(sandboxes):
    sandbox = sandboxes.create()
    sandbox.output("true")
    assert memory_kib(sandbox, "RssAnon") <= 1024


def test_large_files_and_endless_output_leave_memory_flat(sandboxes):
    sandbox = sandboxes.create()
    files, endpoint = sandbox.sdk.files, sandbox.sdk.get_endpoint(44772)
    before = memory_kib(sandbox, "VmHWM")

    files.write_file("/workspace/large", Filler())
    edit = ContentReplaceEntry(path="/workspace/large", old_content="x" * 64, new_content="y" * 64)
    assert files.replace_contents_detailed([edit])[0].replaced_count == SIZE // 64
    assert sum(chunk.count(b"y") for chunk in files.read_bytes_stream("/workspace/large")) == SIZE

    url, request = f"http://{endpoint.endpoint}/command", {"command": "tr y '~' <large"}
    with httpx.stream("POST", url, json=request, headers=endpoint.headers, timeout=60) as reply:
        assert sum(chunk.count(b"~") for chunk in reply.iter_raw()) == SIZE
    assert memory_kib(sandbox, "VmHWM") - before < 16 << 10
    files.search(SearchEntry(path="/usr/include", pattern="*"))
    eventually(lambda: memory_kib(sandbox, "RssAnon") <= 1024)


def test_an_image_needs_no_bash_no_shell_no_tmp_and_no_accounts(sandboxes):
    sdk = sandboxes.create().sdk
    commands, files = sdk.commands, sdk.files
    files.delete_files(["/usr/bin/bash", "/etc/passwd", "/etc/group"])
    files.delete_directories(["/tmp"])

    session = commands.create_session()
    first = "export A='x\n y'; unset HOME; cd /usr; umask 077; exit 3"
    assert commands.run_in_session(session, first).exit_code == 3
    for _ in range(2):
        second = commands.run_in_session(session, 'echo "$A" ${HOME-none} $PWD $(umask)')
        assert second.text == "x\n y none /usr 0077"

    files.delete_files(["/usr/bin/sh"])
    for needs_shell in (lambda: commands.run("true"), commands.create_session):
        with pytest.raises(SandboxApiException, match="no shell"):
            needs_shell()
    assert commands.run(["echo", "direct"]).text == "direct"
    files.write_file("/workspace/f", "content")
    assert files.read_file("/workspace/f") == "content"
    listed = files.list_directory(DirectoryListEntry(path="/workspace"))
    assert [(entry.path, entry.owner) for entry in listed] == [("/workspace/f", "0")]
