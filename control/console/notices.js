// Telling the person what happened, and asking before what cannot be undone.

import { h } from "./dom.js";
import { icon } from "./icons.js";
import { refresh } from "./poll.js";

export function toast(text, isError = false) {
  const notice = h(
    isError ? "div.toast.failed" : "div.toast",
    icon(isError ? "warning" : "check"),
    text,
  );
  document.getElementById("toasts").append(notice);
  setTimeout(() => notice.remove(), isError ? 12_000 : 5000);
}

/** Runs `work`, and reports its failure as "Cannot `what`". */
export async function attempt(what, work) {
  try {
    await work();
  } catch (error) {
    toast(`Cannot ${what}: ${error.message}`, true);
  }
  refresh();
}

/** Resolves to the form's fields, or to null if the person backs out. */
export function ask({ title, content, verb, isDangerous = false }) {
  return new Promise((resolve) => {
    const cancel = { type: "button", autofocus: isDangerous, onclick: () => dialog.close() };
    const form = h(
      "form",
      { method: "dialog" },
      h("h2", title),
      content,
      h(
        "footer",
        h("button", cancel, "Cancel"),
        h(isDangerous ? "button.danger" : "button.primary", { value: "yes" }, verb),
      ),
    );
    const onclose = () => {
      resolve(dialog.returnValue === "yes" ? Object.fromEntries(new FormData(form)) : null);
      dialog.remove();
    };
    const dialog = h("dialog", { "aria-label": title, onclose }, form);
    document.body.append(dialog);
    dialog.showModal();
  });
}
