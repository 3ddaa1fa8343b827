// The live table of flows, with its filters.

import { remedies } from "./allow.js";
import { choice, empty, fill, h, table } from "./dom.js";
import { PAGE, page, watch } from "./feed.js";
import { COLUMNS, flowRow } from "./flow-row.js";
import { names } from "./names.js";
import { attempt } from "./notices.js";
import { restartable } from "./poll.js";

const VERDICTS = { "": "All", deny: "Denied", allow: "Allowed", audit: "Would deny" };
const KINDS = ["dns", "tcp", "udp", "tls", "http", "packet", "ingress"];
const DRAW_PERIOD = 250;

/** Of one sandbox, or with `null` of all. */
export function flows(sandbox, signal) {
  const filter = { sandbox, verdict: "", kind: "", text: "" };
  const [status, body] = [h("span.status"), h("div")];
  const restart = restartable(signal);
  const apply = (change) =>
    fill(body, list({ ...Object.assign(filter, change) }, status, hold, restart()));

  let typing;
  const oninput = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(() => apply({ text: target.value.trim() }), 200);
  };
  const search = {
    type: "search",
    placeholder: "Host, path or rule",
    "aria-label": "Search flows",
  };
  const onchange = ({ target }) => apply({ kind: target.value });
  const hold = h("input", { type: "checkbox" });
  apply({});
  return h(
    "section.card",
    h(
      "header",
      h("h2", "Flows"),
      status,
      h(
        "div.tools",
        h("input", { ...search, oninput }),
        h(
          "select",
          { "aria-label": "Kind", onchange },
          h("option", { value: "" }, "Any kind"),
          KINDS.map((kind) => h("option", { value: kind }, kind.toUpperCase())),
        ),
        choice("Verdict", VERDICTS, (verdict) => apply({ verdict })),
        h("label.toggle", hold, "Hold"),
      ),
    ),
    body,
  );
}

function list(filter, status, hold, signal) {
  const [rows, note] = [h("tbody"), h("div", empty("Loading…"))];
  const { sandbox: _, ...ownColumns } = COLUMNS;
  const context = { offer: remedies(signal), name: filter.sandbox ? null : names(signal) };
  const row = (entry) => flowRow(entry, context);
  // `waiting` is newest first. `fresh` is a page that replaces the rows, and `older` a cursor.
  let [waiting, fresh, older, room, isLive] = [[], null, null, PAGE, null];

  // A row that moved under the pointer would turn a click into allowing something else.
  const isHeld = () =>
    hold.checked ||
    (rows.matches(":hover") && matchMedia("(hover: hover)").matches) ||
    rows.querySelector(":focus-visible") !== null;

  const draw = () => {
    const held = isHeld();
    showStatus(status, isLive, held, waiting.length);
    if ((held && rows.rows.length > 0) || !(fresh || waiting.length)) return;
    if (fresh) {
      fill(rows, fresh.items.slice(0, room + 1).map(row));
      older = fresh.next;
    }
    rows.prepend(...waiting.map(row));
    [waiting, fresh] = [[], null];
    while (rows.rows.length > room) {
      rows.lastChild.remove();
      older = rows.lastChild.dataset.id;
    }
    showEnd();
  };
  const showEnd = () => {
    more.hidden = !older;
    fill(note, rows.rows.length === 0 && nothing(filter, older));
  };
  const loadOlder = async () => {
    const cursor = older;
    const found = await page(filter, cursor, signal).catch((error) => {
      if (!signal.aborted) throw error;
    });
    if (!found || older !== cursor) return;
    rows.append(...found.items.map(row));
    [older, room] = [found.next, rows.rows.length + PAGE];
    showEnd();
  };
  const onclick = () => attempt("read older flows", loadOlder);
  const more = h("footer", { hidden: true }, h("button", { onclick }, "Show older flows"));

  watch(filter, signal, {
    onpage: (newest) => {
      [waiting, fresh] = [[], newest];
      draw();
    },
    onentries: (entries) => (waiting = [...entries, ...waiting].slice(0, room + 1)),
    onlive: (live) => (isLive = live),
    onerror: (error) => fill(note, empty("The flows cannot be read", error.message)),
  });
  const timer = setInterval(() => (signal.aborted ? clearInterval(timer) : draw()), DRAW_PERIOD);
  return [table("flows", filter.sandbox ? ownColumns : COLUMNS, rows), note, more];
}

function showStatus(status, isLive, isHeld, waiting) {
  const count = waiting > PAGE ? `over ${PAGE}` : waiting;
  let [style, text] = ["running", "Live"];
  if (!isLive) [style, text] = ["terminated", isLive === null ? "Connecting" : "Reconnecting"];
  else if (isHeld) [style, text] = ["paused", waiting ? `Held, ${count} new` : "Held"];
  if (status.textContent !== text) fill(status, h(`span.dot.${style}`, text));
}

function nothing({ verdict, kind, text }, hasOlder) {
  if (hasOlder) return empty("No recent flow fits", "Older ones might.");
  if (verdict || kind || text)
    return empty("No flow fits these filters", "New ones will show here.");
  return empty("No flows yet", "Each lookup, connection and request shows here, with its rule.");
}
