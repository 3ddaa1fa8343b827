// Inside the terminal's frame: xterm.js, joined to execd's `/pty` socket.

const FONT = 'ui-monospace, "JetBrains Mono", "SF Mono", Menlo, Consolas, monospace';
/** Bytes that wait to be drawn. A WebSocket cannot be slowed, so a flood beyond this ends it. */
const MOST_BACKLOG = 32 << 20;

const tell = (type, reason) => parent.postMessage({ type, reason }, "*");

try {
  const modules = await Promise.all([import("./xterm/xterm.mjs"), import("./xterm/addon-fit.mjs")]);
  const onmessage = ({ source, data }) => source === parent && attach(data, ...modules);
  addEventListener("message", onmessage);
  tell("ready");
} catch {
  tell("missing");
}

function attach(url, { Terminal }, { FitAddon }) {
  const theme = { background: "#121110", foreground: "#ece8e1", cursor: "#e9a23b" };
  const terminal = new Terminal({ fontFamily: FONT, fontSize: 13, scrollback: 5000, theme });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  terminal.open(document.body);
  terminal.attachCustomKeyEventHandler(({ key, shiftKey }) => !(key === "Tab" && shiftKey));
  fit.fit();
  addEventListener("resize", () => document.body.clientWidth > 0 && fit.fit());

  const socket = new WebSocket(`${url}?cols=${terminal.cols}&rows=${terminal.rows}`);
  socket.binaryType = "arraybuffer";
  const send = (message) => socket.readyState === WebSocket.OPEN && socket.send(message);
  const resize = () =>
    send(JSON.stringify({ type: "resize", cols: terminal.cols, rows: terminal.rows }));
  terminal.onData((text) => send(new TextEncoder().encode(text)));
  terminal.onBinary((text) => send(Uint8Array.from(text, (byte) => byte.charCodeAt(0))));
  terminal.onResize(resize);

  let [ending, backlog] = ["Cannot connect: is the sandbox running, and the gateway in reach?", 0];
  socket.onopen = () => {
    ending = "The connection was lost";
    resize();
    terminal.focus();
    tell("open");
  };
  socket.onmessage = ({ data }) => {
    if (typeof data === "string") {
      ending = `The shell exited with code ${Number(JSON.parse(data).code)}`;
    } else if ((backlog += data.byteLength) > MOST_BACKLOG) {
      ending = "Closed: the output came faster than it could be drawn";
      socket.close();
    } else {
      // The first byte names the stream, and a terminal has only one.
      terminal.write(new Uint8Array(data, 1), () => (backlog -= data.byteLength));
    }
  };
  socket.onclose = () => tell("closed", ending);
}
