// The headline figures, and each queue against its guarantee. The table's rows add up to the figures.

import { chosen } from "./address.js";
import { byId, fill, h } from "./dom.js";
import { counted, number, percent, sum } from "./format.js";
import { colourOf, OTHERS, queueLink, swatch } from "./teams.js";

const MOST_ROWS = 1000;
const GPU = "nvidia.com/gpu";
const GPU_PARTS = 1e6; // The unit of a GPU quota.

export function showFigures({ gpus, nodes, waitingPods, reasons }) {
  const all = gpus.allocated + gpus.held + gpus.free + gpus.unavailable;
  const share = all ? `${Math.round((100 * gpus.allocated) / all)}% of ` : "of ";
  const scattered = gpus.free_in_used_nodes + gpus.free_in_used_cards;
  const figure = (title, value, note) =>
    h("div", {}, h("dt", {}, title), h("dd", {}, h("b", {}, number(value)), h("span.dim", {}, note)));
  fill(
    byId("figures"),
    figure("GPUs in use", gpus.allocated, `${share}${number(all)}, on ${counted(nodes, "node")}`),
    figure("Free", gpus.free, `${number(gpus.held)} held, ${number(gpus.unavailable)} unavailable`),
    figure("Fragmented", scattered, `at most ${number(gpus.most_free_on_a_node)} free on a node`),
    figure("Waiting", sum(Object.values(reasons)), `with ${counted(waitingPods, "pending pod")}`),
  );
}

export function showQueues({ queues, otherSchedulers, missingQueues }) {
  const [picker, resource] = [byId("resource"), chosen("resource")];
  const names = new Set(queues.flatMap((queue) => Object.keys(queue.resources)));
  const option = (value, text) => h("option", { value, "data-key": value }, text);
  fill(picker, option("", "GPUs"), [...names].map((name) => option(name, `quota of ${name}`)));
  if (picker.value !== resource) picker.value = resource;
  const amounts = queues.map((queue) => (resource ? queue.resources[resource] ?? {} : onNodes(queue)));
  const scale = amounts.reduce((most, each) => Math.max(most, size(each.bound) + size(each.held), size(each.guarantee)), 1);
  const promised = amounts.some((each) => each.guarantee);
  const row = (queue, at) => h(
    "tr",
    { "data-key": queue.name },
    h("td.name", { "--depth": queue.depth }, queueLink(queue.name)),
    queue.problem ? h("td.problem", {}, queue.problem) : h("td", {}, meter(queue.name, amounts[at], scale, promised)),
    cells(amounts[at], queue.waiting),
  );
  const rest = (title, each) => (each.gpus.allocated || each.gpus.held || each.waiting) > 0 && h(
    "tr",
    { "data-key": title },
    h("td.name.dim", { title }, swatch(""), title),
    h("td", {}),
    cells(resource ? {} : onNodes(each), each.waiting),
  );
  fill(
    byId("queues"),
    queues.slice(0, MOST_ROWS).map(row),
    queues.length > MOST_ROWS && h("tr", {}, h("td.dim", { colspan: 6 }, `and ${number(queues.length - MOST_ROWS)} more`)),
    rest("no such queue", missingQueues),
    !resource && rest(OTHERS, otherSchedulers),
  );
}

const size = (figure) => figure?.[0] ?? 0;

/** A queue's GPUs as the map has them, in the form of a quota: [amount, text]. */
function onNodes({ gpus, resources }) {
  const figure = (count) => [count * GPU_PARTS, number(count)];
  return { ...resources?.[GPU], bound: figure(gpus.allocated), held: figure(gpus.held) };
}

const cells = ({ bound, held, guarantee, limit }, waiting) => [
  h("td.number", {}, bound?.[1] ?? "–", guarantee && h("span.dim", {}, ` / ${guarantee[1]}`)),
  h(size(held) ? "td.number" : "td.number.dim", {}, held?.[1] ?? "–"),
  h("td.number.dim", {}, limit?.[1] ?? "–"),
  h(waiting ? "td.number" : "td.number.dim", {}, number(waiting)),
];

function meter(name, { bound, held, guarantee }, scale, promised) {
  // Where nobody is guaranteed a resource, nobody borrows it.
  const own = promised ? Math.min(size(bound), size(guarantee)) : size(bound);
  return h(
    "div.meter",
    { "--colour": colourOf(name) },
    h("i", { "--share": percent(own / scale) }),
    h("i.striped", { "--share": percent((size(bound) - own) / scale) }),
    size(held) > 0 && h("i.held", { "--share": percent(size(held) / scale) }),
    guarantee && h("span.mark", { "--share": percent(size(guarantee) / scale) }),
  );
}
