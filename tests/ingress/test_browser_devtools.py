"""A stock Chromium in a sandbox, driven and watched from outside."""

from tempfile import NamedTemporaryFile
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import Error, expect

from harness.gateway import FORMS, Route, launch
from harness.lab.network import sh
from harness.lab.world import OTHER
from harness.sandboxes import Sandboxes, allow
from harness.wait import eventually

PORT = 9222


@pytest.fixture(scope="module")
def agent(shared_node):
    with shared_node.namespace.entered(), Sandboxes(shared_node) as sandboxes:
        sandbox = sandboxes.create(allow("allowed.example"), secure_access=True)
        flags = f"--headless --no-sandbox --remote-debugging-port={PORT}"
        launch(sandbox, f"chromium {flags} http://allowed.example/first", PORT)
        eventually(lambda: "/first" in Route.of(sandbox, "path", PORT).get("json").text, 60)
        yield sandbox


def connect(browser, route):
    """Playwright asks the system for a host route's address, so the lab's mounts give it one."""
    with NamedTemporaryFile("w") as hosts:
        for address in ["127.0.0.1", "::1"]:
            print(address, "localhost", urlsplit(route.url).hostname, file=hosts, flush=True)
        sh("mount", "--bind", hosts.name, "/etc/hosts")
        try:
            return browser.browser_type.connect_over_cdp(route.url, headers=route.headers)
        finally:
            sh("umount", "--lazy", "/etc/hosts")


@pytest.mark.parametrize("way", [Route.of, Route.signed], ids=["token", "link"])
@pytest.mark.parametrize("form", FORMS)
def test_playwright_connects_on_every_route(browser, agent, form, way):
    route = way(agent, form, PORT)
    for target in [route.get("json/version").json(), *route.get("json").json()]:
        assert target["webSocketDebuggerUrl"].startswith(f"ws{route.url[4:]}devtools/")
    remote = connect(browser, route)
    [page] = remote.contexts[0].pages
    assert page.evaluate("location.href") == "http://allowed.example/first"
    remote.close()


def test_playwright_connects_through_the_server_proxy(browser, agent):
    endpoint = f"/sandboxes/{agent.id}/endpoints/{PORT}?use_server_proxy=true"
    with agent.node.api() as api:
        reply = api.get(endpoint).json()
    remote = connect(browser, Route(reply["url"], reply["headers"]))
    assert remote.contexts[0].pages[0].evaluate("location.pathname") == "/first"
    remote.close()


def test_it_loads_an_allowed_site_and_is_refused_a_denied_one(browser, agent):
    remote = connect(browser, Route.signed(agent, "path", PORT))
    with remote.new_context() as context:
        assert context.new_page().goto("https://allowed.example/a").json()["path"] == "/a"
        # Each of these is an answer. Silence would end in a timeout, which matches neither.
        with pytest.raises(Error, match="ERR_NAME_NOT_RESOLVED"):
            context.new_page().goto("https://denied.example/")
        with pytest.raises(Error, match="ERR_SSL_PROTOCOL_ERROR"):
            context.new_page().goto(f"https://{OTHER}/")
    remote.close()


@pytest.mark.parametrize("form", ["host", "path"])
def test_a_person_gets_a_list_of_pages_that_leads_to_devtools(browser, agent, form):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(Route.signed(agent, form, PORT).url)
        page.get_by_role("link", name="allowed.example/first").click()
        # The front end has this from the page's DOM, so its socket works.
        expect(page.get_by_role("treeitem").filter(has_text="<html").first).to_be_visible(
            timeout=90_000
        )
