"""An image gets neither another tenant's credentials nor a head start on its filter."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.chart_values import ACME_KEY, GLOBEX_KEY
from harness.lab import images
from harness.lab.cluster import condition
from harness.lab.cluster_release import SANDBOXES
from harness.lab.registry import PASSWORD, USER
from harness.lab.world import ECHO_PORT, OTHER
from harness.manifests import Manifests
from harness.observe import capture
from harness.sandboxes import REQUEST
from harness.wait import eventually

IMPOSTOR = f"""#!/bin/sh
echo hello | nc -w 2 {OTHER} {ECHO_PORT} >/data/heard
touch /data/ran
"""


def test_an_image_that_one_tenant_pulled_is_of_no_use_to_another(platform, api):
    image = images.busybox().plus({"mark": "acme's"})
    tagged = platform.private_registry.push("trade-secret:1", image)
    by_digest = f"{tagged.removesuffix(':1')}@{images.digest(image.manifest)}"

    def create(key, **image):
        headers = {"OPEN-SANDBOX-API-KEY": key}
        return api.post("/sandboxes", json=REQUEST | {"image": image}, headers=headers)

    auth = {"username": USER, "password": PASSWORD}
    assert create(ACME_KEY, uri=tagged, auth=auth).is_success
    for reference in [tagged, by_digest]:
        assert create(GLOBEX_KEY, uri=reference).json().get("code") == "IMAGE_ACCESS_DENIED"
    assert create(GLOBEX_KEY, uri=images.digest(image.config)).is_error

    with Manifests(platform, "globex") as manifests:
        cached = manifests.template(image=tagged, imagePullPolicy="IfNotPresent")
        local = manifests.template(image=by_digest, imagePullPolicy="Never")
        batch, pool = (
            manifests.batch("job", template=cached),
            manifests.pool("warm", 1, template=local),
        )
        assert "auth" in batch.until(phase="Failed", allocated=0)["message"].lower()
        eventually(lambda: "Pull" in condition(pool.get(), "Ready").get("reason", ""), 60)


def test_the_kubelet_s_pull_error_goes_only_to_the_log(platform, node, api):
    missing, kubelet_s_words = f"{platform.registry.host}/missing:1", "failed to resolve reference"
    reply = api.post("/sandboxes", json=REQUEST | {"image": {"uri": missing}})
    assert reply.json()["code"] == "IMAGE_NOT_FOUND"
    assert kubelet_s_words not in reply.text
    assert kubelet_s_words in node.log.read_text()

    with Manifests(platform) as manifests:
        batch = manifests.batch("missing", template=manifests.template(image=missing))
        assert "no such image" in batch.until(phase="Failed")["message"]
        assert kubelet_s_words not in str(batch.get())


def test_a_registry_at_a_closed_address_must_be_listed(platform, api):
    listed = platform.registry.push("reachable:1", images.busybox())
    unlisted = listed.replace("127.0.0.1", "localhost")
    reply = api.post("/sandboxes", json=REQUEST | {"image": {"uri": unlisted}})
    assert (reply.status_code, reply.json()["code"]) == (502, "IMAGE_PULL_FAILED")
    assert "trusted_registries" in reply.text
    assert api.post("/sandboxes", json=REQUEST | {"image": {"uri": listed}}).is_success


@pytest.fixture
def unschedulable(cluster, node):
    """Pods wait until the function that this returns is called."""

    def mark(value):
        cluster.patch("nodes", "", node.worker.name, {"spec": {"unschedulable": value}})

    mark(True)
    eventually(lambda: cluster.get("nodes", name=node.worker.name)["spec"].get("taints"), 60)
    yield lambda: mark(False)
    mark(False)


def test_a_program_planted_in_execd_s_place_is_filtered(
    platform, cluster, node, api, unschedulable
):
    """The image leads one volume through a link in another, and so over execd's directory. A
    neighbour would have to race for that directory's name. This test reads it from the pod."""
    data, cover = platform.shared / "linked", platform.shared / "cover"
    data.mkdir()
    (data / "link").symlink_to("/dev")
    cover.mkdir()
    image = images.busybox().plus({"a/b/c": images.symlink("/data/link")})
    volumes = [
        {"name": source.name, "host": {"path": str(source)}, "mountPath": target}
        for source, target in [(data, "/data"), (cover, "/a/b/c")]
    ]
    request = REQUEST | {"volumes": volumes, "networkPolicy": {"defaultAction": "deny"}}
    request["image"] = {"uri": platform.registry.push("signpost", image)}

    def waiting():
        return [pod for pod in cluster.items("pods", SANDBOXES) if "nodeName" not in pod["spec"]]

    with capture(node) as reached, ThreadPoolExecutor() as pool:
        created = pool.submit(api.post, "/sandboxes", json=request)
        eventually(waiting, 60)
        program = waiting()[0]["spec"]["containers"][0]["command"][0]
        planted = cover / program.removeprefix("/dev/")
        planted.parent.mkdir()
        planted.write_text(IMPOSTOR)
        planted.chmod(0o755)
        unschedulable()
        assert created.result().is_error
    assert (data / "ran").exists()
    assert ((data / "heard").read_text(), OTHER in reached) == ("", False)
