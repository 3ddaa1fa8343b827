"""Sandgate in a container, from the shipped Dockerfile and compose file. The lab has no registry
with Rust or Debian, so the base is made of the machine's programs, and the binary is given."""

import re
from dataclasses import replace

import pytest
from opensandbox.models.sandboxes import PVC, Volume

from harness.lab import images
from harness.lab.network import sh
from harness.lab.node import BINARY
from harness.lab.world import ECHO_PORT, NAME_SERVER, OTHER, SITE
from harness.paths import REPOSITORY
from harness.platforms import toolbox, with_programs
from harness.sandboxes import Sandboxes, allow
from harness.sockets import echoes
from harness.vault import BEARER, bind, received
from harness.wait import eventually

DEPLOY = REPOSITORY / "control/deploy"


@pytest.fixture
def compose(own_node, world, tmp_path):
    docker = own_node.use_docker()
    sh("strip", "-o", f"{tmp_path}/sandgate", BINARY)
    binary = images.program((tmp_path / "sandgate").read_bytes())
    base = with_programs(images.busybox(), "/usr/sbin/nft", libraries_of=[BINARY])
    base = replace(base, env=["PATH=/usr/local/bin:/usr/sbin:/bin"])
    docker.load(base.docker_archive("base:lab"))
    docker.load(images.Image([images.layer({"sandgate": binary})]).docker_archive("binary:lab"))
    docker.load(toolbox().docker_archive("toolbox:lab"))
    arguments = ["--build-arg", "BASE=base:lab", "--build-arg", "BINARY=binary:lab"]
    docker.cli("build", *arguments, "-f", f"{DEPLOY}/Dockerfile", "-t", "sandgate", str(REPOSITORY))

    # As every mount is under systemd.
    home = tmp_path / "home"
    home.mkdir()
    sh("mount", "--bind", "--make-shared", str(home), str(home))
    (home / "ca.pem").write_bytes(world.ca_file.read_bytes())
    config = (DEPLOY / "sandgate.toml").read_text().replace("/var/lib/sandgate", str(home))
    config += f'[egress]\ndns_upstreams = ["{NAME_SERVER}"]\nextra_ca_files = ["{home}/ca.pem"]\n'
    own_node.config.write_text(config)
    env = [
        f"DOCKER_HOST={docker.host}",
        f"DOCKER_ROOT={docker.root}",
        f"DOCKER_SOCKET={docker.socket}",
        f"SANDGATE_CONFIG={own_node.config}",
        f"SANDGATE_DIR={home}",
    ]

    def compose(*words):
        return sh("env", *env, "docker-compose", "--file", f"{DEPLOY}/compose.yaml", *words)

    yield compose
    compose("down")
    sh("umount", "--lazy", str(home))


def test_it_serves_from_a_container_and_its_sandboxes_outlive_that(compose, own_node, origin):
    def up():
        compose("up", "--detach", "--no-build")
        eventually(lambda: re.search("API key|sandgate: |Error", compose("logs")), 30)
        key = re.search(r"API key +(\S+)", compose("logs"))
        assert key, compose("logs")
        own_node.key = key[1]

    up()
    volume = Volume(name="v", pvc=PVC(claimName="work"), mountPath="/work", subPath="part")
    sandboxes = Sandboxes(own_node, "toolbox:lab")
    sandbox = bind(sandboxes.create(allow(SITE), allow(origin.name), volumes=[volume]), origin)
    sandbox.output("echo kept >/work/note")
    assert (own_node.docker.root / "volumes/work/_data/part/note").read_text() == "kept\n"
    stream = sandbox.connect(SITE, ECHO_PORT)

    compose("down")
    assert echoes(stream)
    assert sandbox.is_refused(OTHER, ECHO_PORT)

    up()
    assert received(sandbox, origin).authorization == BEARER
    sandbox.sdk.kill()
    assert len(own_node.docker.holdings()["containers"]) == 1
