// Line drawings on a grid of 16.

const SVG = "http://www.w3.org/2000/svg";
const PATHS = {
  check: "M3 8.5l3.5 3.5L13 4.5",
  clock: "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2zM8 5v3l2 1.5",
  code: "M5.5 4.5L2 8l3.5 3.5M10.5 4.5L14 8l-3.5 3.5",
  desktop: "M2 3h12v8H2zM6 14h4M8 11v3",
  key: "M5 8a3 3 0 1 0 0 6 3 3 0 0 0 0-6zM7.2 8.8L13.5 2.5M11 5l2 2",
  leave: "M6 2.5H3v11h3M7 8h7M11.5 5.5L14 8l-2.5 2.5",
  lock: "M3.5 7.5h9v6h-9zM5.5 7.5V5a2.5 2.5 0 0 1 5 0v2.5",
  open: "M7 3H3v10h10V9M10 2.5h3.5V6M13.5 2.5L8 8",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  play: "M4.5 3v10L13 8z",
  terminal: "M3 4.5L6.5 8 3 11.5M8.5 12H13",
  theme: "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2zM8 2v12M10.5 3v10",
  trash: "M2.5 4.5h11M6 4.5v-2h4v2M4 4.5l.6 9h6.8l.6-9",
  warning: "M8 2L1.5 13.5h13zM8 6.5v3M8 11.5v.1",
};

export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("class", "icon");
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.setAttribute("aria-hidden", "true");
  svg.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", PATHS[name]);
  return svg;
}
