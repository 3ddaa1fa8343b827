"""Signed links: what they open, and what ends them."""

import re
import time

import pytest
from websockets.exceptions import ConnectionClosed

from harness.gateway import FORMS, Route, seen_by, serve_website
from harness.sandboxes import Sandboxes
from harness.wait import eventually

OLD_KEY, NEW_KEY = "the key of last year", "the key of this year"


def refusal(route):
    reply = route.get()
    return reply.status_code, reply.json().get("code")


def restart(node, **gateway):
    node.stop()
    node.configure({"gateway": gateway})
    node.start()


@pytest.mark.parametrize("form", FORMS)
def test_a_link_opens_a_port_that_wants_a_token_and_the_service_never_sees_it(pair, form):
    link = Route.signed(pair[0], form)
    assert Route(Route.of(pair[0], "path").url).get().status_code == 401
    reply = link.get("a?b=c", {"Referer": link.url})
    assert (reply.json()["path"], reply.headers["referrer-policy"]) == ("/a?b=c", "no-referrer")
    with link.websocket(origin=link.url[: link.url.index("/", 8)]) as peer:
        peer.send("hello")
        assert peer.recv(10) == "hello"
    assert "GET /a?b=c" in seen_by(pair[0])
    assert link.signature not in seen_by(pair[0])


@pytest.mark.parametrize("form", FORMS)
def test_a_link_that_is_moved_or_altered_gets_a_401(pair, form):
    sandbox, neighbour = pair
    link, joint = Route.signed(sandbox, form), "/" if form == "path" else "-"
    expiry, signature = link.proof
    assert link.get().status_code == 200
    for old, new in [
        (sandbox.id, neighbour.id),
        (f"{joint}8000{joint}", f"{joint}8001{joint}"),
        (f"{joint}8000{joint}", f"{joint}44772{joint}"),
        (f"{joint}{expiry}{joint}", f"{joint}z{expiry[1:]}{joint}"),
        (signature, signature[:9] + ("b" if signature[9] == "a" else "a") + signature[10:]),
    ]:
        assert refusal(link.replace(old, new)) == (401, "INVALID_LINK"), new


def test_an_expired_link_gets_a_401_but_its_open_stream_goes_on(pair):
    expires = int(time.time()) + 5
    links = [Route.of(pair[0], form, expires=expires) for form in FORMS]
    with links[0].websocket() as peer:
        for link in links:
            eventually(lambda link=link: refusal(link) == (401, "LINK_EXPIRED"))
        peer.send("still here")
        assert peer.recv(10) == "still here"


def test_keys_rotate_across_restarts(own_node):
    own_node.configure({"gateway": {"signing_keys": [OLD_KEY]}})
    own_node.start()
    sandbox = serve_website(Sandboxes(own_node).create(secure_access=True))
    old = Route.signed(sandbox, "host")

    restart(own_node, signing_keys=[NEW_KEY, OLD_KEY])
    new = Route.signed(sandbox, "host")
    assert [old.get().status_code, new.get().status_code] == [200, 200]

    restart(own_node, signing_keys=[NEW_KEY])
    assert [old.get().status_code, new.get().status_code] == [401, 200]


def test_revoking_ends_a_sandboxs_links_and_their_streams_for_good(own_node):
    own_node.start()
    sandbox, neighbour = [
        serve_website(Sandboxes(own_node).create(secure_access=True)) for _ in range(2)
    ]
    link, token = Route.signed(sandbox, "path"), Route.of(sandbox, "path")
    neighbours = Route.signed(neighbour, "path")
    with link.websocket() as by_link, token.websocket() as by_token, own_node.api() as api:
        assert api.delete(f"/sandboxes/{sandbox.id}/links").status_code == 204
        with pytest.raises(ConnectionClosed):
            by_link.recv(10)
        by_token.send("still here")
        assert by_token.recv(10) == "still here"
    later = Route.signed(sandbox, "path")

    routes = [link, later, token, neighbours]
    assert [route.get().status_code for route in routes] == [401, 200, 200, 200]
    restart(own_node)
    assert [route.get().status_code for route in routes] == [401, 200, 200, 200]


def test_no_link_is_in_the_log_or_the_flows_at_any_level(own_node, monkeypatch):
    monkeypatch.setenv("SANDGATE_LOG", "trace")
    own_node.start()
    sandbox = serve_website(Sandboxes(own_node).create(secure_access=True))
    signatures = set()
    for form in FORMS:
        link, unheard = Route.signed(sandbox, form), Route.signed(sandbox, form, 8001)
        signatures |= {link.signature, unheard.signature}
        assert link.get("marked").status_code == 200
        assert unheard.get().status_code == 502
        assert link.replace(sandbox.id, "a" * len(sandbox.id)).get().status_code == 404
        with link.websocket() as peer:
            peer.send("hello")
    entrance = Route.signed(sandbox, "host").get(headers={"Accept": "text/html"})
    cookie = Route(entrance.headers["location"]).get().headers["set-cookie"].split(";")[0]
    signatures.add(cookie.rpartition("-")[2])
    plain = Route(Route.of(sandbox, "host").url)
    assert plain.get(headers={"Cookie": cookie}).status_code == 200

    with own_node.api() as api:
        flows = f"/sandboxes/{sandbox.id}/flows?kind=ingress"
        eventually(lambda: "8001" in api.get(flows).text)
        written = api.get(flows).text + own_node.log.read_text()
    assert "TRACE" in written
    assert [signature for signature in signatures if signature in written] == []


def test_the_debug_log_follows_a_request_and_leaves_its_signature_out(own_node, monkeypatch):
    monkeypatch.setenv("SANDGATE_LOG", "debug")
    own_node.start()
    link = Route.signed(serve_website(Sandboxes(own_node).create()), "path")
    assert link.get().status_code == 200
    log = own_node.log.read_text()
    assert re.search(r"connection\{peer=.*request\{method=GET.* admitted .*port=8000", log)
    assert link.signature not in log
