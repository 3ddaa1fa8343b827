// All that governs a sandbox: the operator's files, its own rules, and the names of its secrets.

import { call, get, sandboxPath } from "./api.js";
import { card, empty, h, line, redrawn, table } from "./dom.js";
import { icon } from "./icons.js";
import { attempt } from "./notices.js";
import { poll } from "./poll.js";

const ROLES = { guardrail: "Guardrail", "tenant guardrail": "Guardrail of", policy: "Policy file" };
const COLUMNS = { verdict: "Action", target: "Target", ports: "Ports", actions: "Actions" };
/** Enough of TOML to colour it: a string, a comment or a table's heading. */
const TOKENS = /("(?:[^"\\]|\\.)*"|'[^']*'|#.*|^\s*\[.*\]\s*$)/;

export function policy(id, signal) {
  const view = h("div.stack", empty("Loading…"));
  const show = redrawn(view, ({ problem, files, networkPolicy, vault }) => {
    if (problem) return empty("The policy cannot be read", problem);
    return [
      h("p.muted", "A flow gets out only if every one of these allows it."),
      h(
        "div.split.even",
        h("div.stack", files.length > 0 ? files.map(file) : noFiles()),
        h("div.stack", ownRules(id, networkPolicy), secrets(files, vault)),
      ),
    ];
  });
  const load = async () => show(await get(sandboxPath(id, "/effective-policy"), {}, signal));
  poll(3000, signal, load, (error) => error.status && show({ problem: error.message }));
  return view;
}

function file({ role, name, missing, texts }) {
  const title = `${ROLES[role] ?? role} ${name}`;
  if (missing) return card(title, empty("The file has gone", "Until it is back, all is denied."));
  if (texts.length === 0) return card(title, empty("Its text needs the operator's key"));
  return card(
    title,
    texts.map(({ path, text }) => [
      h("div.path", line(path, "mono.muted.small")),
      h("pre.text.numbered", { tabindex: 0 }, text.trimEnd().split(/\r?\n/).map(coloured)),
    ]),
  );
}

function coloured(text) {
  const style = (token) => ({ "#": "muted", "[": "table" })[token.trim()[0]] ?? "string";
  return h(
    "div",
    text.split(TOKENS).map((part, at) => (at % 2 ? h(`span.${style(part)}`, part) : part)),
  );
}

function noFiles() {
  return card("Policy files", empty("No guardrail or policy file applies"));
}

function ownRules(id, networkPolicy) {
  const title = "The sandbox's own rules";
  if (!networkPolicy) return card(title, empty("It was given none"));
  const { egress = [], defaultAction } = networkPolicy;
  const row = (action, target, ports, button) =>
    h(
      "tr",
      h("td.verdict", h(`span.badge.${action}`, action === "allow" ? "Allow" : "Deny")),
      h("td.target", target),
      h("td.ports", line(ports?.join(", ") ?? "any", "mono.muted")),
      h("td.actions", button),
    );
  // The server removes all of a target's rules at once, and losing a denial would open something.
  const denied = new Set(
    egress.filter(({ action }) => action === "deny").map(({ target }) => target),
  );
  const rows = egress.map(({ action, target, ports }) => {
    const button = Boolean(target) && !denied.has(target) && removal(id, target);
    return row(action, line(target ?? "any", "mono"), ports, button);
  });
  const otherwise = row(defaultAction, h("span.muted", "Everything else"));
  return card(title, table("rules", COLUMNS, h("tbody", rows, otherwise)));
}

function removal(id, target) {
  const label = `Remove the rules for ${target}`;
  const remove = () => call("DELETE", sandboxPath(id, "/networkpolicy"), { body: [target] });
  const onclick = () => attempt(`remove ${target}`, remove);
  return h("button.quiet.square", { "aria-label": label, title: label, onclick }, icon("trash"));
}

function secrets(files, vault) {
  const item = (origin) => (name) =>
    h("li", icon("key"), line(name, "mono"), h("span.muted.small", origin));
  const items = [
    ...files.flatMap(({ role, name, secrets }) => secrets.map(item(`${role} ${name}`))),
    ...vault.map(item("vault")),
  ];
  return card("Secrets", items.length > 0 ? h("ul.secrets", items) : empty("It has no secrets"));
}
