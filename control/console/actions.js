// The buttons that change a sandbox's life: pause, resume, expiry and delete.

import { call, sandboxPath } from "./api.js";
import { h } from "./dom.js";
import { isAlive } from "./facts.js";
import { icon } from "./icons.js";
import { nameOf } from "./names.js";
import { ask, attempt, toast } from "./notices.js";
import { renew } from "./renew.js";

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
