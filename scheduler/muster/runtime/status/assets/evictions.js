// Who lost room to whom, and why.

import { gangLink, nodeLink } from "./address.js";
import { h } from "./dom.js";
import { age, badge, counted, dotted, number } from "./format.js";
import { showList } from "./lists.js";
import { queueLink } from "./teams.js";

const MOST_NODES = 4;

export const showEvictions = (list) => showList("evictions", list, eviction, ["Nothing was evicted lately.", "No eviction matches."]);

export function eviction({ id, queue, seconds, grounds, message, pods, partial, nodes, lostGpuSeconds, byGang, recalled }) {
  const facts = dotted(counted(pods, partial ? "spare pod" : "pod"), `${age(seconds)} ago`);
  const where = nodes.slice(0, MOST_NODES).map((name, at) => [at > 0 && ", ", nodeLink(name)]);
  return [
    h("div.line", {}, gangLink(id), badge(grounds, "warn"), h("span.end.dim", {}, queueLink(queue), ` · ${facts}`)),
    h("p.message", {}, message),
    h(
      "p.note",
      {},
      "From ",
      where,
      nodes.length > MOST_NODES && " and more",
      `, losing ${number(lostGpuSeconds / 3600)} GPU-hours.`,
      byGang && [" See ", gangLink(byGang), "."],
      recalled && " As recorded in its namespace, whose users can edit that.",
    ),
  ];
}
