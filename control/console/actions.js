// The buttons that change a sandbox's life: pause, resume, expiry and delete.

import { call, sandboxPath } from "./api.js";
import { h } from "./dom.js";
import { isAlive } from "./facts.js";
import { icon } from "./icons.js";
import { nameOf } from "./names.js";
import { ask, attempt, toast } from "./notices.js";

const LIFETIMES = [
  [600, "10 minutes"],
  [3600, "1 hour"],
  [28_800, "8 hours"],
  [86_400, "1 day"],
];

export function actions(sandbox, { isCompact = false } = {}) {
  const { id, status, expiresAt } = sandbox;
  const button = (picture, verb, work, place = verb) => {
    const label = `${verb} ${nameOf(sandbox)}`;
    const onclick = () => attempt(`${verb.toLowerCase()} ${nameOf(sandbox)}`, () => work(sandbox));
    const attributes = { onclick, "data-focus": `${place} ${id}` };
    return isCompact
      ? h("button.quiet.square", { ...attributes, "aria-label": label, title: verb }, icon(picture))
      : h("button", attributes, icon(picture), verb);
  };
  const post = (rest) => () => call("POST", sandboxPath(id, rest));
  return [
    isAlive(sandbox) && Boolean(expiresAt) && button("clock", "Renew", renew),
    status.state === "Running" && button("pause", "Pause", post("/pause")),
    status.state === "Paused" && button("play", "Resume", post("/resume"), "Pause"),
    button("trash", "Delete", remove),
  ];
}

async function renew(sandbox) {
  const options = LIFETIMES.map(([value, text]) =>
    h("option", { value, selected: value === 3600 }, text),
  );
  const fields = await ask({
    title: `Renew ${nameOf(sandbox)}`,
    content: h("label", "From now, it expires in", h("select", { name: "seconds" }, options)),
    verb: "Renew",
  });
  if (!fields) return;
  const body = { expiresAt: new Date(Date.now() + fields.seconds * 1000) };
  await call("POST", sandboxPath(sandbox.id, "/renew-expiration"), { body });
}

async function remove(sandbox) {
  const isSure = await ask({
    title: `Delete ${nameOf(sandbox)}?`,
    content: h(
      "p.muted",
      "The processes and files of ",
      h("code", sandbox.id),
      " go for good. Its flows stay in the log.",
    ),
    verb: "Delete",
    isDangerous: true,
  });
  if (!isSure) return;
  await call("DELETE", sandboxPath(sandbox.id));
  toast(`Deleted ${nameOf(sandbox)}.`);
}
