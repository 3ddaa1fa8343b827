// The list of sandboxes.

import { actions } from "./actions.js";
import { get } from "./api.js";
import { choice, empty, h, line, redrawn, table } from "./dom.js";
import { expiry, labels, source, state } from "./facts.js";
import { number, relative } from "./format.js";
import { sandboxLink } from "./names.js";
import { poll, restartable } from "./poll.js";

const PAGE_SIZE = 50;
const STATES = ["Running", "Paused", "Pending", "Terminated", "Failed"];
const COLUMNS = {
  sandbox: "Sandbox",
  state: "State",
  source: "Image",
  labels: "Metadata",
  created: "Created",
  expires: "Expires",
  actions: "Actions",
};

export function sandboxes(signal) {
  const query = { state: "", metadata: "", page: 1, pageSize: PAGE_SIZE };
  const body = h("div", empty("Loading…"));
  const restart = restartable(signal);
  const show = redrawn(body, ({ items, pagination, problem, isFiltered }) => {
    if (problem) return empty("The sandboxes cannot be listed", problem);
    if (items.length === 0) return nothing(isFiltered);
    return [table("sandboxes", COLUMNS, h("tbody", items.map(row))), pager(pagination, apply)];
  });
  const apply = (change) => {
    Object.assign(query, { page: 1 }, change);
    const signal = restart();
    const load = async () => {
      const found = await get("sandboxes", query, signal);
      // Deletions can take away the page that is open.
      const last = Math.max(1, found.pagination.totalPages);
      if (query.page > last) apply({ page: last });
      else show({ ...found, isFiltered: Boolean(query.state || query.metadata) });
    };
    poll(2000, signal, load, (error) => error.status && show({ problem: error.message }));
  };
  apply({});

  const oninput = ({ target }) => apply({ metadata: metadataQuery(target.value) });
  const search = { type: "search", placeholder: "key=value", "aria-label": "Metadata", oninput };
  const states = Object.fromEntries([["", "All"], ...STATES.map((name) => [name, name])]);
  const tools = h(
    "div.tools",
    h("input", search),
    choice("State", states, (state) => apply({ state })),
  );
  const content = h("section.card", h("header", h("h1", "Sandboxes"), tools), body);
  return { title: "Sandboxes", content };
}

function row(sandbox) {
  const { tenant, metadata, createdAt } = sandbox;
  return h(
    "tr",
    h("td.sandbox", sandboxLink(sandbox)),
    h("td.state", state(sandbox)),
    h(
      "td.source",
      line(source(sandbox), "mono"),
      tenant && line(`Tenant ${tenant}`, "muted.small"),
    ),
    h("td.labels", labels(metadata)),
    h("td.created.muted", relative(createdAt)),
    h("td.expires.muted", expiry(sandbox)),
    h("td.actions", h("div.buttons", actions(sandbox, { isCompact: true }))),
  );
}

function pager({ page, totalItems, totalPages, hasNextPage }, apply) {
  const [first, last] = [(page - 1) * PAGE_SIZE + 1, Math.min(page * PAGE_SIZE, totalItems)];
  const turn = (label, to, disabled) =>
    h("button.small", { disabled, "data-focus": label, onclick: () => apply({ page: to }) }, label);
  return h(
    "footer",
    h("span.muted.small", `${number(first)}–${number(last)} of ${number(totalItems)}`),
    totalPages > 1 && [turn("Newer", page - 1, page === 1), turn("Older", page + 1, !hasNextPage)],
  );
}

/** `a=b c=d` needs both. A bare word is a name. */
function metadataQuery(text) {
  const words = text
    .replace(/\s*=\s*/g, "=")
    .split(/[\s,&]+/)
    .filter(Boolean);
  const pair = (word) => word.match(/^(.*?)=(.*)$/)?.slice(1) ?? ["name", word];
  return new URLSearchParams(words.map(pair)).toString();
}

function nothing(isFiltered) {
  if (isFiltered) return empty("No sandbox fits these filters", "Metadata has to match in full.");
  return empty(
    "No sandboxes yet",
    "Create one with an OpenSandbox SDK, or with ",
    h("code", "POST /v1/sandboxes"),
    ".",
  );
}
