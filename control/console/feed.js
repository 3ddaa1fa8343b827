// The flow log from its newest page onwards, across lost connections.

import { follow, get, sandboxPath } from "./api.js";
import { poll } from "./poll.js";

export const PAGE = 100;
/** The server cannot search text, so a search reads its largest pages. */
const SEARCHED = 1000;

/** The entries before `cursor` that fit `filter`, newest first. */
export async function page(filter, cursor, signal) {
  const { verdict, kind, text } = filter;
  const query = { verdict, kind, cursor, order: "newest", limit: text ? SEARCHED : PAGE };
  const found = await get(path(filter), query, signal);
  return { ...found, items: found.items.filter((entry) => mentions(entry, text)) };
}

/** Each connection starts with `onpage`, so that a long absence brings no backlog. */
export function watch(filter, signal, { onpage, onentries, onlive, onerror }) {
  const connect = async () => {
    // A browser has six connections to a server for all its tabs, so a hidden one gives its up.
    const hidden = new AbortController();
    const connection = AbortSignal.any([signal, hidden.signal]);
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal: connection });
    try {
      const newest = await page(filter, null, connection);
      onpage(newest);
      const query = {
        verdict: filter.verdict,
        kind: filter.kind,
        follow: true,
        cursor: newest.head,
      };
      for await (const entries of follow(path(filter), query, connection)) {
        onlive(true);
        onentries(entries.filter((entry) => mentions(entry, filter.text)).reverse());
      }
    } finally {
      hidden.abort();
      if (!signal.aborted) onlive(false);
    }
  };
  poll(1500, signal, connect, (error) => error.status && onerror(error));
}

function path({ sandbox }) {
  return sandbox ? sandboxPath(sandbox, "/flows") : "flows";
}

function mentions({ sandbox, host, address, port, method, path, rule, secret }, text) {
  if (!text) return true;
  const fields = [sandbox, `${host ?? ""}:${port ?? ""}`, address, method, path, rule, secret];
  const all = fields.join(" ").toLowerCase();
  return text
    .toLowerCase()
    .split(/\s+/)
    .every((word) => all.includes(word));
}
