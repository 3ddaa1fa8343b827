"""Pulls from registries that an API caller chose: where they may lead, how much they may send, and
whose images they may yield."""

import gzip
import json
import os
import re
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event

import pytest

from harness.cli import sandgate
from harness.lab import images
from harness.lab.images import Entry, Image, busybox, digest, layer
from harness.lab.network import sh
from harness.lab.node import API, Node
from harness.lab.registry import PASSWORD, USER
from harness.lab.world import LINK_LOCAL, OTHER, PRIVATE, SITE
from harness.mocks import connect_proxy
from harness.mocks.registry import MARK, ScriptedRegistry, answer, blob_path, challenge, redirect
from harness.sandboxes import REQUEST
from harness.sockets import client

MIB = 1 << 20
CLOSED = "private or internal address"
HOSTS = f"127.0.0.1 localhost\n{PRIVATE} private.example\n{SITE} example.com index.docker.io\n"
TENANTS = [{"name": name, "api_keys": [f"{name}-key"]} for name in ["acme", "zeta"]]
LIMITS = {"max_size": "16Mi", "max_files": 1000}


@pytest.fixture(scope="module", autouse=True)
def names(tmp_path_factory):
    """Pulls resolve with the C library. The lab's mounts are its own."""
    hosts = tmp_path_factory.mktemp("names") / "hosts"
    hosts.write_text(HOSTS)
    sh("mount", "--bind", str(hosts), "/etc/hosts")
    yield
    sh("umount", "/etc/hosts")


@pytest.fixture(scope="module", params=["local", "docker"])
def shared(request, world):
    with closing(Node(world)) as node:
        if request.param == "docker":
            node.use_docker()
        node.configure({"tenant": TENANTS})
        node.start()
        yield node


@pytest.fixture
def server(shared):
    with shared.namespace.entered():
        before = shared.config.read_text()
        yield shared
        if shared.config.read_text() != before:
            reconfigure(shared, {})


@pytest.fixture
def hostile(world):
    with ScriptedRegistry(world) as registry:
        yield registry


def reconfigure(node, changes):
    if node.server:
        node.stop()
    node.configure({"tenant": TENANTS} | changes)
    node.start()


def create(node, reference, tenant="acme", password=None):
    """The error, or None for a sandbox, which is deleted again. With no tenant, as the operator."""
    key = f"{tenant}-key" if tenant else node.key
    auth = {"auth": {"username": USER, "password": password}} if password else {}
    with client(base_url=f"http://{API}/v1", headers={"OPEN-SANDBOX-API-KEY": key}) as api:
        body = REQUEST | {"image": {"uri": reference} | auth}
        reply = api.post("/sandboxes", json=body, timeout=120)
        if reply.is_error:
            return "{code}: {message}".format(**reply.json())
        api.delete(f"/sandboxes/{reply.json()['id']}", timeout=60).raise_for_status()
    return None


def unique():
    return busybox().plus({"mark": os.urandom(16).hex()})


def kept(node):
    if node.docker:
        return sorted(image["Id"] for image in node.docker.get("/images/json", all="1"))
    return sorted(node.state.glob("images/*/*"))


def with_layer_fields(image, **fields):
    manifest = json.loads(image.manifest)
    manifest["layers"][-1] |= fields
    return json.dumps(manifest).encode()


def hops(image):
    """Each path of the repository `app` that a pull asks for."""
    blobs = [blob_path("app", blob) for blob in [image.config, image.compressed[-1]]]
    return ["/v2/", "/v2/app/manifests/latest", *blobs]


@pytest.mark.parametrize("tenant", ["acme", None])
def test_no_hop_of_a_pull_reaches_a_closed_address(world, server, hostile, tenant):
    with ExitStack() as stack:

        def listen(address, namespace=None):
            registry = ScriptedRegistry(world, address, namespace=namespace, tls=False)
            return stack.enter_context(registry)

        loopback, lan = listen("127.0.0.1", server.namespace), listen(PRIVATE)
        closed = [loopback, lan, listen(LINK_LOCAL), listen(server.address, server.namespace)]
        hosts = [it.host for it in closed]
        hosts += [lan.host.replace(PRIVATE, "private.example")]
        hosts += [loopback.host.replace("127.0.0.1", it) for it in ["localhost", "0x7f.1"]]
        for host in hosts:
            assert CLOSED in create(server, f"{host}/app", tenant), host

        image, before = unique(), kept(server)
        reference = hostile.offer("app", image)
        honest = dict(hostile.routes)
        hosts += [loopback.host.replace("127.0.0.1", "[::ffff:127.0.0.1]")]
        tricks = [{hops(image)[1]: redirect(f"http://{host}/{MARK}")} for host in hosts]
        tricks += [{path: redirect(f"{lan.url}/{MARK}")} for path in hops(image)]
        tricks += [{"/v2/": challenge(f"{loopback.url}/{MARK}")}]
        tricks += [{"/v2/": challenge(f"{hostile.url}/token"), "/token": redirect(lan.url)}]
        for trick in tricks:
            hostile.routes = honest | trick
            error = create(server, reference, tenant)
            assert CLOSED in error and MARK not in error, trick

        hostile.offer("foreign", image, with_layer_fields(image, urls=[lan.url]))
        hostile.routes |= {"/v2/": answer(b"")}
        hostile.routes[blob_path("foreign", image.compressed[-1])] = answer(b"", status=404)
        assert "INVALID_IMAGE" in create(server, f"{hostile.host}/foreign", tenant)
        assert ([it.connections for it in closed], kept(server)) == ([0] * 4, before)


def test_a_public_hop_is_followed_without_the_callers_credentials(world, server, hostile):
    image = unique()
    reference = hostile.offer("app", image)
    with ScriptedRegistry(world, OTHER) as storage:
        storage.offer("app", image)
        moved = blob_path("app", image.compressed[-1])
        hostile.routes |= {
            "/v2/": challenge(f"{hostile.url}/token"),
            "/token": answer(b'{"access_token": "opaque"}'),
            moved: redirect(storage.url + moved),
        }
        assert create(server, reference, password=PASSWORD) is None
        assert {it.authorization for it in hostile.requests if it.target == moved} == {
            "Bearer opaque"
        }
        assert {request.authorization for request in storage.requests} == {""}


def test_a_listed_registry_may_be_at_and_lead_to_closed_addresses(world, server):
    with (
        ScriptedRegistry(world, namespace=server.namespace, address="127.0.0.1", tls=False) as near,
        ScriptedRegistry(world, PRIVATE, tls=False) as storage,
    ):
        for key in ["trusted_registries", "insecure_registries"]:
            image = unique()
            reference, moved = near.offer(key, image), blob_path(key, image.compressed[-1])
            storage.offer(key, image)
            near.routes[moved] = redirect(storage.url + moved)
            reconfigure(server, {"images": {key: [near.host]}})
            assert create(server, reference) is None
            assert CLOSED in create(server, f"{storage.host}/{key}")


def test_a_proxy_is_asked_only_for_addresses_that_were_judged(
    world, own_node, hostile, tmp_path, monkeypatch
):
    with (
        connect_proxy.ConnectProxy(world, tmp_path) as proxy,
        ScriptedRegistry(world, PRIVATE) as lan,
    ):
        login = f"{connect_proxy.USERNAME}:{connect_proxy.PASSWORD}"
        url = f"http://{login}@{connect_proxy.ADDRESS}:{connect_proxy.PORT}"
        with monkeypatch.context() as patch:
            for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
                patch.delenv(name)
            patch.setenv("HTTPS_PROXY", url)
            patch.setenv("HTTP_PROXY", url)
            listed = hostile.host.replace(SITE, "allowed.example")
            plain = hostile.host.replace(SITE, "shared.example").partition(":")[0]
            own_node.configure(
                {"images": {"trusted_registries": [listed], "insecure_registries": [plain]}}
            )
            own_node.start()

        by_name = hostile.offer("app", unique()).replace(SITE, "example.com")
        assert create(own_node, by_name, None) is None
        assert set(proxy.requests) == {f"CONNECT {hostile.host}"}

        for target in [lan.url, lan.url.replace(PRIVATE, "private.example"), f"http://{lan.host}"]:
            hostile.routes["/v2/led/manifests/latest"] = redirect(target)
            assert CLOSED in create(own_node, f"{hostile.host}/led", None)
        assert (set(proxy.requests), lan.connections) == ({f"CONNECT {hostile.host}"}, 0)

        # Only the proxy can resolve these.
        assert create(own_node, f"{listed}/app", None) is None
        assert f"CONNECT {listed}" in proxy.requests
        with ScriptedRegistry(world, tls=False) as insecure:
            reference = insecure.offer("app", unique()).replace(SITE, plain)
            assert create(own_node, reference, None) is None
        assert f"GET http://{reference.removesuffix('/app')}/v2/" in proxy.requests


@pytest.mark.parametrize("listed", [False, True])
def test_no_error_quotes_a_reply(server, hostile, listed):
    if listed:
        reconfigure(server, {"images": {"trusted_registries": [hostile.host]}})
    image = unique()
    reference, honest = hostile.offer("app", image), dict(hostile.routes)
    manifest, kind = hops(image)[1], {"Content-Type": f"{images.OCI}.manifest.v1+json"}
    envelope = json.dumps({"errors": [{"code": "DENIED", "message": MARK}]}).encode()
    entry = {"digest": digest(b""), "size": 1, "platform": {"os": MARK, "architecture": MARK}}
    documents = [MARK, {"layers": MARK}, {"config": {"digest": MARK}}, {"manifests": [entry]}]
    tricks = [{manifest: answer(json.dumps(it).encode(), kind)} for it in documents]
    tricks += [
        {manifest: answer(envelope, {"Content-Type": "application/json"}, 403)},
        {manifest: answer(MARK.encode(), status=400)},
        {manifest: redirect(f"{MARK}://a")},
        {manifest: lambda exchange: exchange.wfile.write(f"{MARK}\r\n\r\n".encode())},
        {"/v2/": challenge(f"{hostile.url}/token"), "/token": answer(f'"{MARK}"'.encode())},
    ]
    for trick in tricks:
        hostile.routes = honest | trick
        error = create(server, reference, None)
        assert error and MARK not in error, trick
    hostile.routes = honest
    junk = hostile.offer("junk", Image([MARK.encode() * 300]))
    assert MARK not in create(server, junk, None)


def peak_memory(node):
    status = Path(f"/proc/{node.server.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


@pytest.mark.parametrize("framing", ["Content-Length", "Transfer-Encoding"])
def test_an_oversized_reply_is_refused_unread(server, hostile, framing):
    sent = []

    def flood(status):
        def send(exchange):
            chunked = framing == "Transfer-Encoding"
            exchange.head(status, {framing: "chunked" if chunked else 200 * MIB})
            piece = b"%x\r\n%s\r\n" % (MIB, b" " * MIB) if chunked else b" " * MIB
            for _ in range(200):
                exchange.wfile.write(piece)
                sent.append(MIB)
            exchange.hang_up()

        return send

    image = unique()
    reference, honest = hostile.offer("app", image), dict(hostile.routes)
    _, manifest, config, _ = hops(image)
    indexed = {manifest: answer(Image.index(image))}
    token = {"/v2/": challenge(f"{hostile.url}/token")}
    before, peak = kept(server), peak_memory(server)
    for trick, cause in [
        ({manifest: flood(200)}, "manifest is larger than the limit of 4 MiB"),
        (indexed | {f"/v2/app/manifests/{digest(image.manifest)}": flood(200)}, "limit of 4 MiB"),
        ({config: flood(200)}, "configuration: it is larger than the limit of 4 MiB"),
        (token | {"/token": flood(200)}, "token is larger than the limit of 1 MiB"),
        (token | {"/token": flood(401)}, "wants credentials"),
        ({manifest: flood(500)}, "answered 500"),
        ({config: flood(404)}, "does not have it"),
        ({manifest: redirect(manifest)}, "limit of 10 times"),
    ]:
        hostile.routes = honest | trick
        sent.clear()
        assert cause in create(server, reference)
        assert sum(sent) < 50 * MIB, cause
    assert (kept(server), peak_memory(server) - peak < 64 * MIB) == (before, True)


def sparse(directory):
    with (directory / "holes").open("wb") as file:
        file.truncate(64 * MIB)
    sh("tar", "-cSf", f"{directory}/tar", "--format=gnu", "-C", str(directory), "holes")
    return (directory / "tar").read_bytes()


def bombs(directory):
    """Small when compressed, and each past one of `LIMITS`."""
    too_large, too_many = "limit of 16 MiB", "more files than the limit of 1000"
    return [
        ([layer({"zeros": bytes(17 * MIB)})], too_large),
        ([layer({name: bytes(6 * MIB)}) for name in "abc"], too_large),
        ([layer({"a": ""}) + bytes(17 * MIB)], too_large),
        ([sparse(directory)], too_large),
        ([layer({str(number): "" for number in range(1001)})], too_many),
    ]


def test_an_image_that_unpacks_past_a_limit_is_refused_and_leaves_nothing(
    server, hostile, tmp_path
):
    reconfigure(server, {"images": LIMITS})
    before = kept(server)
    for layers, cause in bombs(tmp_path):
        error = create(server, hostile.offer("bomb", Image(layers)))
        assert error.startswith("INVALID_IMAGE") and cause in error, error
        assert kept(server) == before
    assert create(server, hostile.offer("fits", unique())) is None


def test_a_size_that_is_only_declared_is_refused_by_default(server, hostile):
    header = tarfile.TarInfo("huge")
    header.size = 1 << 40
    image = unique()
    for reference in [
        hostile.offer("file", Image([header.tobuf(tarfile.GNU_FORMAT) + bytes(MIB)])),
        hostile.offer("blob", image, with_layer_fields(image, size=1 << 40)),
    ]:
        assert "limit of 32768 MiB" in create(server, reference)


def test_an_archive_is_held_to_the_same_limits(own_node, tmp_path):
    def refusal(archive):
        (tmp_path / "archive").write_bytes(gzip.compress(archive, 1))
        done = sandgate("image", "load", "--config", own_node.config, tmp_path / "archive")
        assert (done.returncode, kept(own_node)) == (1, [])
        return done.stderr

    # A directory's attributes wait in memory for the end of its layer, and may be repeated.
    heavy = Entry(kind=tarfile.DIRTYPE, xattrs={"user.a": b"a" * 1_000_000})
    entry = layer({"d": heavy}).rstrip(b"\0")
    entry += bytes(-len(entry) % 512)
    assert "limit of 128 MiB" in refusal(Image([entry * 140]).oci_archive("a:1"))

    own_node.configure({"images": LIMITS})
    implied = [layer({f"{name}/{'d/' * 600}file": "" for name in "ab"})], "more files"
    for layers, cause in [*bombs(tmp_path), implied]:
        assert cause in refusal(Image(layers).oci_archive("a:1"))
    assert "limit of 16 MiB" in refusal(layer({"padding": bytes(17 * MIB)}))
    assert "limit of 4 MiB" in refusal(layer({"manifest.json": b" " * (5 * MIB)}))
    listed = [{"Config": "c", "RepoTags": ["a:1"] * 1025, "Layers": []}]
    assert "limit of 1024" in refusal(layer({"manifest.json": json.dumps(listed)}))


def test_a_tenant_gains_nothing_by_the_digests_of_anothers_image(server, hostile, private):
    image = unique()
    reference = private.push("acme/app", image)
    assert create(server, reference, password=PASSWORD) is None
    pinned = f"{reference.removesuffix(':latest')}@{digest(image.manifest)}"
    for name in [reference, pinned]:
        assert "IMAGE_ACCESS_DENIED" in create(server, name, "zeta")
    assert create(server, digest(image.config), "zeta")

    # The thief's registry has the digests, and not the bytes.
    on_top = image.plus({"own": ""})
    for name, claimed, lacking in [
        ("whole", image, [image.config, image.compressed[-1]]),
        ("layer", on_top, [image.compressed[-1]]),
    ]:
        stolen = hostile.offer(name, claimed)
        hostile.routes |= {blob_path(name, blob): answer(b"", status=404) for blob in lacking}
        assert "does not have it" in (create(server, stolen, "zeta") or "it ran")
    assert create(server, pinned, password=PASSWORD) is None

    # Go reads keys in any case and takes the last, so Docker sees another image in this manifest.
    decoy = unique()
    theirs = {key.title(): json.loads(image.manifest)[key] for key in ["config", "layers"]}
    manifest = json.dumps(json.loads(decoy.manifest) | theirs).encode()
    error = create(server, hostile.offer("two-faced", decoy, manifest), "zeta")
    assert ("another image" in error) if server.docker else (error is None)


@pytest.mark.parametrize("shared", ["docker"], indirect=True)
def test_a_tenant_gets_only_the_daemons_images_that_are_shared(server, hostile):
    built = {name: f"{hostile.host}/{name}" for name in ["own:1", "base:1", "tool:1", "tool:2"]}
    image = unique()
    for reference in built.values():
        server.docker.load(image.docker_archive(reference))
    hostile.routes = {
        f"/v2/{name.replace(':', '/manifests/')}": answer(b"", status=404) for name in built
    }
    assert create(server, built["own:1"], None) is None
    for name in [*built.values(), digest(image.config), digest(image.config)[7:19]]:
        assert create(server, name), name

    shared_images = [f"{hostile.host}/base", built["tool:1"]]
    reconfigure(server, {"docker": {"shared_images": shared_images}})
    usable = [name for name, reference in built.items() if not create(server, reference)]
    assert usable == ["base:1", "tool:1"]

    # A registry's image of the same name is the tenant's to use, and replaces nothing.
    theirs = replace(unique(), env=["PATH=/bin"])
    hostile.offer("own", theirs)
    hostile.routes["/v2/own/manifests/1"] = hostile.routes["/v2/own/manifests/latest"]
    assert create(server, built["own:1"]) is None
    assert server.docker.get(f"/images/{built['own:1']}/json")["Id"] == digest(image.config)


def test_a_public_image_is_pulled_once_for_all_tenants(server, hostile):
    reference = hostile.offer("public", unique())
    assert create(server, reference) is None
    hostile.requests.clear()
    assert (create(server, reference, "zeta"), hostile.requests) == (None, [])


@contextmanager
def stalled_pull(node, registry, path, *arguments, **options):
    """A create whose request for `path` is not answered until the block ends."""
    reached, released, serve = Event(), Event(), registry.routes[path]

    def stall(exchange):
        reached.set()
        released.wait(50)
        serve(exchange)

    def pull():
        with node.namespace.entered():
            return create(node, *arguments, **options)

    registry.routes[path] = stall
    with ThreadPoolExecutor() as pool:
        pulling = pool.submit(pull)
        try:
            assert reached.wait(30)
            yield pulling
        finally:
            released.set()


def test_a_slow_registry_holds_up_no_other_pull_of_the_same_layer(world, server, hostile):
    image = unique()
    slow = hostile.offer("slow", image)
    layer_path = blob_path("slow", image.compressed[-1])
    with ScriptedRegistry(world) as other, stalled_pull(server, hostile, layer_path, slow) as first:
        started = time.monotonic()
        assert create(server, other.offer("quick", image), "zeta") is None
        assert time.monotonic() - started < 40
    assert first.result() is None


@pytest.mark.parametrize("shared", ["docker"], indirect=True)
def test_a_tenants_credentials_take_no_image_from_the_operator(server, private):
    image = unique()
    reference = private.push("corp/app", image)
    server.docker.load(image.docker_archive(reference))
    assert create(server, reference, None) is None
    assert create(server, reference, password=PASSWORD) is None
    assert create(server, reference, None) is None
    assert "IMAGE_ACCESS_DENIED" in create(server, reference, "zeta")


@pytest.mark.parametrize("shared", ["docker"], indirect=True)
def test_a_tenants_slow_pull_leaves_the_daemons_other_tags_usable(server, hostile):
    local = f"{hostile.host}/busy:1"
    server.docker.load(unique().docker_archive(local))
    hostile.routes["/v2/busy/manifests/1"] = answer(b"", status=404)
    # Sandgate asks for the tag in its preflight, and only the daemon asks for the digest.
    first, second = unique(), unique()
    for image, version in [(first, "latest"), (second, digest(second.manifest))]:
        reference, path = hostile.offer("busy", image), f"/v2/busy/manifests/{version}"
        with stalled_pull(server, hostile, path, reference, password="junk") as pulling:
            assert create(server, local, None) is None
        assert pulling.result() is None
