"""What a real browser lets one sandbox's page do to another, and what it tells them."""

import pytest

from browser_support import chromium
from gateway_support import Route, seen_by, serve_website, told
from lab.world import SITE
from support import Sandboxes

OPENS = """url => new Promise(settle => {
    const socket = new WebSocket(url.replace("http", "ws"));
    socket.onopen = () => settle(true);
    socket.onerror = () => settle(false);
})"""


@pytest.fixture(scope="module")
def pair(shared_node):
    with shared_node.namespace.entered(), Sandboxes(shared_node) as sandboxes:
        yield [serve_website(sandboxes.create(secure_access=True)) for _ in range(2)]


@pytest.fixture
def page(shared_node):
    with chromium(shared_node) as browser:
        yield browser.new_page()


def visit(page, sandbox, form="host", **wishes):
    page.goto(Route.signed(sandbox, form).url + told(**wishes))
    return page.url.partition("reply?")[0]


def cookies_sent(page, base):
    return page.goto(base).json()["headers"].get("cookie", "")


def test_i2_a_foreign_page_cannot_use_the_cookie_for_a_websocket(page, pair):
    victim = visit(page, pair[0])
    assert page.evaluate(OPENS, victim)
    visit(page, pair[1])
    with page.expect_console_message(lambda message: "response code: 403" in message.text):
        assert not page.evaluate(OPENS, victim)


def test_i5_redirects_and_cookies_stay_inside_a_path_route(page, pair):
    link = Route.signed(pair[0], "path").url
    wishes = told(status=302, Location="/login?next=%2F", Set_Cookie="session=mine; Path=/")
    seen = page.goto(link + wishes).json()
    assert page.url == f"{link}login?next=%2F"
    assert (seen["path"], seen["headers"]["cookie"]) == ("/login?next=%2F", "session=mine")
    assert cookies_sent(page, Route.signed(pair[1], "path").url) == ""


def test_i9_a_cookie_for_the_parent_domain_reaches_no_other_sandbox(page, pair):
    setter = visit(page, pair[0], Set_Cookie="planted=1; Domain=sandbox.localhost; Path=/")
    assert cookies_sent(page, setter) == "planted=1"
    assert cookies_sent(page, visit(page, pair[1])) == ""


def test_i9_a_scripts_cookie_crosses_over_unless_the_domain_is_a_public_suffix(own_node):
    """The gateway never sees this cookie being set. The manual says so, and gives the remedy."""
    own_node.start()
    pair = [serve_website(Sandboxes(own_node).create(secure_access=True)) for _ in range(2)]
    with chromium(own_node) as browser:
        for domain, crossed in [("sandbox.localhost", "planted=1"), ("localhost", "")]:
            own_node.stop()
            own_node.configure({"gateway": {"domain": domain}})
            own_node.start()
            page = browser.new_page()
            setter = visit(page, pair[0])
            page.evaluate(f"document.cookie = 'planted=1; Domain={domain}'")
            page.evaluate("document.cookie = 'own=1'")
            assert "own=1" in cookies_sent(page, setter)
            assert cookies_sent(page, visit(page, pair[1])) == crossed


def test_a_link_does_not_leak_through_referer(page, pair):
    body = f'<a href="http://{SITE}/elsewhere">away</a><img src="image">'
    for form in ["host", "path"]:
        link = Route.signed(pair[0], form)
        page.goto(link.url + told(body=body, Referrer_Policy="unsafe-url"))
        with page.expect_navigation() as navigation:
            page.get_by_text("away").click()
        assert link.signature not in navigation.value.text()
        assert navigation.value.json()["path"] == "/elsewhere"
        assert "GET /image" in seen_by(pair[0])
        assert link.signature not in seen_by(pair[0])
