"""Each method of the stock SDK's commands, sessions, files and metrics, in a real sandbox."""

import asyncio
import io
import json
from datetime import UTC, datetime, timedelta
from itertools import islice

import httpx
import pytest
from opensandbox import Sandbox
from opensandbox.config import ConnectionConfig
from opensandbox.exceptions import SandboxApiException
from opensandbox.models.execd import RunCommandOpts
from opensandbox.models.execd_sync import ExecutionHandlersSync
from opensandbox.models.filesystem import (
    ContentReplaceEntry,
    DirectoryListEntry,
    MoveEntry,
    SearchEntry,
    SetPermissionEntry,
    WriteEntry,
)
from websockets.sync.client import connect

from harness.lab.node import API
from harness.sandboxes import Sandboxes
from harness.wait import eventually


@pytest.fixture(scope="module")
def sandbox(shared_node):
    with shared_node.namespace.entered(), Sandboxes(shared_node) as sandboxes:
        yield sandboxes.create(resource={"cpu": "500m", "memory": "256Mi"})


@pytest.fixture
def commands(sandbox):
    return sandbox.sdk.commands


@pytest.fixture
def files(sandbox):
    return sandbox.sdk.files


def test_a_command_has_its_directory_variables_user_and_timeout(commands):
    commands.set_env("KEPT", "it's $kept")
    opts = RunCommandOpts(working_directory="/$WHERE", envs={"WHERE": "usr"}, uid=7, gid=8)
    assert (
        commands.run('echo "$KEPT" $PWD $(id -u):$(id -g)', opts=opts).text == "it's $kept /usr 7:8"
    )
    assert commands.run(["printf", "%s", "$HOME\u2028*"]).text == "$HOME\u2028*"
    late = commands.run("sleep 600", opts=RunCommandOpts(timeout=timedelta(milliseconds=100)))
    assert (late.exit_code, late.error.traceback) == (137, ["timed out after 100 ms"])
    assert (late.error.name, late.error.exit_code) == ("CommandTimeout", 137)
    failed = commands.run("exit 3", opts=RunCommandOpts(timeout=timedelta(minutes=1))).error
    assert (failed.name, failed.exit_code) == ("CommandExecError", 3)


def test_a_move_with_an_empty_path_moves_nothing(sandbox):
    sandbox.output("touch /tmp/stays")
    endpoint = sandbox.sdk.get_endpoint(44772)
    moves = [{"src": "/tmp/stays", "dest": "/tmp/moved"}, {"src": "/tmp/moved", "dest": ""}]
    reply = httpx.post(f"http://{endpoint.endpoint}/files/mv", json=moves, headers=endpoint.headers)
    assert (reply.status_code, reply.json()["code"]) == (400, "INVALID_REQUEST_BODY")
    sandbox.output("test -e /tmp/stays")


def test_a_background_command_is_followed_and_interrupted(commands):
    started = commands.run("echo one; sleep 600", opts=RunCommandOpts(background=True))
    eventually(lambda: commands.get_background_command_logs(started.id).content == "one\n")
    cursor = commands.get_background_command_logs(started.id).cursor
    assert commands.get_background_command_logs(started.id, cursor).content == ""
    assert commands.get_command_status(started.id).running
    commands.interrupt(started.id)
    status = commands.get_command_status(started.id)
    assert (status.running, status.exit_code) == (False, 143)


def test_a_session_keeps_its_state_through_an_interrupt_and_a_timeout(commands):
    session = commands.create_session(working_directory="/usr")

    def run(command, **options):
        return commands.run_in_session(session, command, **options)

    assert run("name=kept; cd lib; echo a; echo; echo b >&2; false").text == "a\n\nb"
    assert run("pwd", working_directory="/etc").text == "/etc"
    assert run("sleep 600", timeout=timedelta(milliseconds=100)).exit_code == 137
    handlers = ExecutionHandlersSync(on_init=lambda init: commands.interrupt(init.id))
    assert run("sleep 600", handlers=handlers).exit_code == 143
    commands.set_env("LATER", "too")
    assert run("echo $name $LATER $PWD").text == "kept too /usr/lib"

    commands.delete_session(session)
    with pytest.raises(SandboxApiException, match="no session"):
        run("true")


def test_files_are_written_and_read_in_every_form(files):
    files.write_file("/tmp/read/lines", "é\ntwo\nthree\n", encoding="latin-1")
    files.write_files([WriteEntry(path="/tmp/read/bytes", data=io.BytesIO(bytes(range(256))))])
    assert files.read_file("/tmp/read/lines", encoding="latin-1") == "é\ntwo\nthree\n"
    assert files.read_file("/tmp/read/lines", offset=2, limit=1).strip() == "two"
    assert files.read_bytes("/tmp/read/bytes", range_header="bytes=-2") == b"\xfe\xff"
    assert b"".join(files.read_bytes_stream("/tmp/read/bytes")) == bytes(range(256))
    part = files.read_bytes_detailed("/tmp/read/bytes", range_header="bytes=1-2")
    assert (part.status_code, part.body, part.total_size) == (206, b"\x01\x02", 256)
    stream = files.read_bytes_stream_detailed("/tmp/read/bytes", range_header="bytes=255-")
    assert (stream.status_code, b"".join(stream.body)) == (206, b"\xff")


def test_a_tree_is_made_changed_searched_and_deleted(files):
    root = "/tmp/tree é&?"
    old, new = f"{root}/a.txt", f"{root}/sub/b.py"
    files.create_directories([WriteEntry(path=f"{root}/sub", mode=700)])
    files.write_file(old, "one two one")
    files.move_files([MoveEntry(source=old, destination=new)])
    files.set_permissions([SetPermissionEntry(path=new, mode=640, owner="nobody", group="root")])
    files.replace_contents([ContentReplaceEntry(path=new, old_content="two", new_content="2")])
    edit = ContentReplaceEntry(path=new, old_content="one", new_content="1")
    assert [result.replaced_count for result in files.replace_contents_detailed([edit])] == [2]
    assert files.read_file(new) == "1 2 1"

    info = files.get_file_info([new, root])[new]
    assert (info.mode, info.owner, info.group, info.size) == (640, "nobody", "root", 5)
    assert abs(datetime.now(UTC) - info.modified_at) < timedelta(hours=1)
    assert files.search(SearchEntry(path=root, pattern="*.py")) == [info]
    listed = files.list_directory(DirectoryListEntry(path=root, depth=2))
    assert [(entry.path, entry.mode) for entry in listed] == [(f"{root}/sub", 700), (new, 640)]

    files.delete_files([new])
    assert files.search(SearchEntry(path=root, pattern="**")) == []
    files.delete_directories([root])
    with pytest.raises(SandboxApiException, match="No such file"):
        files.get_file_info([root])


def test_a_directory_of_the_image_can_be_moved(sandbox, files):
    listing = "find . -printf '%p %y %m %s\\n' -type f -exec cksum {} + | grep -v ' d ' | sort"
    before = sandbox.output(f"cd /usr/share/base-files; {listing}")
    files.move_files([MoveEntry(source="/usr/share/base-files", destination="/usr/share/moved")])
    assert (
        sandbox.output(f"[ ! -e /usr/share/base-files ] && cd /usr/share/moved && {listing}")
        == before
    )


def test_an_identity_has_only_its_own_rights(sandbox, files):
    theirs = sandbox.sdk.files_with_identity(1234, 1234)
    files.write_file("/tmp/roots", "secret", mode=600)
    theirs.write_file("/tmp/theirs", "mine")
    assert files.get_file_info(["/tmp/theirs"])["/tmp/theirs"].owner == "1234"
    for refused in (
        lambda: theirs.read_file("/tmp/roots"),
        lambda: theirs.write_file("/tmp/roots", "overwritten"),
        lambda: theirs.write_file("/tmp/given", "", owner="root"),
    ):
        with pytest.raises(SandboxApiException) as raised:
            refused()
        assert raised.value.status_code == 403
    assert files.read_file("/tmp/roots") == "secret"
    assert sandbox.output("find /tmp -name '.upload-*' -o -name given") == ""


def test_metrics_are_the_sandboxs_own(sandbox, commands):
    idle = sandbox.sdk.get_metrics()
    assert (idle.cpu_count, idle.memory_total_in_mib) == (0.5, 256)
    hog = "held = b'x' * (100 << 20); print('held', flush=True)\nwhile True: pass"
    hog = commands.run(["python3", "-c", hog], opts=RunCommandOpts(background=True))
    eventually(lambda: commands.get_background_command_logs(hog.id).content)

    endpoint = sandbox.sdk.get_endpoint(44772)
    url = f"http://{endpoint.endpoint}/metrics/watch"
    with httpx.stream("GET", url, headers=endpoint.headers) as reply:
        first, second = map(json.loads, islice(filter(None, reply.iter_lines()), 2))
    commands.interrupt(hog.id)
    assert first["timestamp"] < second["timestamp"]
    assert idle.memory_used_in_mib + 90 < second["mem_used_mib"] < 256
    assert idle.cpu_used_percentage < second["cpu_used_pct"] <= 100


def test_a_terminal_opens_through_the_gateway(sandbox):
    endpoint = sandbox.sdk.get_endpoint(44772)
    url = f"ws://{endpoint.endpoint}/pty?cols=91&rows=17"
    with connect(url, additional_headers=endpoint.headers, proxy=None) as terminal:
        terminal.send(b"stty size; tty; exit 9\n")
        *output, last = terminal
    assert b"17 91\r\n/dev/pts/" in b"".join(frame.removeprefix(b"\x01") for frame in output)
    assert json.loads(last) == {"type": "exit", "code": 9}


def test_the_async_client(sandbox):
    async def story():
        config = ConnectionConfig(domain=API, api_key=sandbox.node.key)
        async with await Sandbox.connect(sandbox.id, connection_config=config) as connected:
            commands, files = connected.commands, connected.files
            session = await commands.create_session()
            await commands.run_in_session(session, "mkdir /tmp/async; cd /tmp/async")
            await files.write_file("/tmp/async/f", "written")
            assert (await commands.run_in_session(session, "cat f")).text == "written"
            listed = await files.list_directory(DirectoryListEntry(path="/tmp/async"))
            assert [entry.size for entry in listed] == [7]
            assert (await connected.get_metrics()).memory_total_in_mib == 256

    asyncio.run(story())
