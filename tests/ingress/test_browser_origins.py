"""What a real browser lets one sandbox's page do to another, and what it tells them."""

from urllib.parse import urlsplit

import pytest

from harness.browser import chromium
from harness.gateway import Route, seen_by, told
from harness.lab.node import API
from harness.lab.world import SITE

OPENS = """url => new Promise(settle => {
    const socket = new WebSocket(url.replace("http", "ws"));
    socket.onopen = () => settle(true);
    socket.onerror = () => settle(false);
})"""
FLOODS_EVERY_PARENT = """() => {
    const labels = location.hostname.split(".");
    for (let first = 1; first < labels.length; first++) {
        const scope = `Domain=${labels.slice(first).join(".")}; Path=/`;
        for (let n = 0; n < 30; n++) document.cookie = `planted${n}=${"x".repeat(4000)}; ${scope}`;
    }
}"""


@pytest.fixture
def page(shared_node):
    with chromium(shared_node) as browser:
        yield browser.new_page()


def visit(page, sandbox, form="host", **wishes):
    page.goto(Route.signed(sandbox, form).url + told(**wishes))
    return page.url.partition("reply?")[0]


def cookies_sent(page, base):
    return page.goto(base).json()["headers"].get("cookie", "")


def test_a_foreign_page_cannot_use_the_cookie_for_a_websocket(page, pair):
    victim = visit(page, pair[0])
    assert page.evaluate(OPENS, victim)
    visit(page, pair[1])
    with page.expect_console_message(lambda message: "response code: 403" in message.text):
        assert not page.evaluate(OPENS, victim)


def test_redirects_and_cookies_stay_inside_a_path_route(page, pair):
    link = Route.signed(pair[0], "path").url
    wishes = told(status=302, Location="/login?next=%2F", Set_Cookie="session=mine; Path=/")
    seen = page.goto(link + wishes).json()
    assert page.url == f"{link}login?next=%2F"
    assert (seen["path"], seen["headers"]["cookie"]) == ("/login?next=%2F", "session=mine")
    assert cookies_sent(page, Route.signed(pair[1], "path").url) == ""


def test_a_cookie_for_the_parent_domain_reaches_no_other_sandbox(page, pair):
    setter = visit(page, pair[0], Set_Cookie="planted=1; Domain=localhost; Path=/")
    assert cookies_sent(page, setter) == "planted=1"
    assert cookies_sent(page, visit(page, pair[1])) == ""


def test_a_scripts_cookies_reach_no_other_sandbox_and_not_the_console(page, pair):
    victim = visit(page, pair[1])
    setter = visit(page, pair[0])
    page.evaluate(FLOODS_EVERY_PARENT)
    page.evaluate("document.cookie = 'own=1'")
    assert cookies_sent(page, setter) == "own=1"
    assert cookies_sent(page, victim) == ""

    console = page.goto(f"http://{API}/".replace("127.0.0.1", "localhost"))
    assert console.ok and "cookie" not in console.request.all_headers()


def test_programs_may_use_sandbox_localhost_but_a_browser_is_led_away_from_it(page, pair):
    links = [Route.signed(it, "host").replace(".localhost", ".sandbox.localhost") for it in pair]
    assert links[0].get("a?b").json()["path"] == "/a?b"

    path_link = Route.signed(pair[0], "path").url
    for url in [links[0].url, path_link.replace("127.0.0.1", "any.sandbox.localhost")]:
        assert page.goto(url + told()).ok
        assert "sandbox.localhost" not in page.url
        page.evaluate(FLOODS_EVERY_PARENT)
    assert cookies_sent(page, links[1].url) == ""


def test_a_name_below_one_sandboxs_host_serves_no_other_sandboxs_page(page, pair):
    """From there a page could set cookies for that host."""
    victim = urlsplit(Route.of(pair[1], "host").url).hostname
    link = Route.signed(pair[0], "path").url
    assert page.goto(link.replace("127.0.0.1", f"below.{victim}")).status == 404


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
