// Light or dark: the system's choice, until the person makes the other one.

const STORED_THEME = "sandgate.theme";
const root = document.documentElement;

root.dataset.theme = localStorage.getItem(STORED_THEME) ?? "";

export function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const wanted = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = wanted === system ? "" : wanted;
  localStorage.setItem(STORED_THEME, root.dataset.theme);
}
