"""Images of every kind, and those that cannot be had."""

from dataclasses import replace

import pytest
from opensandbox.models.sandboxes import SandboxImageAuth, SandboxImageSpec

from harness.checks import ending, refusal, serve
from harness.lab import images
from harness.lab.node import GATEWAY
from harness.lab.registry import PASSWORD, USER
from harness.platforms import toolbox
from harness.sandboxes import REQUEST, allow
from harness.sockets import client
from harness.vault import BEARER, bind, received

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def test_an_image_with_no_shell_runs_its_entrypoint_and_takes_files(platform, sandboxes):
    image = platform.registry.push("no-shell", images.no_shell())
    sandbox = sandboxes.create(image=image, entrypoint=["/hello", "stay"])
    sandbox.sdk.files.write_file("/data/note", "kept")
    assert sandbox.sdk.files.read_file("/data/note") == "kept"
    assert "BEGIN CERTIFICATE" in sandbox.sdk.files.read_file(BUNDLE)
    assert "tail" in refusal(sandboxes, image=image)[2]

    brief = sandboxes.create(image=image, entrypoint=["/hello"], skip_health_check=True)
    assert ending(brief).state == "Terminated"


def test_an_image_may_be_named_by_its_digest(platform, sandboxes):
    image = images.busybox().plus({"mark": "pinned"})
    repository = platform.registry.push("pinned", image).removesuffix(":latest")
    sandbox = sandboxes.create(image=f"{repository}@{images.digest(image.manifest)}")
    assert sandbox.output("cat /mark") == "pinned"
    assert refusal(sandboxes, image=f"{repository}@{images.digest(b'')}")[1] == "IMAGE_NOT_FOUND"


def test_an_image_with_musl_runs(platform, sandboxes):
    sandbox = sandboxes.create(image=platform.registry.push("musl", images.musl()))
    assert sandbox.output("/hello") == "hello"


def test_an_image_s_user_is_kept_and_trusts_the_proxy(platform, sandboxes, origin):
    image = replace(toolbox(), user="app", working_dir="/home/app")
    sandbox = sandboxes.create(allow(origin.name), image=platform.registry.push("app", image))
    assert sandbox.output("id -u; id -G; pwd; echo $HOME").splitlines() == [
        "1000",
        "1000 2000",
        "/home/app",
        "/home/app",
    ]
    assert sandbox.output("grep CapEff /proc/self/status").split()[1] == "0" * 16
    assert sandbox.run("touch /etc/mine")[0] == 1
    sandbox.sdk.files.write_file("/home/app/note", "mine")
    assert sandbox.output("stat -c %u note") == "1000"
    assert received(bind(sandbox, origin), origin).authorization == BEARER


def test_what_an_image_lacks_is_provided(platform, sandboxes):
    image = replace(images.busybox().plus({".wh.tmp": "", ".wh.home": ""}), user="app")
    sandbox = sandboxes.create(image=platform.registry.push("bare", image))
    assert sandbox.output("stat -c '%a %u' /tmp $HOME").splitlines() == ["1777 0", "700 1000"]
    sandbox.output("echo KEPT=yes >>$EXECD_ENVS")
    assert sandbox.output("echo $KEPT") == "yes"


def test_any_user_may_listen_on_a_low_port_as_images_expect(platform, sandboxes):
    sandbox = sandboxes.create(image=platform.registry.push("non-root", images.non_root()))
    serve(sandbox, "hello", 80)
    assert client().get(f"http://{GATEWAY}/{sandbox.id}/80/").text == "hello"
    assert sandbox.output("cat /proc/sys/net/ipv4/ping_group_range").split() == ["0", "2147483647"]


def test_the_image_s_own_command_never_runs(platform, sandboxes):
    image = replace(images.busybox(), entrypoint=["touch", "/ran"], cmd=["/ran-too"])
    sandbox = sandboxes.create(image=platform.registry.push("eager", image))
    assert sandbox.run("ls /ran*")[0] == 1


def test_an_image_s_links_never_lead_onto_the_node(platform, sandboxes, tmp_path):
    (tmp_path / "certs").mkdir()
    (tmp_path / "certs/ca-certificates.crt").write_text("the node's own")
    (tmp_path / "hosts").write_text("the node's own")
    links = {
        "etc": images.directory(),
        "etc/ssl": images.symlink(str(tmp_path)),
        "etc/pki": images.symlink(f"../../../../../../../../../..{tmp_path}"),
        "etc/hosts": images.symlink(f"{tmp_path}/hosts"),
    }
    sandbox = sandboxes.create(image=platform.registry.push("links", images.busybox().plus(links)))
    seen = sandbox.output(f"cat {BUNDLE} /etc/hosts")
    assert "BEGIN CERTIFICATE" in seen
    assert "the node's own" not in seen
    left = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert left == ["the node's own"] * 2


def test_no_layer_writes_onto_the_node(platform, api, tmp_path):
    """The local runtime refuses these. Docker keeps some inside the image."""
    climbing = {f"{'../' * 20}{tmp_path}/climbed": "written"}
    linked = {"link": images.symlink(str(tmp_path)), "link/followed": "written"}
    for number, files in enumerate([climbing, linked]):
        image = platform.registry.push(f"escaping:{number}", images.busybox().plus(files))
        reply = api.post("/sandboxes", json=REQUEST | {"image": {"uri": image}})
        assert reply.is_success or reply.json()["code"] == "INVALID_IMAGE"
    assert list(tmp_path.iterdir()) == []


def test_a_private_image_needs_the_right_credentials(platform, sandboxes, node):
    reference = platform.private_registry.push("private", images.busybox().plus({"mark": "mine"}))

    def spec(password):
        return SandboxImageSpec(reference, auth=SandboxImageAuth(username=USER, password=password))

    before = platform.holdings()
    for image in [reference, spec("not the password")]:
        status, code, message = refusal(sandboxes, image=image)
        assert (status, code) == (400, "IMAGE_ACCESS_DENIED")
        assert "not the password" not in message
    assert platform.holdings() == before
    assert sandboxes.create(image=spec(PASSWORD)).output("cat /mark") == "mine"
    assert PASSWORD not in node.log.read_text()

    # That it is on the node now makes it nobody else's.
    platform.restart()
    for image in [reference, reference.removesuffix(":latest"), spec("not the password")]:
        assert refusal(sandboxes, image=image)[:2] == (400, "IMAGE_ACCESS_DENIED")
    assert sandboxes.create(image=spec(PASSWORD)).output("cat /mark") == "mine"


def corrupt(registry):
    image = images.busybox().plus({"mark": "as built"})
    reference = registry.push("corrupt", image)
    blob = image.compressed[-1]
    registry.stored(blob).write_bytes(blob[:-12] + bytes(12))
    return reference


def pushed(name, **changes):
    return lambda registry: registry.push(name, replace(images.busybox(), **changes))


BAD = {
    "unknown name": (lambda registry: f"{registry.host}/nothing:1", 400, "IMAGE_NOT_FOUND"),
    "unknown tag": (lambda registry: f"{registry.host}/toolbox:denied", 400, "IMAGE_NOT_FOUND"),
    "no reference": (lambda _: "../containers/x?y", 400, "IMAGE_NOT_FOUND"),
    "no registry": (lambda _: "127.0.0.1:1/toolbox", 502, "IMAGE_PULL_FAILED"),
    "corrupt layer": (corrupt, 400, "INVALID_IMAGE"),
    "other platform": (pushed("foreign", architecture="s390x"), 400, "INVALID_IMAGE"),
    "unknown user": (pushed("stranger", user="stranger"), 400, "INVALID_IMAGE"),
}


# containerd runs an image of one platform whichever that is.
MARKS = {"other platform": pytest.mark.needs("own containers")}


@pytest.mark.parametrize("case", [pytest.param(case, marks=MARKS.get(case, ())) for case in BAD])
def test_a_bad_image_gets_a_clear_error_and_leaves_nothing(platform, sandboxes, case):
    make, *expected = BAD[case]
    before = platform.holdings()
    *answer, message = refusal(sandboxes, image=make(platform.registry))
    assert answer == expected, message
    assert platform.holdings() == before
