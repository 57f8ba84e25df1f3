// The chosen node: its pods, and its cards where Muster can tell them apart.

import { choice, gangLink } from "./address.js";
import { byId, fill, h } from "./dom.js";
import { badge, dotted, number } from "./format.js";
import { swatch } from "./teams.js";

export function showNode(node, by) {
  fill(byId("node"), node && h("div", { "data-key": node.name }, describe(node, by)));
}

function describe(node, by) {
  const title = h("div.line", {}, h("h3", {}, node.name), node.outage && badge(node.outage, "bad"), choice("a.end", "node", node.name, {}, "Close"));
  if (node.message) return [title, h("p.dim", {}, node.message)];
  const cards = [...node.sliced, ...node.claimable];
  return [
    title,
    h("p.note", {}, dotted(`${node.outage ? "Unused" : "Free"}: ${node.free.join(", ")}`, node.taints)),
    node.windows.map((each) => h("p.note", {}, each)),
    node.problem && h("p.problem", {}, node.problem),
    h("ol.pods.scroll", {}, node.pods.map((each) => pod(each, by))),
    cards.length > 0 && h("ol.devices.scroll", {}, cards.map(card)),
  ];
}

const pod = (each, by) => h(
  "li.line",
  { "data-key": each.id },
  gangLink(each.gang, swatch(each[by]), each.id),
  each.state && badge(each.state),
  h("span.end.dim", {}, each.gpus, each.cards.length > 0 && ` on card ${each.cards.join(", ")}`),
);

const card = ({ name, uuid, model, fault, free, uses }) => h(
  "li.line",
  { "data-key": name },
  h("span.id", {}, name),
  h("span.dim", {}, model),
  fault && badge(fault, "bad"),
  h("span.end.dim", {}, dotted(uses, free > 0 && `${number(100 * free)}% free`) || "unavailable"),
  uuid && h("code.block", {}, uuid),
);
