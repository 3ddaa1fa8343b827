"""A real browser sees a real VNC desktop, and types into it."""

import pytest

from harness.gateway import Route, launch
from harness.sandboxes import Sandboxes

VNC, WEBSOCKIFY = 5901, 6080
SHOWS = """colour => {
    const canvas = document.querySelector("canvas");
    const pixel = canvas?.width && canvas.getContext("2d").getImageData(320, 400, 1, 1).data;
    return pixel && colour.every((part, index) => Math.abs(pixel[index] - part) < 8);
}"""


@pytest.fixture(scope="module")
def desktop(shared_node):
    with shared_node.namespace.entered(), Sandboxes(shared_node) as sandboxes:
        sandbox = sandboxes.create(secure_access=True)
        launch(sandbox, "Xvnc :1 -localhost -SecurityTypes None -geometry 640x480", VNC)
        launch(
            sandbox, f"websockify --web /usr/share/novnc {WEBSOCKIFY} 127.0.0.1:{VNC}", WEBSOCKIFY
        )
        yield sandbox


@pytest.mark.parametrize(
    ("port", "form", "path"),
    [
        pytest.param(VNC, "host", "", id="our viewer, host link"),
        pytest.param(VNC, "path", "", id="our viewer, path link"),
        pytest.param(WEBSOCKIFY, "path", "", id="its own noVNC, path link"),
        pytest.param(WEBSOCKIFY, "path", "vnc_lite.html", id="its own light page, path link"),
        pytest.param(WEBSOCKIFY, "host", "", id="its own noVNC, host link"),
    ],
)
def test_a_link_shows_the_desktop_and_takes_keys(browser, desktop, port, form, path):
    # The terminal turns blue when it can be typed into, and then takes the colour that is typed.
    paint = r'printf "\033]11;#%s\007"'
    script = f'{paint} 2040a0; read -r colour; {paint} "$colour"; exec sleep infinity'
    start = f"DISPLAY=:1 xterm -geometry 200x100+0+0 -e sh -c '{script}' >/dev/null 2>&1 & echo $!"
    terminal = desktop.output(start).strip()
    try:
        with browser.new_context() as context:
            page = context.new_page()
            page.goto(Route.signed(desktop, form, port).url + path)
            page.wait_for_function(SHOWS, arg=[0x20, 0x40, 0xA0])
            page.locator("canvas").click()
            page.keyboard.type("E0a030\n")
            page.wait_for_function(SHOWS, arg=[0xE0, 0xA0, 0x30])
    finally:
        desktop.output(f"kill {terminal}")
