// The headline figures, and each queue against its guarantee.

import { byId, choice, colourOf, counted, fill, h, number, percent, swatch } from "./dom.js";

const MOST_ROWS = 1000;

export function showFigures({ gpus, nodes, pendingPods, reasons }) {
  const all = gpus.allocated + gpus.held + gpus.free + gpus.unavailable;
  const waiting = Object.values(reasons).reduce((sum, count) => sum + count, 0);
  const share = all ? `${Math.round((100 * gpus.allocated) / all)}% of ` : "of ";
  const scattered = gpus.free_in_used_nodes + gpus.free_in_used_cards;
  const figure = (title, value, note) =>
    h("div", {}, h("dt", {}, title), h("dd", {}, h("b", {}, number(value)), h("span.dim", {}, note)));
  fill(
    byId("figures"),
    figure("GPUs in use", gpus.allocated, `${share}${number(all)}, on ${counted(nodes, "node")}`),
    figure("Free", gpus.free, `${number(gpus.held)} held, ${number(gpus.unavailable)} unavailable`),
    figure("Fragmented", scattered, `at most ${number(gpus.most_free_on_a_node)} free on a node`),
    figure("Waiting", waiting, `with ${counted(pendingPods, "pending pod")}`),
  );
}

export function showQueues(queues) {
  const picker = byId("resource");
  const names = new Set(queues.flatMap((queue) => Object.keys(queue.resources)));
  fill(picker, [...names].map((name) => h("option", {}, name)));
  const resource = picker.value;
  const amounts = queues.map((queue) => queue.resources[resource] ?? {});
  const scale = amounts.reduce((most, each) => Math.max(most, size(each.used), size(each.guarantee)), 1);
  const promised = amounts.some((each) => each.guarantee);
  const rest = queues.length - MOST_ROWS;
  fill(
    byId("queues"),
    queues.slice(0, MOST_ROWS).map((queue, at) => row(queue, amounts[at], scale, promised)),
    rest > 0 && h("tr", {}, h("td.dim", { colspan: 5 }, `and ${number(rest)} more`)),
  );
}

const size = (figure) => figure?.[0] ?? 0;

function row(queue, { used, guarantee, limit }, scale, promised) {
  // Where nobody is guaranteed a resource, nobody borrows it.
  const own = promised ? Math.min(size(used), size(guarantee)) : size(used);
  const meter = h(
    "div.meter",
    { "--colour": colourOf(queue.name) },
    h("i", { "--share": percent(own / scale) }),
    h("i.striped", { "--share": percent((size(used) - own) / scale) }),
    guarantee && h("span.mark", { "--share": percent(size(guarantee) / scale) }),
  );
  const name = choice("a", "queue", queue.name, { title: queue.name }, swatch(queue.name), queue.name);
  return h(
    "tr",
    {},
    h("td.name", { "--depth": queue.depth }, name),
    queue.problem ? h("td.problem", {}, queue.problem) : h("td", {}, meter),
    h("td.number", {}, used?.[1] ?? "–", guarantee && h("span.dim", {}, ` / ${guarantee[1]}`)),
    h("td.number.dim", {}, limit?.[1] ?? "–"),
    h(queue.waiting ? "td.number" : "td.number.dim", {}, number(queue.waiting)),
  );
}
