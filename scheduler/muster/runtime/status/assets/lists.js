// What waits and why, in the order in which it would start, and what runs.

import { addressWith, choice, chosen, gangLink } from "./address.js";
import { byId, fill, h } from "./dom.js";
import { age, badge, counted, dotted, number, toneOf } from "./format.js";
import { queueLink, swatch } from "./teams.js";

const FILTERS = ["text", "queue", "namespace"];

export function showFilters() {
  const chip = (key) => choice("a.chip", key, chosen(key), {}, swatch(chosen(key)), `in ${key} ${chosen(key)} ×`);
  fill(byId("filters"), ["queue", "namespace"].filter(chosen).map(chip));
}

export function showWaiting(list) {
  const counts = { ...(chosen("reason") && { [chosen("reason")]: 0 }), ...list.reasons };
  const chip = (each) => choice(`a.chip.${toneOf(each)}`, "reason", each, {}, each, h("b", {}, number(counts[each])));
  fill(byId("reasons"), Object.keys(counts).sort().map(chip));
  showList("waiting", list, waiter, ["Nothing waits.", "Nothing that waits matches."], chosen("reason"));
}

export const showRunning = (list) => showList("running", list, runner, ["Nothing runs.", "Nothing that runs matches."]);

export function showList(name, { rows, matches, more }, row, [nothing, noMatch], ownFilter = "") {
  fill(byId(name), rows.map((each) => h("li", { "data-key": each.key }, row(each))));
  fill(byId(`${name}-total`), number(matches));
  fill(
    byId(`${name}-count`),
    !matches && (ownFilter || FILTERS.some(chosen) ? noMatch : nothing),
    rows.length < matches && `${rows.length} of ${number(matches)} are shown. `,
    more && h("a", { href: addressWith({ all: "1" }) }, "Show more"),
  );
}

/** A waiting workload's place in its queue, its size and its age. */
export function factsOf({ kind, pods, quorum, position, length, seconds }) {
  const size = kind === "Gang" ? `${counted(pods, "pod")}${quorum ? `, quorum ${quorum}` : ""}` : kind;
  return dotted(position && `place ${number(position)} of ${number(length)}`, size, age(seconds));
}

const waiter = (each) => [
  h("div.line", {}, gangLink(each.id), badge(each.reason), h("span.end.dim", {}, queueLink(each.queue), ` · ${factsOf(each)}`)),
  h("p.message", {}, each.message),
];

function runner({ id, queue, pods, nodes, gpus }) {
  const facts = dotted(`${counted(pods, "pod")} on ${counted(nodes, "node")}`, gpus);
  return h("div.line", {}, gangLink(id), h("span.end.dim", {}, queueLink(queue), ` · ${facts}`));
}
