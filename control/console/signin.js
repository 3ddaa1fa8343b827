// The form that asks for the API key.

import { fill, h } from "./dom.js";

/** `signIn` takes the key, and returns why it failed, if it did. */
export function signInForm(signIn, problem) {
  const alert = h("p.problem", { role: "alert" }, problem);
  // It has no name, so the browser could not put it into an address.
  const input = h("input.mono", {
    id: "key",
    type: "password",
    required: true,
    autocomplete: "off",
  });
  const onsubmit = async (event) => {
    event.preventDefault();
    fill(alert);
    fill(alert, await signIn(input.value.trim()));
    input.select();
  };
  return h(
    "main.signin",
    h(
      "form.card",
      { onsubmit },
      h("img", { src: "console/logo.svg", alt: "", width: 44, height: 44 }),
      h("h1", "Sign in to Sandgate"),
      h("p.muted", h("code", "sandgate serve"), " prints the key when it starts."),
      h("label", { for: "key" }, "API key"),
      input,
      alert,
      h("button.primary", "Sign in"),
      h("p.muted.small", "It is kept in this tab only, until you close it."),
    ),
  );
}
