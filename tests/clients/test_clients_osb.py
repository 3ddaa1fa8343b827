"""Every subcommand of the `osb` CLI.

Starting it costs a second, so most of them are run through Click's own runner, in this process.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from opensandbox_cli.main import cli

from harness.lab.node import API
from harness.sdk_driver import every_route
from harness.sockets import client
from harness.vault import BEARER, binding, credential
from harness.wait import eventually

OSB = Path(sys.executable).with_name("osb")
# They copy text that comes with the CLI into editors' folders, and call no server.
OFFLINE = {"skills install", "skills list", "skills show", "skills uninstall"}
UNIMPLEMENTED = {
    "template create": ["--image", "host", "--publish", "s3://bucket.example/template"],
    "template get": ["t"],
    "template list": [],
    "template delete": ["t"],
    "sandbox create": ["--template", "t", "--timeout", "10m"],
}
ENTRYPOINT = ["sh", "-c", "echo serving; exec python3 -m http.server 8000"]


class Osb:
    def __init__(self, config):
        self.config, self.used = config, set()

    def attempt(self, command, *arguments, input=None):
        self.used.add(command)
        argv = ["--config", self.config, *command.split(), *arguments]
        return CliRunner(env={"COLUMNS": "500"}).invoke(cli, map(str, argv), input)

    def __call__(self, command, *arguments, input=None):
        result = self.attempt(command, *arguments, input=input)
        assert result.exit_code == 0, result.output
        return result.stdout

    def json(self, command, *arguments, input=None):
        return json.loads(self(command, "-o", "json", *arguments, input=input))

    def succeeds(self, id, *argv):
        return self.attempt("command run", id, "--", *argv).exit_code == 0


def subcommands(group):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from (f"{name} {rest}" for rest in subcommands(command))
        else:
            yield name


@every_route
@pytest.mark.filterwarnings("ignore:'get_text_stream' is deprecated")
def test_every_subcommand_works_or_answers_501(node, origin, tmp_path, proxied):
    osb = Osb(tmp_path / "config.toml")
    osb("config init")
    settings = {"domain": API, "api_key": node.key, "use_server_proxy": str(proxied).lower()}
    for key, value in settings.items():
        osb("config set", f"connection.{key}", value)
    assert API in osb("config show")

    (tmp_path / "policy.json").write_text('{"defaultAction": "deny"}')
    id = osb.json(
        "sandbox create",
        *["--image", "host", "--metadata", "story=osb"],
        *["--network-policy-file", tmp_path / "policy.json"],
        *[f"--entrypoint={word}" for word in ENTRYPOINT],
    )["id"]
    try:
        lifecycle(osb, id, proxied)
        commands(osb, id)
        files(osb, id, tmp_path)
        egress(osb, id, origin)
        snapshots(osb, id)
        diagnostics(osb, id)
    finally:
        osb("sandbox kill", id)
    assert osb.json("sandbox list", "--metadata", "story=osb")["items"] == []

    for command, arguments in UNIMPLEMENTED.items():
        result = osb.attempt(command, *arguments)
        assert result.exit_code == 1
        assert "does not implement template" in result.output
    assert osb.used | OFFLINE == set(subcommands(cli))


def lifecycle(osb, id, proxied):
    before = osb.json("sandbox get", id)["expires_at"]
    osb("sandbox renew", id, "--timeout", "2h")
    assert osb.json("sandbox get", id)["expires_at"] > before
    osb("sandbox pause", id)
    paused = osb.json("sandbox list", "--state", "paused", "--metadata", "story=osb")
    assert [each["id"] for each in paused["items"]] == [id]
    osb("sandbox resume", id)
    assert osb.json("sandbox health", id)["healthy"]
    assert osb.json("sandbox metrics", id)["memory_total_in_mib"] == 2048
    endpoint = osb.json("sandbox endpoint", id, "--port", 8000)
    assert ("/proxy/" in endpoint["endpoint"]) == proxied
    with client(headers=endpoint["headers"]) as browser:
        eventually(lambda: browser.get(f"http://{endpoint['endpoint']}/").status_code == 200)


def commands(osb, id):
    assert osb("command run", id, "--workdir", "/tmp", "--", "pwd") == "/tmp\n"
    assert osb("command run", id, "--argv", "--", "echo", "$HOME") == "$HOME\n"
    keeping = osb.json("sandbox create", "--image", "host", "--env", "EXECD_KEEP_LINE_ENDINGS=1")[
        "id"
    ]
    assert osb("command run", keeping, "--", "seq", "3") == "1\n2\n3\n"
    osb("sandbox kill", keeping)
    assert not osb.succeeds(id, "false")

    script = ["sh", "-c", "echo begun; sleep 600"]
    job = osb.json("command run", id, "--background", "--", *script)["execution_id"]
    eventually(lambda: osb.json("command logs", id, job)["content"] == "begun\n")
    osb("command interrupt", id, job)
    eventually(lambda: osb.json("command status", id, job)["exit_code"] == 143)

    session = osb.json("command session create", id)["session_id"]
    osb("command session run", id, session, "--", "export", "KEPT=yes")
    assert osb("command session run", id, session, "--", "printenv", "KEPT", "KEPT") == "yes\nyes\n"
    osb("command session delete", id, session)
    assert osb.attempt("command session run", id, session, "--", "true").exit_code == 1


def files(osb, id, directory):
    def found():
        return [each["path"] for each in osb.json("file search", id, "/tmp/d", "--pattern", "*")]

    osb("file mkdir", id, "/tmp/d")
    assert osb.succeeds(id, "test", "-d", "/tmp/d")
    osb("file write", id, "/tmp/d/a", input="one two\n")
    osb("file replace", id, "/tmp/d/a", "--old", "two", "--new", "three")
    osb("file mv", id, "/tmp/d/a", "/tmp/d/b")
    assert osb("file cat", id, "/tmp/d/b") == "one three\n"
    osb("file chmod", id, "/tmp/d/b", "--mode", "600")
    assert [each["mode"] for each in osb.json("file info", id, "/tmp/d/b")] == [600]

    (directory / "up").write_bytes(bytes(range(256)))
    osb("file upload", id, directory / "up", "/tmp/d/bytes")
    osb("file download", id, "/tmp/d/bytes", directory / "down")
    assert (directory / "down").read_bytes() == bytes(range(256))
    osb("file rm", id, "/tmp/d/bytes")
    assert found() == ["/tmp/d/b"]
    osb("file rmdir", id, "/tmp/d")
    assert not osb.succeeds(id, "test", "-e", "/tmp/d")


def egress(osb, id, origin):
    def sent():
        assert osb.succeeds(id, *curl)
        return origin.last.authorization

    curl = ["curl", "-fsS", "--max-time", "10", origin.url]
    assert not osb.succeeds(id, *curl)
    osb("egress patch", id, "--rule", f"allow={origin.name}")
    assert [rule["target"] for rule in osb.json("egress get", id)["egress"]] == [origin.name]

    vault = {"credentials": [credential()], "bindings": [binding(origin.name)]}
    osb("credential-vault create", id, "--file", "-", input=json.dumps(vault))
    assert sent() == BEARER
    change = {"credentials": {"replace": [credential(value="the-next-one")]}}
    osb("credential-vault patch", id, "--file", "-", input=json.dumps(change))
    assert sent() == "Bearer the-next-one"
    assert osb.json("credential-vault get", id)["revision"] == 2
    for kind, name in [("credential", "token"), ("binding", "api")]:
        one = osb.json(f"credential-vault {kind} get", id, name)
        assert osb.json(f"credential-vault {kind} list", id) == [one]
    osb("credential-vault delete", id)
    assert sent() == ""


def snapshots(osb, id):
    snapshot = osb.json("snapshot create", id, "--name", "kept")["id"]
    eventually(lambda: osb.json("snapshot get", snapshot)["status"]["state"] == "Ready")
    listed = osb.json("snapshot list", "--sandbox-id", id)["items"]
    assert [each["name"] for each in listed] == ["kept"]
    osb("snapshot delete", snapshot)
    assert osb.json("snapshot list", "--sandbox-id", id)["items"] == []


def diagnostics(osb, id):
    assert "serving" in osb.json("diagnostics logs", id, "--scope", "container")["content"]
    assert "PAUSED" in osb.json("diagnostics events", id, "--scope", "all")["content"]
    assert "serving" in osb("devops logs", id)
    assert "PAUSED" in osb("devops events", id)
    assert id in osb("devops inspect", id)
    assert "501" in osb.attempt("devops logs", id, "--since", "10m").output
    summary = osb("devops summary", id)
    assert all(part in summary for part in [id, "PAUSED", "serving"])


def test_the_installed_program_watches_metrics_until_it_is_interrupted(sandboxes, tmp_path):
    sandbox = sandboxes.create(resource={"memory": "256Mi"})
    settings = {"OPEN_SANDBOX_DOMAIN": API, "OPEN_SANDBOX_API_KEY": sandbox.node.key}
    env = {**os.environ, **settings, "HOME": str(tmp_path), "PYTHONUNBUFFERED": "1"}
    argv = [OSB, "sandbox", "metrics", sandbox.id, "--watch"]
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            assert "256" in watcher.stdout.readline()
        finally:
            watcher.send_signal(signal.SIGINT)
