// Signed links into a sandbox: its desktop, its browser's DevTools, or any other port.

import { get, getFromPort, sandboxPath } from "./api.js";
import { now } from "./clock.js";
import { fill, h } from "./dom.js";
import { icon } from "./icons.js";
import { ask, attempt } from "./notices.js";

const LINK_LIFE = 3600;
const DOORS = [
  {
    picture: "desktop",
    label: "Desktop",
    port: 5900,
    advice: "A VNC server is usually on 5900 or 5901, and an image's own noVNC on 6080.",
  },
  {
    picture: "code",
    label: "DevTools",
    port: 9222,
    landing: inspectorPath,
    advice: "The port that Chromium was given as --remote-debugging-port.",
  },
  { picture: "open", label: "Port", port: 8000, advice: "Any web server in the sandbox." },
];

export function links(id) {
  return DOORS.map((door) => {
    const onclick = () => attempt("open it", () => visit(id, door));
    return h("button", { onclick, "data-focus": door.label }, icon(door.picture), door.label);
  });
}

/** A URL that ends in a slash, and opens `port` for the next `seconds`. */
export async function signedLink(id, port, style, seconds) {
  const expires = Math.floor(now() / 1000) + seconds;
  const { url } = await get(sandboxPath(id, `/endpoints/${port}`), { expires, style });
  return url.replace(/\/?$/, "/");
}

async function visit(id, { label, port, landing = () => "", advice }) {
  const access = h("p.small", { role: "status" });
  const explain = async () => {
    const asked = input.value;
    const text = input.validity.valid ? await whoCanOpen(id, Number(asked)) : null;
    if (input.value === asked) fill(access, text);
  };
  const limits = { type: "number", min: 1, max: 65_535, required: true };
  const input = h("input", { ...limits, name: "port", value: port, oninput: explain });
  await explain();
  const fields = await ask({
    title: `Open ${label === "Port" ? "a port" : label}`,
    content: [h("label", "Port", input), h("p.muted.small", advice), access],
    verb: "Open in a new tab",
  });
  if (!fields) return;
  const path = await landing(id, Number(fields.port));
  if (path === null) return;
  // A host link is an origin of its own, and its page gets no handle on this one.
  const link = await signedLink(id, Number(fields.port), "host", LINK_LIFE);
  open(link + path, "_blank", "noopener,noreferrer");
}

/** An endpoint comes with a token only if its port asks for one. */
async function whoCanOpen(id, port) {
  try {
    const { headers } = await get(sandboxPath(id, `/endpoints/${port}`), { style: "host" });
    if (headers) return "This port needs a token or a link. The link lasts an hour.";
    return [
      h("strong", "This port is open to anyone"),
      " who can reach the gateway and knows its address, with no link and no time limit.",
    ];
  } catch (error) {
    return h("span.problem", `It cannot be opened: ${error.message}.`);
  }
}

/** Where Chromium serves DevTools for one of its pages. Null if the person chooses none. */
async function inspectorPath(id, port) {
  const targets = await getFromPort(id, port, "json/list").catch(() => null);
  if (!Array.isArray(targets)) throw new Error(`no browser answers on port ${port}`);
  const pages = targets.filter((target) => target?.type === "page");
  if (pages.length === 0) throw new Error("the browser has no page open");
  const option = (page) =>
    h("option", { value: page.id }, `${page.title} · ${page.url}`.slice(0, 80));
  const chosen =
    pages.length === 1
      ? pages[0]
      : await ask({
          title: "Choose a page",
          content: h("label", "Page", h("select", { name: "id" }, pages.map(option))),
          verb: "Open in a new tab",
        });
  if (!chosen) return null;
  // The list is the sandbox's word, so only the page's id is taken from it, and no address.
  const { url } = await get(sandboxPath(id, `/endpoints/${port}`), { style: "host" });
  const { protocol, host } = new URL(url);
  const socket = `${host}/devtools/page/${encodeURIComponent(chosen.id)}`;
  return `devtools/inspector.html?${protocol === "https:" ? "wss" : "ws"}=${socket}`;
}
