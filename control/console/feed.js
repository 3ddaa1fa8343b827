// The flow log from its newest page onwards, across lost connections.

import { follow, get, sandboxPath } from "./api.js";
import { poll } from "./poll.js";

export const PAGE = 100;

/** The entries before `cursor` that fit `filter`, newest first. */
export function page({ sandbox, ...filter }, cursor, signal) {
  return get(path(sandbox), { ...filter, cursor, order: "newest", limit: PAGE }, signal);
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
      const { sandbox, ...query } = { ...filter, follow: true, cursor: newest.head };
      for await (const entries of follow(path(sandbox), query, connection)) {
        onlive(true);
        onentries(entries.reverse());
      }
    } finally {
      hidden.abort();
      if (!signal.aborted) onlive(false);
    }
  };
  poll(1500, signal, connect, (error) => error.status && onerror(error));
}

function path(sandbox) {
  return sandbox ? sandboxPath(sandbox, "/flows") : "flows";
}
