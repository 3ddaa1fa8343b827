// The facts of a sandbox that its row and its page both show.

import { h } from "./dom.js";
import { relative } from "./format.js";

export const isAlive = ({ status }) => ["Running", "Paused"].includes(status.state);

export function state({ status }) {
  return h(`span.badge.${status.state.toLowerCase()}`, { title: status.message }, status.state);
}

export function source({ image, snapshotId }) {
  return image?.uri ?? `snapshot ${snapshotId}`;
}

export function expiry(sandbox) {
  if (["Terminated", "Failed"].includes(sandbox.status.state)) return "Ended";
  return sandbox.expiresAt ? relative(sandbox.expiresAt) : "Never";
}

/** All but the name, which is shown in its own place. */
export function labels(metadata) {
  const chip = ([key, value]) =>
    h("span.chip", { title: `${key}=${value}` }, h("span.muted", `${key}=`), value);
  return h(
    "div.chips",
    Object.entries(metadata)
      .filter(([key]) => key !== "name")
      .map(chip),
  );
}
