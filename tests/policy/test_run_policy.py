"""Every policy setting of `sandgate run` acts, or is refused by name."""

import subprocess
from contextlib import contextmanager

import pytest

from harness.cli import sandgate
from harness.lab.node import BINARY
from harness.lab.world import LINK_LOCAL
from harness.wait import eventually

PROBE = "while read host; do curl -so /dev/null --max-time 5 https://$host; echo $?; done"


def allowing(host):
    return f'[[allow]]\nhosts = ["{host}"]\n'


@contextmanager
def probing(node, *options):
    """Yields a function that says whether the run reaches a host. Its stderr goes to the log."""
    argv = [BINARY, "run", "--config", node.config, *options, "--", "sh", "-c", PROBE]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with node.log.open("w") as log, subprocess.Popen(argv, stderr=log, **pipes) as run:

        def reaches(host):
            print(host, file=run.stdin, flush=True)
            return int(run.stdout.readline()) == 0

        yield reaches


def test_an_edit_of_its_files_reaches_a_run(own_node, tmp_path):
    file, guardrail = tmp_path / "job.toml", own_node.directory / "guardrail.toml"
    file.write_text(allowing("allowed.example"))
    guardrail.write_text('default = "allow"')
    own_node.configure({"egress": {"guardrail": "guardrail.toml"}})
    options = ["--policy", file, "--allow", "shared.example", "--mount", f"{tmp_path}:/job:ro"]
    with probing(own_node, *options) as reaches:
        assert reaches("allowed.example")
        file.write_text(allowing("other.example"))
        eventually(lambda: reaches("other.example"))
        assert not reaches("allowed.example") and reaches("shared.example")

        file.write_text("[[allow")
        eventually(lambda: "job.toml:1" in own_node.log.read_text())
        assert reaches("other.example")
        guardrail.write_text('default = "allow"\n[[deny]]\nhosts = ["shared.example"]')
        eventually(lambda: not reaches("shared.example"))
        file.unlink()
        eventually(lambda: not reaches("other.example"))


@pytest.mark.parametrize("way", ["inside", "symlink", "include", "hard link"])
def test_a_file_that_the_sandbox_can_write_to_is_not_read_again(own_node, tmp_path, way):
    (tmp_path / "project").mkdir()
    inner, outer = tmp_path / "project/job.toml", tmp_path / "job.toml"
    inner.write_text(allowing("allowed.example"))
    if way == "symlink":
        outer.symlink_to("project/job.toml")
    elif way == "include":
        outer.write_text('include = ["project/job.toml"]')
    elif way == "hard link":
        outer.hardlink_to(inner)
    guardrail = own_node.directory / "guardrail.toml"
    guardrail.write_text('default = "allow"')
    own_node.configure({"egress": {"guardrail": "guardrail.toml"}})
    options = ["--policy", inner if way == "inside" else outer, "--mount", inner.parent]
    with probing(own_node, *options) as reaches:
        assert reaches("allowed.example")
        inner.write_text(allowing("other.example"))
        eventually(lambda: "the sandbox can write to" in own_node.log.read_text())
        assert reaches("allowed.example") and not reaches("other.example")

        (tmp_path / "outside.toml").write_text("only_on_the_node = 1")
        inner.write_text(f'include = ["{tmp_path}/outside.toml"]')
        guardrail.write_text('default = "allow"\n[[deny]]\nhosts = ["allowed.example"]')
        eventually(lambda: not reaches("allowed.example"))
    assert "only_on_the_node" not in own_node.log.read_text()


@pytest.mark.parametrize("key", ["ports = [3000]", 'access = "token"'])
def test_a_port_that_the_file_does_not_serve_openly_cannot_be_published(own_node, tmp_path, key):
    (tmp_path / "job.toml").write_text(f"[ingress]\n{key}")
    options = ["--config", own_node.config, "--policy", tmp_path / "job.toml", "--publish", 8000]
    done = sandgate("run", *options, "--", "true")
    assert done.returncode == 125 and f"[ingress] {key.split()[0]}" in done.stderr


def test_an_allow_that_would_open_nothing_is_refused(own_node, tmp_path):
    file = tmp_path / "job.toml"
    file.write_text('[[deny]]\nhosts = ["denied.example"]')
    for target, cause in {
        "localhost:11434": "loopback",
        "127.0.0.1:11434": "loopback",
        "[::1]:11434": "loopback",
        f"{own_node.address}:11434": "allow_internal",
        LINK_LOCAL: "allow_internal",
        "denied.example": "job.toml",
    }.items():
        options = ["--config", own_node.config, "--policy", file, "--allow", target]
        done = sandgate("run", *options, "--", "echo", "ran")
        assert (done.returncode, done.stdout) == (125, ""), target
        assert target in done.stderr and cause in done.stderr


def test_a_run_reads_only_its_own_files_and_runs_their_tests(own_node):
    policies = own_node.directory / "policies"
    policies.mkdir()
    (policies / "unused.toml").write_text("[[allow")
    (policies / "job.toml").write_text('[[test]]\nrequest = "https://a.example"\nexpect = "allow"')
    own_node.configure({"egress": {"policy_dir": "policies"}})
    run = ["run", "--config", own_node.config]
    assert sandgate(*run, "--", "true").returncode == 0
    failed = sandgate(*run, "--policy", policies / "job.toml", "--", "true")
    assert failed.returncode == 125 and "job.toml:1" in failed.stderr
