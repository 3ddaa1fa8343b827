"""Any replica gives the same answer, about any node."""

import json
from urllib.parse import urlsplit

from conformance.checks import serve
from gateway_support import FORMS, Route
from lab.node import API
from support import allow, client, eventually


def on_every_gateway(release, route):
    url = urlsplit(route.url)
    with client(headers={"Host": url.netloc, **route.headers}, timeout=60) as http:
        addresses = [pod["status"]["podIP"] for pod in release.pods("gateway")]
        return [http.get(f"http://{address}:28888{url.path}") for address in addresses]


def test_a_link_works_on_every_gateway_until_it_is_revoked(release, routed_node, create_on, api):
    sandbox = create_on(routed_node, secure_access=True)
    serve(sandbox, "hello")
    links = [Route.signed(sandbox, form) for form in FORMS]

    def statuses(route):
        return [reply.status_code for reply in on_every_gateway(release, route)]

    for link in links:
        assert [reply.text for reply in on_every_gateway(release, link)] == ["hello"] * 2
    assert statuses(Route(Route.of(sandbox, "path").url)) == [401] * 2

    api.delete(f"/sandboxes/{sandbox.id}/links").raise_for_status()
    eventually(lambda: all(statuses(link) == [401] * 2 for link in links), 60)
    assert statuses(Route.signed(sandbox, "path")) == [200] * 2


def test_the_api_s_own_proxy_reaches_another_node(routed_node, create_on, api):
    sandbox = create_on(routed_node)
    serve(sandbox, "hello")
    assert api.get(f"http://{API}/v1/sandboxes/{sandbox.id}/proxy/8000/").text == "hello"


def test_the_flows_of_all_nodes_are_paged_and_followed_as_one(node, routed_node, create_on, api):
    near, far = (create_on(it, allow("allowed.example")) for it in [node, routed_node])
    query = {"kind": "dns", "verdict": "deny", "limit": 2}
    query["cursor"] = api.get("/flows", params=query).json()["head"]
    asked = [(sandbox, f"{n}.example") for n, sandbox in enumerate([near, far, near, far, far])]

    def look_up(sandbox, name):
        assert "NXDOMAIN" in sandbox.run(f"nslookup -type=a {name}.")[1]

    def pages():
        found, page = [], {"next": query["cursor"]}
        while "next" in page:
            page = api.get("/flows", params=query | {"cursor": page["next"]}).json()
            found += page["items"]
        return found, page["head"]

    for sandbox, name in asked:
        look_up(sandbox, name)
    expected = sorted((sandbox.id, name) for sandbox, name in asked)
    eventually(lambda: sorted((it["sandbox"], it["host"]) for it in pages()[0]) == expected, 60)
    own = api.get(f"/sandboxes/{near.id}/flows", params={"kind": "dns"}).json()["items"]
    assert sorted(flow["host"] for flow in own) == ["0.example", "2.example"]

    found = api.get("/flows", params=query | {"search": "3.EXAMPLE"}).json()
    assert ([it["sandbox"] for it in found["items"]], "next" in found) == ([far.id], False)
    listed = api.get("/sandboxes", params={"search": far.id[-8:]}).json()["items"]
    assert [it["id"] for it in listed] == [far.id]

    with api.stream(
        "GET", "/flows", params=query | {"follow": True, "cursor": pages()[1]}
    ) as reply:
        events = (json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data:"))
        for sandbox in [far, near]:
            look_up(sandbox, "live.example")
            assert next(events)["sandbox"] == sandbox.id


def test_a_visit_through_the_gateway_is_among_the_flows(sandboxes, api):
    sandbox = sandboxes.create()
    serve(sandbox, "hello")
    assert Route.signed(sandbox, "path").get("index.html").text == "hello"

    def visits():
        page = api.get(f"/sandboxes/{sandbox.id}/flows", params={"kind": "ingress"}).json()
        return [(flow["port"], flow.get("path"), flow["rule"]) for flow in page["items"]]

    eventually(lambda: (8000, "/index.html", "signed link") in visits(), 60)
