"""What only the Docker runtime has: its keys, its daemon, and other people's containers."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest
from opensandbox import SandboxSync
from opensandbox.models.sandboxes import PVC, Host, SandboxImageAuth, SandboxImageSpec, Volume

from harness.checks import ending, limits, refusal, serve
from harness.lab import images
from harness.lab.network import sh
from harness.lab.node import BINARY, GATEWAY, Node
from harness.lab.registry import PASSWORD, USER
from harness.lab.world import ECHO_PORT, OTHER, SITE
from harness.logins import assert_logs_in, login_policy, write_logins
from harness.platforms import Docker
from harness.sandboxes import Sandboxes, allow
from harness.sockets import client
from harness.vault import BEARER, bind, received
from harness.wait import eventually

RUNTIMES = {
    "second-runc": {"path": shutil.which("runc")},
    # Its own network stack does not start on every kernel. This one uses the holder's namespace.
    "runsc": {"path": shutil.which("runsc"), "runtimeArgs": ["--network=host"]},
}


@pytest.fixture(scope="module")
def shared_platform(world):
    with closing(Docker(world, runtimes=RUNTIMES)) as platform:
        platform.start()
        yield platform


@pytest.fixture
def platform(shared_platform):
    with shared_platform.node.namespace.entered():
        yield shared_platform
        shared_platform.reset()
        if shared_platform.changes:
            shared_platform.reconfigure({})


@pytest.fixture
def sandboxes(platform):
    return platform.sandboxes()


@pytest.fixture
def docker(platform):
    return platform.daemon


def name(sandbox):
    return f"sandgate-{sandbox.id}"


def claim(volume, **options):
    return [Volume(name="data", pvc=PVC(claimName=volume, **options), mountPath="/data")]


def failure_to_start(node, config, host, *wrapper):
    node.configure({"runtime": {"type": "docker"}} | config)
    argv = [*wrapper, "env", f"DOCKER_HOST={host}", BINARY, "serve", "--config", node.config]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode != 0
    return done.stderr


def test_a_server_that_cannot_enforce_refuses_to_start_and_says_why(shared_platform, own_node):
    host, absent = shared_platform.daemon.host, f"unix://{own_node.directory}/none.sock"
    assert f"does not answer at {absent}" in failure_to_start(own_node, {}, absent)
    assert "must be on this machine" in failure_to_start(own_node, {}, "tcp://127.0.0.1:1")
    assert "--pid=host" in failure_to_start(own_node, {}, host, "unshare", "-pf", "--mount-proc")
    private_state = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"']
    assert "same path" in failure_to_start(own_node, {}, host, *private_state, own_node.state)
    assert "network_mode" in failure_to_start(own_node, {"docker": {"network_mode": "host"}}, host)
    unknown = {"secure_runtime": {"type": "kata", "docker_runtime": "kata"}}
    assert 'no runtime named "kata"' in failure_to_start(own_node, unknown, host)


def test_an_apparmor_profile_is_applied_or_refused_by_name(platform, sandboxes, own_node):
    config = {"docker": {"apparmor_profile": "docker-default"}}
    if "name=apparmor" in platform.daemon.get("/info")["SecurityOptions"]:
        platform.reconfigure(config)
        with platform.node.namespace.entered():
            assert "docker-default" in sandboxes.create().output("cat /proc/self/attr/current")
    else:
        assert "apparmor_profile" in failure_to_start(own_node, config, platform.daemon.host)


def test_the_built_in_image_is_refused_by_name(sandboxes):
    status, code, message = refusal(sandboxes, image="host")
    assert (status, code) == (400, "IMAGE_NOT_FOUND")
    assert "only on the local runtime" in message


def test_the_hardening_keys_are_honoured(platform, sandboxes, tmp_path):
    forbidden = {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}
    profile = tmp_path / "seccomp.json"
    profile.write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [forbidden]}))
    keys = {
        "drop_capabilities": ["CHOWN", "NET_RAW"],
        "no_new_privileges": False,
        "seccomp_profile": str(profile),
        "pids_limit": 77,
    }
    platform.reconfigure({"docker": keys})
    sandbox = sandboxes.create()
    status = sandbox.output("grep -E 'CapBnd|NoNew' /proc/self/status").split()
    assert status == ["CapBnd:", "00000000000404fa", "NoNewPrivs:", "0"]
    assert "not permitted" in sandbox.run("mkdir /new")[1]
    assert limits(sandbox)[2] == 77


def test_no_setuid_program_can_be_left_in_a_host_volume(platform, sandboxes):
    volumes = [Volume(name="v", host=Host(path=str(platform.shared)), mountPath="/host")]
    sandboxes.create(volumes=volumes).output("cd /host; touch f; ! chmod u+s f && chmod 750 f")
    assert (platform.shared / "f").stat().st_mode & 0o7777 == 0o750


def test_sandboxes_work_under_userns_remap(world, tmp_path, held):
    # The lab has mounts of its own, so the machine's files stay as they are.
    for name in ["subuid", "subgid"]:
        (tmp_path / name).write_text("nobody:500000:65536\nnogroup:500000:65536\n")
        sh("mount", "--bind", tmp_path / name, f"/etc/{name}")
    try:
        # The remapped root must be able to pass through every directory above Docker's.
        root = held(tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True))
        Path(root).chmod(0o711)
        remap = {"userns-remap": "nobody:nogroup", "data-root": root}
        platform = held(closing(Docker(world, **remap)))
    finally:
        sh("umount", "/etc/subuid", "/etc/subgid")
    held(platform.node.namespace.entered())
    platform.start()
    sandbox = platform.sandboxes().create(allow("example.com"), volumes=claim("data"))
    assert sandbox.output("cat /proc/self/uid_map").split() == ["0", "500000", "65536"]
    assert sandbox.fetch("https://example.com")["server"] == SITE
    sandbox.curl_fails(f"{OTHER}:{ECHO_PORT}")
    ours = "/etc/hosts /etc/ssl/certs /etc/ssl/certs/ca-certificates.crt /run"
    assert set(sandbox.output(f"touch /data/file {ours}; stat -c %u:%g {ours}").split()) == {"0:0"}
    user = platform.sandboxes().create(image=platform.registry.push("app", images.non_root()))
    assert user.output("stat -c %u /run/sandgate") == "1000"


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_named_runtime_joins_a_network_that_is_already_closed(
    platform, sandboxes, docker, origin, runtime
):
    platform.reconfigure({"secure_runtime": {"type": "gvisor", "docker_runtime": runtime}})
    before = platform.holdings()
    empty = platform.shared / runtime
    empty.mkdir()
    volumes = [Volume(name="v", host=Host(path=str(empty)), mountPath="/etc/pki")]
    sandbox = sandboxes.create(allow("example.com"), allow(origin.name), volumes=volumes)
    assert docker.get(f"/containers/{name(sandbox)}/json")["HostConfig"]["Runtime"] == runtime
    assert ("gVisor" in sandbox.run("dmesg")[1]) == (runtime == "runsc")
    assert sandbox.output("hostname") == sandbox.id
    assert list(empty.iterdir()) == []

    platform.restart(signal.SIGKILL)
    assert sandbox.fetch("https://example.com")["server"] == SITE
    sandbox.curl_fails(f"{OTHER}:{ECHO_PORT}")
    assert received(bind(sandbox, origin), origin).authorization == BEARER
    serve(sandbox, "hello")
    assert client().get(f"http://{GATEWAY}/{sandbox.id}/8000/").text == "hello"
    sandbox.output("echo hello >/kept")
    snapshot = platform.snapshot(sandbox)
    copy = sandboxes.create(snapshot_id=snapshot)
    assert copy.output("cat /kept") == "hello"
    with platform.manager() as manager:
        manager.delete_snapshot(snapshot)
    # As a later runsc does by default, which then keeps all changes in that file.
    copy.output("touch /.gvisor.filestore.0")
    with pytest.raises(AssertionError, match="--overlay2=none"):
        platform.snapshot(copy)
    for each in [sandbox, copy]:
        each.sdk.kill()
    assert platform.holdings() == before


@pytest.mark.parametrize(
    ("command", "reason", "words"),
    [("kill", "EXITED", "137"), ("rm --force", "REMOVED", ""), ("restart", "EXITED", "143")],
)
def test_a_container_that_is_ended_by_hand_shows_its_true_state(
    platform, sandboxes, docker, command, reason, words
):
    before, sandbox = platform.holdings(), sandboxes.create()
    # The server may remove the container before a restart has got to its second half.
    with suppress(RuntimeError):
        docker.cli(*command.split(), name(sandbox))
    status = ending(sandbox)
    assert (status.state, status.reason) == ("Failed", reason)
    assert words in status.message
    assert platform.holdings() == before


def test_a_container_that_is_paused_by_hand_shows_its_true_state(sandboxes, docker):
    sandbox = sandboxes.create()

    def becomes(state):
        eventually(lambda: sandbox.sdk.get_info().status.state == state)

    docker.cli("pause", name(sandbox))
    becomes("Paused")
    assert client().get(f"http://{GATEWAY}/{sandbox.id}/80/").json()["code"] == "SANDBOX_PAUSED"
    SandboxSync.resume(sandbox.id, sandbox.sdk.connection_config).pause()
    docker.cli("unpause", name(sandbox))
    becomes("Running")
    assert sandbox.output("echo alive") == "alive"


def test_one_that_is_removed_while_the_server_is_down_shows_it_too(platform, sandboxes, docker):
    sandbox = sandboxes.create()
    platform.node.stop()
    docker.cli("rm", "--force", name(sandbox))
    platform.start()
    assert sandbox.sdk.get_info().status.reason == "REMOVED"


def test_the_daemon_may_go_away_and_come_back(platform, sandboxes, docker):
    stopped = sandboxes.create()
    docker.stop()
    docker.settings["live-restore"] = True
    docker.start()
    assert ending(stopped).reason == "EXITED"

    survivor, casualty, later = (sandboxes.create(allow("example.com")) for _ in range(3))
    pid = platform.node.pid(casualty.id)
    docker.stop()
    try:
        assert refusal(sandboxes)[:2] == (503, "RUNTIME_UNAVAILABLE")
        assert survivor.fetch("https://example.com")["server"] == SITE
        os.kill(pid, signal.SIGKILL)
    finally:
        docker.start()
    assert ending(casualty).reason == "EXITED"
    docker.cli("kill", name(later))
    assert ending(later).reason == "EXITED"
    assert survivor.sdk.get_info().status.state == "Running"


def test_an_image_s_health_check_never_runs_and_its_volumes_go_with_it(platform, sandboxes, docker):
    changes = ["HEALTHCHECK --interval=10ms CMD touch /ran", "VOLUME /cache"]
    query = {"fromSrc": "-", "repo": "checked", "changes": changes[1:]}
    docker.api.post("/images/create", params=query, content=images.busybox().layers[0])
    base = docker.cli("create", "checked", "true")
    docker.cli("commit", "--change", changes[0], base, "checked")
    docker.cli("rm", "--volumes", base)
    assert docker.get("/images/checked/json")["Config"]["Healthcheck"]

    before, sandbox = platform.holdings(), sandboxes.create(image="checked")
    assert len(platform.holdings()["volumes"]) == len(before["volumes"]) + 1
    assert "Health" not in docker.get(f"/containers/{name(sandbox)}/json")["State"]
    assert sandbox.run("sleep 0.3; test -e /ran")[0] == 1
    sandbox.sdk.kill()
    assert platform.holdings() == before


@pytest.mark.parametrize("volume", ["/dev", "/link", "/link/pts", "/top"])
def test_an_image_s_volume_may_not_lead_to_a_reserved_path(platform, sandboxes, docker, volume):
    files = images.layer({"link": images.symlink("/dev"), "top": images.symlink("/")})
    query = {"fromSrc": "-", "repo": "declaring", "changes": [f"VOLUME {volume}"]}
    docker.api.post("/images/create", params=query, content=files)
    before = platform.holdings()
    _, code, message = refusal(sandboxes, image="declaring")
    assert (code, "reserved" in message) == ("INVALID_IMAGE", True), message
    assert platform.holdings() == before


def test_a_caller_s_private_image_has_no_other_name_until_the_operator_gives_one(
    platform, sandboxes, docker
):
    reference = platform.private_registry.push("own", images.busybox().plus({"mark": "own"}))
    login = SandboxImageAuth(username=USER, password=PASSWORD)
    sandboxes.create(image=SandboxImageSpec(reference, auth=login))
    image = docker.get(f"/images/{reference}/json")
    assert refusal(sandboxes, image=image["RepoDigests"][0])[1] == "IMAGE_ACCESS_DENIED"
    sandboxes.create(image=SandboxImageSpec(image["RepoDigests"][0], auth=login))
    for alias in [image["Id"], image["Id"][7:], image["Id"][7:19]]:
        assert refusal(sandboxes, image=alias)[1] == "IMAGE_NOT_FOUND"
    docker.cli("tag", reference, "for-all")
    assert sandboxes.create(image="for-all").output("cat /mark") == "own"


def test_a_mount_that_does_not_fit_the_image_is_refused(platform, sandboxes):
    source = platform.shared / "misfit"
    source.mkdir()
    (source / "execd").write_text("#!/bin/sh\nexec sleep 99\n")
    (source / "execd").chmod(0o755)

    def refused(files, target):
        image = platform.registry.push(f"misfit:{len(target)}", images.busybox().plus(files))
        volumes = [Volume(name="v", host=Host(path=str(source)), mountPath=target)]
        _, code, message = refusal(sandboxes, image=image, volumes=volumes)
        assert str(platform.node.directory) not in message
        return code

    before = platform.holdings()
    assert refused({}, "/bin/busybox") == "INVALID_VOLUME"
    assert refused({"opt": "a file"}, "/data") == "INVALID_IMAGE"
    assert refused({"a/b/c/d": images.symlink("/opt/sandgate")}, "/a/b/c/d") == "INVALID_VOLUME"
    assert platform.holdings() == before


def test_the_log_of_a_noisy_entrypoint_is_bounded(sandboxes, docker):
    script = f"yes $(seq -s- 200) | head -c {8 << 20}; touch /done; sleep 999"
    sandbox = sandboxes.create(entrypoint=["sh", "-c", script])
    sandbox.output("until [ -e /done ]; do sleep 0.05; done")
    log = Path(docker.get(f"/containers/{name(sandbox)}/json")["LogPath"])
    assert 0 < sum(part.stat().st_size for part in log.parent.glob("*.log*")) < 3 << 20


def test_only_a_plain_volume_of_someone_else_is_mounted_and_none_is_removed(
    sandboxes, docker, tmp_path
):
    docker.cli("volume", "create", "plain")
    options = ["-o", "type=none", "-o", "o=bind", "-o", f"device={tmp_path}"]
    docker.cli("volume", "create", *options, "bound")
    assert refusal(sandboxes, volumes=claim("bound"))[:2] == (400, "INVALID_VOLUME")

    sandbox = sandboxes.create(volumes=claim("plain", deleteOnSandboxTermination=True))
    sandbox.output("echo kept >/data/note")
    sandbox.sdk.kill()
    assert Path(docker.get("/volumes/plain")["Mountpoint"], "note").read_text() == "kept\n"


def test_what_belongs_to_a_stranger_or_to_another_sandgate_is_untouched(
    platform, sandboxes, docker, world
):
    ours = sandboxes.create(volumes=claim("first-only"))
    snapshot = platform.snapshot(ours)
    [image] = docker.get("/images/json", filters='{"reference": ["sandgate-snapshot"]}')
    assert ours.id not in json.dumps(image["Labels"])
    # A copy that is made by hand has every label of ours.
    copy = docker.cli("commit", name(ours))
    stranger = docker.cli("run", "--detach", "--entrypoint", "sleep", copy, "999")

    with closing(Node(world)) as second, second.namespace.entered():
        second.docker, second.defaults["runtime"] = docker, {"type": "docker"}
        try:
            second.configure({})
            second.start()
            theirs = Sandboxes(second, platform.image)
            assert "another Sandgate" in refusal(theirs, volumes=claim("first-only"))[2]
            for reference in [image["Id"], *image["RepoTags"]]:
                assert refusal(theirs, image=reference)[1] == "IMAGE_NOT_FOUND"
            neighbour = theirs.create()
            with platform.node.namespace.entered():
                platform.restart(signal.SIGKILL)
                assert ours.output("echo alive") == "alive"
                ours.sdk.kill()
            assert neighbour.output("echo alive") == "alive"
        finally:
            second.docker = None

    platform.restart()
    assert docker.get(f"/containers/{stranger}/json")["State"]["Running"]
    assert sandboxes.create(snapshot_id=snapshot).output("echo alive") == "alive"
    docker.cli("rm", "--force", stranger)


def test_a_container_logs_in_over_ssh_and_to_postgresql(platform, sshd, postgres, tmp_path):
    write_logins(tmp_path, sshd)
    (tmp_path / "policies").mkdir()
    (tmp_path / "policies/logins.toml").write_text(login_policy(tmp_path))
    platform.reconfigure({"egress": {"policy_dir": f"{tmp_path}/policies"}})
    sandbox = platform.sandboxes().create(default=None, extensions={"sandgate.policy": "logins"})
    assert_logs_in(sandbox, tmp_path)
