// What a sandbox is called: its `name` in the metadata if it has one, and always its id.

import { get, sandboxPath } from "./api.js";
import { fill, h, line } from "./dom.js";

const REMEMBERED = 1000;

export const shortId = (id) => id.slice(0, 8);
export const nameOf = ({ id, metadata }) => metadata?.name || shortId(id);

export function sandboxLink(sandbox) {
  const { id, metadata } = sandbox;
  const link = { href: `#/sandboxes/${id}`, title: id, "data-focus": id };
  return [
    h("div.line", h(metadata?.name ? "a" : "a.mono", link, nameOf(sandbox))),
    metadata?.name && line(shortId(id), "mono.muted.small"),
  ];
}

/** Returns a function from an id to its link, which gains the name once that is known. */
export function names(signal) {
  const known = new Map();
  return (id) => {
    // On the gateway, the id is whatever a stranger asked for.
    if (!/^[\w-]+$/.test(id)) return line(id, "mono.muted");
    if (known.size > REMEMBERED) known.clear();
    if (!known.has(id))
      known.set(
        id,
        get(sandboxPath(id), {}, signal).catch(() => null),
      );
    const cell = h("div", sandboxLink({ id }));
    known.get(id).then((sandbox) => sandbox && fill(cell, sandboxLink(sandbox)));
    return cell;
  };
}
