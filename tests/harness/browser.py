"""The system's Chromium, driven by Playwright from inside a node's namespace."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--no-pings"]

expect.set_options(timeout=20_000)


@contextmanager
def chromium(node, *arguments):
    """Yields a browser whose loopback is the node's.

    Playwright holds the thread's event loop meanwhile, so keep it for a module at most.
    """
    program = shutil.which("chromium")
    assert program, "these tests need chromium on PATH"
    # The browser is a child of Playwright's driver, and gets its namespace from that.
    with node.namespace.entered():
        playwright = sync_playwright().start()
    try:
        browser = playwright.chromium.launch(executable_path=program, args=[*QUIET, *arguments])
        yield browser
        browser.close()
    finally:
        playwright.stop()
