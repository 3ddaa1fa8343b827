// The remedy for a denial: one click to allow it, or the reason why there is none.
//
// The server decides, in a dry run. That compiles a policy, so only denials in sight are asked
// about, one at a time, and equal ones share an answer.

import { call, get, sandboxPath } from "./api.js";
import { fill, h, redrawn } from "./dom.js";
import { icon } from "./icons.js";
import { shortId } from "./names.js";
import { attempt, toast } from "./notices.js";
import { poll } from "./poll.js";

/** After this long, a policy file may have changed. */
const ANSWER_LIFE = 20_000;

/** Returns a function that keeps a denial's `cell` and `note` up to date. */
export function remedies(signal) {
  const [denials, answers] = [new Map(), new Map()];
  const answer = async (entry) => {
    const key = JSON.stringify([entry.sandbox, entry.rule, flowOf(entry)]);
    if (!answers.has(key)) answers.set(key, { at: Date.now(), found: await judge(entry, signal) });
    return answers.get(key).found;
  };
  poll(300, signal, async () => {
    for (const [key, { at }] of answers) if (Date.now() - at > ANSWER_LIFE) answers.delete(key);
    for (const [cell, { entry, show }] of [...denials]) {
      if (!cell.isConnected) denials.delete(cell);
      else if (isInSight(cell)) show(await answer(entry));
    }
  });

  const allow = (entry) =>
    attempt("allow it", async () => {
      const path = sandboxPath(entry.sandbox, "/allow");
      const rule = await call("POST", path, { body: flowOf(entry) }).finally(() => answers.clear());
      toast(`Sandbox ${shortId(entry.sandbox)} may now reach ${describe(rule)}.`);
    });
  return (entry, cell, note) => {
    const show = redrawn(cell, (found) => {
      fill(note, found.obstacle).title = note.textContent;
      return remedy(found, () => allow(entry));
    });
    denials.set(cell, { entry, show });
  };
}

function remedy({ rule, isInForce, hasEnded }, onclick) {
  if (hasEnded) return h("span.muted.small", "Sandbox ended");
  if (!rule) return h("span.muted.small", icon("lock"), "Locked");
  const focus = { "data-focus": "remedy" };
  if (isInForce) {
    return h("span.granted.small", { ...focus, tabindex: -1 }, icon("check"), "Now allowed");
  }
  const label = `Allow ${describe(rule)} for this sandbox`;
  return h("button.small", { ...focus, title: label, "aria-label": label, onclick }, "Allow");
}

async function judge(entry, signal) {
  if (entry.kind === "ingress") return { obstacle: "No egress rule covers the gateway" };
  try {
    const options = { query: { dryRun: true }, body: flowOf(entry), signal };
    const rule = await call("POST", sandboxPath(entry.sandbox, "/allow"), options);
    const { policy } = await get(sandboxPath(entry.sandbox, "/networkpolicy"), {}, signal);
    return { rule, isInForce: holds(policy.egress ?? [], rule) };
  } catch (error) {
    if (!error.status) throw error;
    if (["SANDBOX_NOT_FOUND", "SANDBOX_NOT_RUNNING"].includes(error.code))
      return { hasEnded: true };
    const rule = error.code === "STILL_DENIED" && error.message.match(/denied by: (.*)/s)?.[1];
    if (rule === entry.rule) return { obstacle: "A sandbox's own rules cannot lift this one" };
    return { obstacle: rule ? `In the way: ${rule}` : error.message };
  }
}

/** The first match wins, so only a rule that comes before every denial is sure to be in force. */
function holds(rules, { target, ports }) {
  const covers = (rule) =>
    rule.target === target && (!rule.ports || ports?.every((port) => rule.ports.includes(port)));
  return rules.find((rule) => rule.action === "deny" || covers(rule))?.action === "allow";
}

function flowOf({ kind, host, address, port, method, path }) {
  return { kind, host, address, port, method, path };
}

function describe({ target, ports }) {
  if (!ports) return `${target} on any port`;
  return `${target} on ${ports.length > 1 ? "ports" : "port"} ${ports.join(" and ")}`;
}

function isInSight(element) {
  const { top, bottom, height } = element.parentElement.getBoundingClientRect();
  return height > 0 && bottom > -innerHeight / 2 && top < innerHeight * 1.5;
}
