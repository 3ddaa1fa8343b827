// A sandbox's own rules, each with a button that removes it.

import { call, sandboxPath } from "./api.js";
import { card, empty, h, line, redrawn, table } from "./dom.js";
import { coverage } from "./format.js";
import { isPointedAt } from "./hold.js";
import { icon } from "./icons.js";
import { ask, attempt } from "./notices.js";

const COLUMNS = { verdict: "Action", target: "Target", ports: "Ports", actions: "Actions" };

/** Returns the card, and a function that gives it the sandbox's latest `networkPolicy`. */
export function ownRules(id) {
  const body = h("div");
  let [latest, shown] = [null, []];
  const show = redrawn(body, ({ rules, defaultAction }) => {
    if (!defaultAction) return empty("It was given none");
    const rows = rules.map((entry) => (entry ? ruleRow(id, entry, onremoved) : removedRow()));
    const otherwise = row(defaultAction, h("span.muted", "Everything else"));
    return table("rules", COLUMNS, h("tbody", rows, otherwise));
  });
  // Of equal rules, only the click tells which one went.
  const onremoved = (key) => {
    shown = numbered(shown.map((entry) => (entry?.key === key ? null : entry?.rule)));
  };
  // Under the pointer every rule keeps its row, and one that has gone leaves a gap.
  const draw = (isHeld) => {
    const rules = numbered(latest?.egress ?? []);
    const keys = new Set(rules.map(({ key }) => key));
    const kept = shown.map((entry) => (keys.has(entry?.key) ? entry : null));
    shown = isHeld && shown.length > 0 ? kept : rules;
    show({ rules: shown, defaultAction: latest?.defaultAction });
  };
  body.addEventListener("pointerleave", () => draw(false));
  const update = (networkPolicy) => {
    latest = networkPolicy;
    draw(isPointedAt(body));
  };
  return [card("The sandbox's own rules", body), update];
}

/** A list may have the same rule twice, so each is known by its occurrence too. Gaps stay. */
function numbered(rules) {
  const counts = new Map();
  return rules.map((rule) => {
    if (!rule) return null;
    const text = JSON.stringify(rule);
    const occurrence = (counts.get(text) ?? 0) + 1;
    counts.set(text, occurrence);
    return { rule, occurrence, key: `${occurrence} ${text}` };
  });
}

function ruleRow(id, { rule, occurrence, key }, onremoved) {
  const what = `the rule that ${rule.action === "allow" ? "allows" : "denies"} ${coverage(rule)}`;
  const remove = async () => {
    if (rule.action === "deny" && !(await confirmRemoval(what))) return;
    const options = { query: { occurrence }, body: rule };
    await call("DELETE", sandboxPath(id, "/networkpolicy/rules"), options);
    onremoved(key);
  };
  const onclick = () => attempt(`remove ${what}`, remove);
  const label = { "aria-label": `Remove ${what}`, title: `Remove ${what}` };
  const bin = h("button.quiet.square", { ...label, "data-focus": key, onclick }, icon("trash"));
  return row(rule.action, line(rule.target ?? "any", "mono"), rule.ports, bin);
}

function confirmRemoval(what) {
  return ask({
    title: "Remove this denial?",
    content: h("p.muted", `Without ${what}, the other rules may let that traffic out.`),
    verb: "Remove",
    isDangerous: true,
  });
}

function row(action, target, ports, button) {
  return h(
    "tr",
    h("td.verdict", h(`span.badge.${action}`, action === "allow" ? "Allow" : "Deny")),
    h("td.target", target),
    h("td.ports", line(ports?.join(", ") ?? "any", "mono.muted")),
    h("td.actions", button),
  );
}

function removedRow() {
  return h("tr", h("td.muted", { colspan: 3 }, "Removed"), h("td"));
}
