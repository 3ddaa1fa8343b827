// The list of sandboxes.

import { actions } from "./actions.js";
import { oneOf, parameter, remember } from "./address.js";
import { get, sandboxPath } from "./api.js";
import { choice, empty, h, line, redrawn, searchField, table } from "./dom.js";
import { expiry, labels, source, state } from "./facts.js";
import { number, relative } from "./format.js";
import { holdToggle, isPointedAt } from "./hold.js";
import { sandboxLink } from "./names.js";
import { poll, refresh, restartable } from "./poll.js";

const PAGE_SIZE = 50;
const STATES = ["Running", "Paused", "Pending", "Terminated", "Failed"];
/** The state of a deleted sandbox whose row is still held. */
const GONE = "Gone";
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
  const filter = {
    search: parameter("search"),
    state: oneOf("state", ["", ...STATES]),
    page: Math.max(1, parseInt(parameter("page"), 10) || 1),
  };
  const [body, status] = [h("div", empty("Loading…")), h("span.status")];
  const [hold, toggle] = holdToggle();
  const restart = restartable(signal);
  const show = redrawn(body, ({ items, pagination, problem, isFiltered }) => {
    if (problem) return empty("The sandboxes cannot be listed", problem);
    if (items.length === 0) return nothing(isFiltered);
    return [table("sandboxes", COLUMNS, h("tbody", items.map(row))), pager(pagination, apply)];
  });
  const showStatus = redrawn(status, (isBehind) => isBehind && h("span.dot.paused", "Held"));
  const watch = (signal) => {
    const { search, state, page } = filter;
    const query = { ...searchQuery(search), state, page, pageSize: PAGE_SIZE };
    let shown = { items: [] };
    const load = async () => {
      const found = await get("sandboxes", query, signal);
      // A row that moved under the pointer would turn a click into pausing another sandbox.
      const isHeld = shown.items.length > 0 && (hold.checked || isPointedAt(body));
      // Deletions can take away the page that is open.
      const last = Math.max(1, found.pagination.totalPages);
      if (page > last && !isHeld) return apply({ page: last });
      shown = isHeld ? { ...shown, items: await inPlace(shown.items, found.items, signal) } : found;
      show({ ...shown, isFiltered: Boolean(search || state) });
      showStatus(ids(shown) !== ids(found));
    };
    poll(2000, signal, load, (error) => error.status && show({ problem: error.message }));
  };
  const apply = (change) => {
    Object.assign(filter, { page: 1 }, change);
    remember({ ...filter, page: filter.page > 1 && filter.page });
    watch(restart());
  };
  watch(restart());
  body.addEventListener("pointerleave", () => status.firstChild && refresh());
  hold.addEventListener("change", refresh);

  const onsearch = (search) => apply({ search });
  const states = Object.fromEntries([["", "All"], ...STATES.map((name) => [name, name])]);
  const tools = h(
    "div.tools",
    searchField("Search by name, id or metadata", "Name, id or key=value", filter.search, onsearch),
    choice("State", states, filter.state, (state) => apply({ state })),
    toggle,
  );
  const content = h("section.card", h("header", h("h1", "Sandboxes"), status, tools), body);
  return { title: "Sandboxes", content };
}

/** The sandboxes of `shown` as they are now. Each keeps its metadata, and so its row's height. */
function inPlace(shown, listed, signal) {
  const latest = async (old) => {
    if (old.status.state === GONE) return old;
    const found = listed.find(({ id }) => id === old.id);
    try {
      // It may only have left this page, or this filter.
      return { ...(found ?? (await get(sandboxPath(old.id), {}, signal))), metadata: old.metadata };
    } catch (error) {
      if (error.status !== 404) throw error;
      return { ...old, status: { state: GONE } };
    }
  };
  return Promise.all(shown.map(latest));
}

function ids({ items }) {
  return items.map(({ id }) => id).join();
}

function row(sandbox) {
  const { tenant, metadata, createdAt, status } = sandbox;
  const exists = status.state !== GONE;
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
    h("td.expires.muted", exists && expiry(sandbox)),
    h("td.actions", h("div.buttons", exists && actions(sandbox, { isCompact: true }))),
  );
}

function pager({ page, totalItems, totalPages, hasNextPage }, apply) {
  const [first, last] = [(page - 1) * PAGE_SIZE + 1, Math.min(page * PAGE_SIZE, totalItems)];
  const turn = (label, to, disabled) => {
    const onclick = () => apply({ page: to });
    return h("button.small.repeatable", { disabled, "data-focus": label, onclick }, label);
  };
  return h(
    "footer",
    h("span.muted.small", `${number(first)}–${number(last)} of ${number(totalItems)}`),
    totalPages > 1 && [turn("Newer", page - 1, page === 1), turn("Older", page + 1, !hasNextPage)],
  );
}

/** `a=b` is metadata, which must match in full. The server searches for any other word. */
function searchQuery(text) {
  const words = text
    .replace(/\s*=\s*/g, "=")
    .split(/[\s,&]+/)
    .filter(Boolean);
  const pairs = words.map((word) => word.match(/^(.*?)=(.*)$/)?.slice(1)).filter(Boolean);
  const search = words.filter((word) => !word.includes("=")).join(" ");
  return { metadata: new URLSearchParams(pairs).toString(), search };
}

function nothing(isFiltered) {
  if (isFiltered) return empty("No sandbox fits these filters", "A key=value must match in full.");
  return empty(
    "No sandboxes yet",
    "Create one with an OpenSandbox SDK, or with ",
    h("code", "POST /v1/sandboxes"),
    ".",
  );
}
