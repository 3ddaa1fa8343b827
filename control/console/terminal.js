// A shell in a sandbox.
//
// The emulator reads whatever the sandbox prints, so it runs in a frame with no origin, where it
// cannot reach the key. All it is given is a short-lived link to this one sandbox.

import { empty, fill, h } from "./dom.js";
import { signedLink } from "./links.js";
import { restartable } from "./poll.js";

const EXECD_PORT = 44_772;
/** An open socket outlasts its link. */
const LINK_LIFE = 120;

export function terminal(id, signal) {
  const [status, body] = [h("span.status", { role: "status" }), h("div")];
  const restart = restartable(signal);
  const say = (style, text) => fill(status, h(`span.dot.${style}`, text));
  const fail = (title, ...advice) => {
    fill(status);
    const command = ["From your own terminal, use ", h("code", `sandgate exec -it ${id}`)];
    fill(body, empty(title, advice, h("br"), command));
  };

  const connect = () => {
    const signal = restart();
    const frame = h("iframe", {
      title: "Terminal",
      sandbox: "allow-scripts",
      src: "console/emulator.html",
    });
    const onmessage = async ({ source, data }) => {
      if (source !== frame.contentWindow) return;
      if (data.type === "open") say("running", "Connected");
      if (data.type === "closed") say("terminated", String(data.reason));
      if (data.type === "missing") {
        const install = h("code", "npm install --global @xterm/xterm @xterm/addon-fit");
        fail("xterm.js is not installed on the server", "Install it there with ", install);
      }
      if (data.type !== "ready") return;
      try {
        const link = await signedLink(id, EXECD_PORT, "path", LINK_LIFE);
        // A frame with no origin has no other name than "*".
        source.postMessage(`${link.replace(/^http/, "ws")}pty`, "*");
        frame.focus();
      } catch (error) {
        if (!signal.aborted) fail("The terminal cannot be opened", error.message);
      }
    };
    addEventListener("message", onmessage, { signal });
    say("pending", "Connecting");
    fill(body, frame);
  };
  connect();
  return h(
    "section.card.terminal",
    h(
      "header",
      h("h2", "Terminal"),
      status,
      h(
        "div.tools",
        h("span.muted.small", "Shift+Tab leaves it"),
        h("button.small", { onclick: connect }, "New shell"),
      ),
    ),
    body,
  );
}
