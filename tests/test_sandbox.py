"""What a program finds inside a sandbox, and what it cannot do there."""

import os
import time

import pytest
from opensandbox.models.execd import RunCommandOpts
from opensandbox.models.execd_sync import ExecutionHandlersSync

from support import eventually


@pytest.fixture
def sandbox(sandboxes):
    return sandboxes.create()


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
    assert sandbox.output("stat -c '%a %s' 'new dir/ü.bin'") == f"600 {len(data)}"
    assert sandbox.sdk.files.read_bytes("/workspace/new dir/ü.bin") == data


def test_execd_is_pid_1_and_reaps_orphans(sandbox):
    assert sandbox.output("cat /proc/1/comm") == "execd"
    sandbox.output("for i in 1 2 3; do (true &); done")
    time.sleep(0.2)
    assert sandbox.run("grep -l '^State:.Z' /proc/[0-9]*/status")[1] == ""


def test_the_host_image_is_private_and_shows_little_of_the_node(sandboxes, sandbox, node):
    sandbox.output("touch /usr/bin/mine /etc/mine /mine && rm /usr/bin/curl")
    assert not any(map(os.path.exists, ["/usr/bin/mine", "/etc/mine", "/mine"]))
    assert sandboxes.create().run("test -x /usr/bin/curl && ! test -e /usr/bin/mine")[0] == 0
    assert sandbox.output("find /root /home /var/lib -mindepth 1") == "/root/.pki"
    for hidden in ["/etc/shadow", "/etc/ssl/private", "/etc/machine-id", "/etc/apt", node.state]:
        assert sandbox.run(f"test -e {hidden}")[0] == 1
    assert "SANDGATE" not in sandbox.output("env")


def test_root_has_few_capabilities_a_seccomp_filter_and_no_way_to_gain_more(sandbox):
    status = dict(
        line.split(":\t")
        for line in sandbox.output("grep -E '^(Cap|NoNew|Seccomp:)' /proc/self/status").splitlines()
    )
    assert (status["CapBnd"], status["NoNewPrivs"], status["Seccomp"]) == (
        "00000000000404fb",
        "1",
        "2",
    )
    opens = "python3 -c 'from socket import *; socket({})'".format
    assert sandbox.run(opens("AF_INET"))[0] == 0
    for attempt in [
        "unshare --user true",
        "mount -t tmpfs none /mnt",
        "ip address add 192.0.2.1/32 dev eth0",
        "mknod /disk b 8 0",
        "echo 1 >/proc/sys/net/ipv4/ip_forward",
        "echo >>/opt/sandgate/execd",
        opens("AF_INET, SOCK_RAW, 17"),
        opens("AF_ALG, SOCK_SEQPACKET"),
    ]:
        assert sandbox.run(attempt)[0] not in (0, 127), attempt


def test_memory_cpu_and_processes_are_limited(sandboxes):
    sandbox = sandboxes.create(resource={"cpu": "500m", "memory": "64Mi"})
    assert sandbox.run("python3 -c 'b\"x\" * (200 << 20)'")[0] == 137

    def limit(*files):
        return sandbox.run(f"cd /sys/fs/cgroup; cat {' '.join(files)} 2>/dev/null")[1].split()[0]

    assert limit("cpu.max", "cpu/cpu.cfs_quota_us") == "50000"
    assert limit("pids.max", "pids/pids.max") == "4096"
