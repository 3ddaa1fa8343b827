// Keeping a click on what it was aimed at, in tables that change by themselves.

import { h } from "./dom.js";

/** Whether a mouse is over `element`. A touch screen reports the last tap as a hover. */
export function isPointedAt(element) {
  return element.matches(":hover") && matchMedia("(hover: hover)").matches;
}

/** The checkbox that holds a table still where there is no mouse, and its label. */
export function holdToggle() {
  const input = h("input", { type: "checkbox" });
  return [input, h("label.toggle", input, "Hold")];
}

/** The first click may have put another button under the pointer, or closed a dialog over one. */
export function ignoreDoubleClicks() {
  const onclick = (event) => {
    if (event.detail < 2 || !event.target.closest("button:not(.repeatable), a")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener("click", onclick, { capture: true });
}
