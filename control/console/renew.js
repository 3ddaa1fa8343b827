// The dialog that changes when a sandbox expires.

import { call, get, sandboxPath } from "./api.js";
import { now } from "./clock.js";
import { h } from "./dom.js";
import { relative } from "./format.js";
import { nameOf } from "./names.js";
import { ask } from "./notices.js";

const HOUR = 3_600_000;
const LIFETIMES = [
  [HOUR / 6, "10 minutes"],
  [HOUR, "1 hour"],
  [8 * HOUR, "8 hours"],
  [24 * HOUR, "1 day"],
  [7 * 24 * HOUR, "1 week"],
];

/** The default only ever adds time, and a choice that takes some away says so. */
export async function renew(sandbox) {
  // Use or another client may have renewed it since its row was drawn, or while the dialog is open.
  const expiry = async () => Date.parse((await get(sandboxPath(sandbox.id))).expiresAt);
  const current = await expiry();
  const option = ([value, text]) =>
    h("option", { value }, value && now() + value < current ? `${text} (shortens it)` : text);
  const options = [["", "1 hour more than it has left"], ...LIFETIMES].map(option);
  const fields = await ask({
    title: `Renew ${nameOf(sandbox)}`,
    content: [
      h("p.muted", "As it is, it expires ", relative(new Date(current).toISOString()), "."),
      h("label", "From now, it expires in", h("select", { name: "lifetime" }, options)),
    ],
    verb: "Renew",
  });
  if (!fields) return;
  const time = fields.lifetime ? now() + Number(fields.lifetime) : (await expiry()) + HOUR;
  const body = { expiresAt: new Date(time) };
  await call("POST", sandboxPath(sandbox.id, "/renew-expiration"), { body });
}
