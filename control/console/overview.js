// The first page: how many sandboxes there are, and what all of them are doing.

import { get } from "./api.js";
import { chart } from "./chart.js";
import { card, h, redrawn } from "./dom.js";
import { flows } from "./flows.js";
import { number } from "./format.js";
import { poll } from "./poll.js";

const STATES = ["Running", "Paused", "Pending", "Failed"];

export function overview(signal) {
  const census = h("div.census");
  const show = redrawn(census, ({ counts, pools }) => [
    h(
      "dl.figures",
      STATES.map((state, index) => figure(state, counts[index])),
    ),
    pools.length > 0
      ? h("ul.pools", { "aria-label": "Pools" }, pools.map(pool))
      : h("p.pools.muted.small", "No warm pools."),
  ]);
  poll(3000, signal, async () => {
    const count = async (state) =>
      (await get("sandboxes", { state, pageSize: 1 }, signal)).pagination.totalItems;
    const counts = await Promise.all(STATES.map(count));
    show({ counts, pools: (await get("overview", {}, signal)).pools });
  });
  const content = [
    h("h1.unseen", "Overview"),
    h("div.split", chart(null, signal), card(h("a", { href: "#/sandboxes" }, "Sandboxes"), census)),
    flows(null, signal),
  ];
  return { title: "Overview", content };
}

function figure(state, count) {
  return h("div", h(`dt.dot.${state.toLowerCase()}`, state), h("dd", number(count)));
}

function pool({ name, image, size, ready }) {
  return h(
    "li",
    h("span.line", h("strong", name), " ", h("span.muted", `pool of ${image}`)),
    h("span.muted", `${ready} of ${size} ready`),
    h("progress", { max: size || 1, value: ready, "aria-label": `Pool ${name}` }),
  );
}
