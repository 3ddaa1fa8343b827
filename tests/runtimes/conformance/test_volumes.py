"""Directories of the node, and named volumes."""

import secrets
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from opensandbox.exceptions import SandboxApiException
from opensandbox.models.sandboxes import PVC, Host, Volume

from harness.checks import refusal
from harness.lab.images import busybox, non_root, symlink


def host(path, at="/data", **options):
    return Volume(name=at.replace("/", "v"), host=Host(path=str(path)), mountPath=at, **options)


def claim(name, at="/data", pvc=None, **options):
    pvc = PVC(claimName=name, **(pvc or {}))
    return Volume(name=at.replace("/", "v"), pvc=pvc, mountPath=at, **options)


@pytest.fixture
def name():
    return f"volume-{secrets.token_hex(4)}"


@pytest.fixture
def directory(platform, name):
    (platform.shared / name).mkdir()
    return platform.shared / name


def test_a_host_volume_is_shared_with_the_node(sandboxes, directory):
    (directory / "part").mkdir()
    (directory / "part/note").write_text("from the node")
    volumes = [
        host(directory),
        host(directory, "/part", subPath="part", readOnly=True),
        host(directory / "part/note", "/etc/note", readOnly=True),
    ]
    sandbox = sandboxes.create(volumes=volumes)
    assert sandbox.output("cat /part/note") == sandbox.output("cat /etc/note") == "from the node"
    assert "Read-only" in sandbox.run("touch /part/new")[1]
    sandbox.output("echo from the sandbox >/data/reply")
    sandbox.sdk.kill()
    assert (directory / "reply").read_text() == "from the sandbox\n"
    assert (directory / "part/note").exists()


def test_a_host_volume_cannot_leave_the_allowed_paths(platform, api, directory, tmp_path):
    lookalike = platform.shared.with_name("shared-too")
    lookalike.mkdir()
    (directory / "absolute").symlink_to(tmp_path)
    (directory / "relative").symlink_to("../../shared-too")
    before = platform.holdings()
    # The SDK refuses some of these itself.
    for path, beneath in [
        (tmp_path, None),
        (lookalike, None),
        (f"{directory}/../../shared-too", None),
        (directory / "absolute", None),
        (directory / "relative/new", None),
        (directory, "../../shared-too"),
        (directory, str(tmp_path)),
        (directory, "absolute"),
        (directory, "relative/new"),
    ]:
        volume = {"name": "v", "host": {"path": str(path)}, "mountPath": "/data"}
        volume |= {"subPath": beneath} if beneath else {}
        request = {"image": {"uri": platform.image}, "entrypoint": ["sleep", "99"]}
        reply = api.post("/sandboxes", json=request | {"resourceLimits": {}, "volumes": [volume]})
        assert (reply.status_code, reply.json().get("code")) == (400, "INVALID_VOLUME"), volume
    assert platform.holdings() == before
    assert [*tmp_path.iterdir(), *lookalike.iterdir()] == []


def test_a_mount_over_the_trust_stores_is_neither_written_nor_passed_on(
    platform, sandboxes, directory
):
    (directory / "ca-certificates.crt").write_text("planted")
    image = platform.registry.push("unseen", busybox().plus({"mark": directory.name}))
    sandboxes.create(image=image, volumes=[host(directory, "/etc/ssl/certs")])
    assert [path.read_text() for path in directory.iterdir()] == ["planted"]
    bundle = sandboxes.create(image=image).output("cat /etc/ssl/certs/ca-certificates.crt")
    assert "BEGIN CERTIFICATE" in bundle
    assert "planted" not in bundle


def test_a_named_volume_starts_empty_is_shared_and_outlives_its_sandboxes(
    platform, sandboxes, name
):
    writer = sandboxes.create(volumes=[claim(name, "/home")])
    assert writer.output("ls -A /home") == ""
    writer.output("mkdir /home/part; echo kept >/home/part/note")
    writer.sdk.kill()
    platform.restart()

    existing = {"createIfNotExists": False, "deleteOnSandboxTermination": True}
    volumes = [
        claim(name, pvc=existing, readOnly=True),
        claim(name, "/part", subPath="part"),
        claim(name, "/new", subPath="made/now"),
    ]
    reader = sandboxes.create(volumes=volumes)
    assert "Read-only" in reader.run("touch /data/new")[1]
    assert (
        reader.output("cat /part/note; echo too >/new/note; cat /data/made/now/note") == "kept\ntoo"
    )
    reader.sdk.kill()
    # It was there before that sandbox, so it is not that sandbox's to delete.
    assert sandboxes.create(volumes=[claim(name)]).output("cat /data/part/note") == "kept"


def test_a_link_in_a_named_volume_is_no_way_out(sandboxes, name, tmp_path):
    planter = sandboxes.create(volumes=[claim(name)])
    planter.output(f"ln -s {tmp_path} /data/absolute; ln -s .. /data/up")
    for beneath in ["absolute", "absolute/new", "up"]:
        volumes = [claim(name, subPath=beneath)]
        assert refusal(sandboxes, volumes=volumes)[:2] == (400, "INVALID_VOLUME")
    assert list(tmp_path.iterdir()) == []


def test_a_volume_is_made_only_if_asked_and_can_go_with_its_sandbox(platform, sandboxes, name):
    must_exist = [claim(name, pvc={"createIfNotExists": False})]
    before = platform.holdings()
    status, _, message = refusal(sandboxes, volumes=must_exist)
    assert (status, name in message) == (400, True)

    temporary = claim(name, pvc={"deleteOnSandboxTermination": True}, subPath="part")
    sandbox = sandboxes.create(volumes=[temporary])
    sandbox.output("touch /data/note")
    assert platform.holdings() != before
    sandbox.sdk.kill()
    assert platform.holdings() == before
    assert refusal(sandboxes, volumes=must_exist)[0] == 400


def test_any_user_may_write_to_a_new_named_volume(platform, sandboxes, name):
    volumes = [claim(name), claim(name, "/part", subPath="part")]
    sandbox = sandboxes.create(image=platform.registry.push("writer", non_root()), volumes=volumes)
    assert sandbox.output("touch /data/note /part/note; stat -c %u /data/part/note") == "1000"


def test_a_mount_follows_an_image_s_links_but_not_to_a_reserved_path(
    platform, sandboxes, directory
):
    places = {"dev": "/dev", "sys": "../../../sys", "top": "/", "home": "/home"}
    places["execd"] = "/opt/sandgate"
    links = {f"to/the/far/{name}": symlink(place) for name, place in places.items()}
    image = platform.registry.push("signposts", busybox().plus(links))
    before = platform.holdings()
    for target in ["dev", "dev/pts", "sys", "top", "top/dev", "execd"]:
        volumes = [host(directory, f"/to/the/far/{target}")]
        assert refusal(sandboxes, image=image, volumes=volumes)[:2] == (400, "INVALID_VOLUME")
        assert list(directory.iterdir()) == [], target
    assert platform.holdings() == before

    sandbox = sandboxes.create(image=image, volumes=[host(directory, "/to/the/far/home/new")])
    sandbox.output("touch /home/new/note")
    assert (directory / "note").exists()


@pytest.mark.needs("own containers")
def test_a_mount_inside_another_follows_no_link_there(sandboxes, name, directory):
    planter = sandboxes.create(volumes=[claim(name)])
    planter.output("ln -s /dev /data/link")
    planter.sdk.kill()
    volumes = [claim(name), host(directory, "/data/link")]
    assert refusal(sandboxes, volumes=volumes)[:2] == (400, "INVALID_VOLUME")
    assert list(directory.iterdir()) == []
    sandboxes.create(volumes=[claim(name), host(directory, "/data/a/b")]).output(
        "touch /data/a/b/c"
    )
    assert (directory / "c").exists()


@pytest.mark.needs("own containers")
def test_nothing_is_mounted_where_another_sandbox_could_redirect_it(
    platform, sandboxes, name, directory
):
    writer = sandboxes.create(volumes=[claim(name, subPath="theirs")])
    inner = host(directory, "/data/theirs/in")
    exposed = [
        [claim(name), inner],
        [claim(name, readOnly=True), inner],
        [claim(name, subPath="theirs/below"), host(directory, "/data/in")],
        [claim(name, "/opt", subPath="theirs")],
    ]
    platform.restart()
    for volumes in exposed:
        status, code, message = refusal(sandboxes, volumes=volumes)
        assert (status, code) == (400, "INVALID_VOLUME")
        assert "another sandbox can write" in message

    # The writer cannot reach these mount points, and a reader can change nothing.
    sandboxes.create(volumes=[claim(name, readOnly=True)])
    sandboxes.create(volumes=[claim(name, subPath="ours"), host(directory, "/data/in")]).sdk.kill()
    sandboxes.create(volumes=[claim(name), host(directory, "/beside")]).sdk.kill()
    writer.sdk.kill()
    sandboxes.create(volumes=exposed[0]).output("touch /data/theirs/in/note")
    assert (directory / "note").exists()
    # A mount that is already in place cannot be redirected.
    sandboxes.create(volumes=[claim(name)])


@pytest.mark.needs("own containers")
def test_of_simultaneous_creates_that_could_redirect_each_other_one_succeeds(
    platform, sandboxes, name, directory
):
    def attempt(_):
        with platform.node.namespace.entered():
            try:
                sandboxes.create(volumes=[claim(name), host(directory, "/data/in")])
            except SandboxApiException as error:
                return error.status_code
        return "created"

    with ThreadPoolExecutor(3) as pool:
        assert Counter(pool.map(attempt, range(3))) == {"created": 1, 400: 2}


def test_a_mount_that_does_not_fit_the_image_is_refused(platform, sandboxes, directory):
    (directory / "file").touch()
    before = platform.holdings()
    for source, at in [("", "/bin/busybox"), ("", "/bin/busybox/in"), ("file", "/home")]:
        status, code, message = refusal(sandboxes, volumes=[host(directory / source, at)])
        assert (status, code) == (400, "INVALID_VOLUME"), message
        assert str(platform.node.directory) not in message
    assert platform.holdings() == before


def test_one_sandbox_s_mounts_do_not_shape_the_next(platform, sandboxes, directory):
    image = replace(busybox().plus({".wh.tmp": "", ".wh.home": "", "own": ""}), user="app")
    image = platform.registry.push("lacking", image)
    sandboxes.create(image=image, volumes=[host(directory, "/tmp"), host(directory, "/home/app")])
    modes = sandboxes.create(image=image).output("stat -c '%a %u' /tmp $HOME")
    assert modes.splitlines() == ["1777 0", "700 1000"]


def test_a_volume_at_opt_does_not_take_the_place_of_execd(sandboxes, directory):
    (directory / "note").write_text("mine")
    sandbox = sandboxes.create(volumes=[host(directory, "/opt")])
    assert sandbox.output("cat /proc/1/comm /opt/note") == "execd\nmine"
