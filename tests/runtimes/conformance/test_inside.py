"""What a program finds inside a sandbox, and what it cannot do there."""

import os
import time
from dataclasses import replace
from pathlib import Path

import pytest
from opensandbox.models.execd import RunCommandOpts
from opensandbox.models.execd_sync import ExecutionHandlersSync

from harness.checks import default_memory, ending, limits
from harness.platforms import toolbox
from harness.wait import eventually

HOG = "dd if=/dev/zero of=/dev/null bs=200M count=1"


def test_output_is_streamed_while_the_command_runs(sandbox):
    # The command cannot end until its first line has reached us.
    handlers = ExecutionHandlersSync(on_stdout=lambda _: sandbox.output("touch /seen"))
    wait = "timeout 10 sh -c 'until [ -e /seen ]; do sleep 0.01; done'"
    command = f"echo first; {wait} && echo oops >&2; exit 3"
    execution = sandbox.sdk.commands.run(command, handlers=handlers)
    assert [line.text for line in execution.logs.stdout] == ["first"]
    assert [line.text for line in execution.logs.stderr] == ["oops"]
    assert execution.exit_code == 3


def test_a_background_command_has_a_status_and_a_log(sandboxes):
    commands = sandboxes.create(env={"WORD": "it's $HOME"}).sdk.commands
    started = commands.run('echo "$WORD"; sleep 99', opts=RunCommandOpts(background=True))
    eventually(lambda: commands.get_background_command_logs(started.id).content == "it's $HOME\n")
    assert commands.get_command_status(started.id).running
    commands.interrupt(started.id)
    eventually(lambda: not commands.get_command_status(started.id).running)


def test_files_go_up_and_come_down_whole(sandbox):
    data = os.urandom(5 << 20)
    sandbox.sdk.files.write_file("/workspace/new dir/ü.bin", data, mode=600)
    assert sandbox.output("stat -c '%a %s' '/workspace/new dir/ü.bin'") == f"600 {len(data)}"
    assert sandbox.sdk.files.read_bytes("/workspace/new dir/ü.bin") == data


def test_execd_is_pid_1_and_reaps_orphans(sandbox):
    assert sandbox.output("cat /proc/1/comm") == "execd"
    sandbox.output("for i in 1 2 3; do (true &); done")
    time.sleep(0.2)
    assert sandbox.run("grep -l '^State:.Z' /proc/[0-9]*/status")[1] == ""


def test_the_environment_is_ours_under_the_image_s_under_the_request_s(platform, sandboxes):
    image = replace(toolbox(), env=["A=image", "B=image", "SSL_CERT_FILE=/nowhere"])
    image = platform.registry.push("with-env", image)
    sandbox = sandboxes.create(image=image, env={"B": "request"})
    env = dict(line.split("=", 1) for line in sandbox.output("env").splitlines())
    assert env["SSL_CERT_FILE"] == "/etc/ssl/certs/ca-certificates.crt"
    env = {name: env[name] for name in env if not name.startswith(platform.imposed_variables)}
    assert {name: value for name, value in env.items() if not value.startswith("/etc/")} == {
        "A": "image",
        "B": "request",
        "EXECD_ENVS": "/run/execd.env",
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "PWD": "/",
        "SHLVL": env["SHLVL"],
    }


def test_it_has_its_own_name_and_one_link(sandbox):
    assert sandbox.output("hostname; cat /etc/hostname").split() == [sandbox.id] * 2
    assert sandbox.output("ls /sys/class/net").split() == ["eth0", "lo"]


@pytest.mark.needs("own containers")
def test_it_has_files_that_it_may_replace_and_room_for_shared_memory(sandbox):
    assert sandbox.output("cat /etc/hosts") == f"127.0.0.1 localhost {sandbox.id}\n::1 localhost"
    gateway = sandbox.output("ip route").split()[2]
    assert sandbox.output("cat /etc/resolv.conf") == f"nameserver {gateway}\noptions edns0"
    for path in ["/etc/hosts", "/etc/resolv.conf", "/etc/ssl/certs/ca-certificates.crt"]:
        assert sandbox.output(f"stat -c '%a %u' {path}") == "644 0"
        sandbox.output(f"cp {path} {path}.new && mv {path}.new {path}")

    node_bytes = int(Path("/proc/meminfo").read_text().split()[1]) << 10
    blocks, size = sandbox.output("stat -f -c '%b %S' /dev/shm").split()
    assert abs(int(blocks) * int(size) - node_bytes / 2) < node_bytes / 100


def test_root_has_few_capabilities_a_seccomp_filter_and_no_way_to_gain_more(sandbox):
    lines = sandbox.output("grep -E '^(CapBnd|CapEff|NoNew|Seccomp:)' /proc/self/status")
    assert dict(line.split(":\t") for line in lines.splitlines()) == {
        "CapBnd": "00000000000404fb",
        "CapEff": "00000000000404fb",
        "NoNewPrivs": "1",
        "Seccomp": "2",
    }
    assert sandbox.output("cut -d ' ' -f 1 /proc/kallsyms | tr -d '0\\n'") == ""
    for attempt in [
        "unshare --user true",
        "mount -t tmpfs none /tmp",
        "ip address add 192.0.2.1/32 dev eth0",
        "mknod /disk b 8 0",
        "echo 1 >/proc/sys/net/ipv4/ip_forward",
        "echo >>/opt/sandgate/execd",
    ]:
        assert sandbox.run(attempt)[0] not in (0, 127), attempt


@pytest.mark.needs("own containers")
def test_the_seccomp_filter_and_the_masked_paths_are_ours(sandbox):
    assert sandbox.output("wc -c </proc/kallsyms") == "0"
    # Docker's own profile allows this.
    assert sandbox.run("linux32 true")[0] not in (0, 127)


def test_a_sandbox_that_asks_for_no_memory_limit_has_one(sandboxes):
    assert default_memory() <= limits(sandboxes.create(resource={"cpu": "1"}))[1] >> 20 <= 4096


def test_memory_cpu_and_processes_are_limited(sandboxes):
    sandbox = sandboxes.create(resource={"cpu": "500m", "memory": "64Mi"})
    assert limits(sandbox) == [50_000, 64 << 20, 4096]
    swap = "memory.swap.max memory/memory.memsw.limit_in_bytes"
    assert sandbox.run(f"cd /sys/fs/cgroup; cat {swap} 2>/dev/null")[1] in ("0", str(64 << 20))
    assert sandbox.run(HOG)[0] == 137
    assert sandbox.sdk.get_info().status.state == "Running"


def test_each_ending_has_its_reason(sandboxes):
    def ended_by(command):
        script = f"until [ -e /go ]; do sleep 0.05; done; sleep 0.2; {command}"
        sandbox = sandboxes.create(entrypoint=["sh", "-c", script], resource={"memory": "64Mi"})
        sandbox.output("touch /go")
        status = ending(sandbox)
        return status.state, status.reason, status.message

    assert ended_by("true")[:2] == ("Terminated", "EXITED")
    assert ended_by(f"exec {HOG}")[:2] == ("Failed", "OUT_OF_MEMORY")
    assert ended_by("kill -9 $$")[:2] == ("Failed", "EXITED")
    # It outlives a child that ran out of memory, and says more than is kept.
    state, reason, message = ended_by(f"{HOG}; seq 5000; echo last words; exit 3")
    assert (state, reason) == ("Failed", "EXITED")
    assert "code 3" in message
    assert message.endswith("5000\nlast words")
    assert len(message) < 2000
