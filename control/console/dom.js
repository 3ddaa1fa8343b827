// Building elements. A string only ever becomes a text node, so no data can become markup.

/** The most characters that the server takes in a search. */
const MAX_SEARCH = 500;

/** `h("td.wide.mono", {title, onclick}, ...children)`. The attributes may be left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : legible(value));
  }
  return fill(element, ...children);
}

/** Replaces the children. Lists are flattened, and `false`, `null` and `undefined` left out. */
export function fill(element, ...children) {
  const shown = children.flat(Infinity).filter(isShown);
  element.replaceChildren(
    ...shown.map((child) => (child instanceof Node ? child : legible(child))),
  );
  return element;
}

/** Returns a function that redraws only when its data differs, which spares focus and selection. */
export function redrawn(element, draw) {
  let drawn = null;
  return (data) => {
    const text = JSON.stringify([data]);
    if (text === drawn) return;
    drawn = text;
    const hadFocus = element.contains(document.activeElement);
    const name = document.activeElement?.dataset.focus;
    fill(element, draw(data));
    if (!hadFocus || !name) return;
    element.querySelector(`[data-focus="${CSS.escape(name)}"]`)?.focus({ preventScroll: true });
  };
}

/** Radio buttons that look like one control. `options` maps each value to its label. */
export function choice(label, options, chosen, onchange) {
  const button = ([value, text]) => {
    const input = { type: "radio", name: label, checked: value === chosen };
    return h("label", h("input", { ...input, onchange: () => onchange(value) }), h("span", text));
  };
  const group = { role: "radiogroup", "aria-label": label };
  return h("div.choice", group, Object.entries(options).map(button));
}

/** `onchange` gets its text at each keystroke. */
export function searchField(label, placeholder, text, onchange) {
  const attributes = { type: "search", maxlength: MAX_SEARCH, placeholder, "aria-label": label };
  const field = h("input", { ...attributes, oninput: () => onchange(field.value.trim()) });
  field.value = text;
  return field;
}

export function empty(title, ...advice) {
  return h("div.empty", h("strong", title), advice.length > 0 && h("p", advice));
}

export function card(title, ...content) {
  return h("section.card", h("header", h("h2", title)), content);
}

/** `columns` maps each column's class to its heading. */
export function table(kind, columns, body) {
  const heading = ([name, text]) => h(`th.${name}`, { scope: "col" }, h("span", text));
  return h(`table.${kind}`, h("thead", h("tr", Object.entries(columns).map(heading))), body);
}

/** A cell's line that is cut to fit, with all of it in the tooltip. */
export function line(text, style = "plain") {
  return h(`div.line.${style}`, { title: text }, text);
}

/** Spells out the characters that could hide or reorder the text around them. */
function legible(value) {
  const spelled = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return String(value).replace(/(?![\n\t])[\p{Cc}\p{Cf}]/gu, spelled);
}

function isShown(value) {
  return value !== false && value !== null && value !== undefined;
}
