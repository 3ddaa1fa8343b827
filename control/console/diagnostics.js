// What a sandbox's entrypoint printed, and what happened to the sandbox.

import { get, sandboxPath } from "./api.js";
import { card, empty, h, redrawn } from "./dom.js";
import { poll } from "./poll.js";

const KINDS = {
  logs: { title: "The entrypoint's output", nothing: "It has printed nothing" },
  events: { title: "Events", nothing: "Nothing has happened since the server started" },
};
const COLOURS = /\x1b\[[0-9;]*m/g;

export function diagnostics(id, kind, signal) {
  const { title, nothing } = KINDS[kind];
  const [note, text] = [h("div", empty("Loading…")), h("pre.text", { tabindex: 0, hidden: true })];
  const showNote = redrawn(note, (words) => words && empty(...words));
  const showText = redrawn(text, (content) =>
    content.replace(COLOURS, "").replaceAll("\r\n", "\n"),
  );
  const load = async () => {
    const { content, truncated } = await get(sandboxPath(id, `/diagnostics/${kind}`), {}, signal);
    const isAtEnd = text.scrollHeight - text.scrollTop - text.clientHeight < 8;
    showNote(!content && [nothing]);
    showText(truncated ? `[Earlier lines are not kept]\n${content}` : content);
    text.hidden = !content;
    if (isAtEnd) text.scrollTop = text.scrollHeight;
  };
  poll(
    3000,
    signal,
    load,
    (error) => error.status && showNote(["It cannot be read", error.message]),
  );
  return card(title, note, text);
}
