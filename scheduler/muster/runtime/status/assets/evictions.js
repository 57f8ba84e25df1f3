// Who lost room to whom, and why.

import { gangLink, nodeLink } from "./address.js";
import { h } from "./dom.js";
import { age, badge, counted, dotted, number } from "./format.js";
import { showList } from "./lists.js";
import { queueLink } from "./teams.js";

const MOST_NODES = 4;
const GROUNDS = new Map([
  ["Priority", "It has a higher priority."],
  ["Guarantee", "That queue took back its guarantee."],
  ["FairShare", "That queue was below its fair share."],
  ["Overrun", "The victim ran past the end that it had declared."],
  ["Move", "The victim was moved, to gather free GPUs."],
  ["HalfBound", "Released, since only a part of it could be bound."],
  ["RepairTimeout", "Released, since it stayed below its quorum past its repair-timeout."],
  ["LateBind", "Released, since an earlier leader bound it to room that was taken."],
  ["NotAdmitted", "Released, since it had not been admitted."],
]);

export const showEvictions = (list) => showList("evictions", list, eviction, ["Nothing was evicted lately.", "No eviction matches."]);

export function eviction({ id, queue, seconds, grounds, pods, partial, nodes, lostGpuSeconds, byQueue, byGang, recalled }) {
  const facts = dotted(`${counted(pods, partial ? "spare pod" : "pod")}`, `${age(seconds)} ago`);
  const taker = byQueue && ["Its room went to ", byGang && [gangLink(byGang), " of "], "queue ", queueLink(byQueue), ". "];
  const where = nodes.slice(0, MOST_NODES).map((name, at) => [at > 0 && ", ", nodeLink(name)]);
  return [
    h("div.line", {}, gangLink(id), badge(grounds, "warn"), h("span.end.dim", {}, queueLink(queue), ` · ${facts}`)),
    h("p.message", {}, taker, GROUNDS.get(grounds)),
    h(
      "p.note",
      {},
      "From ",
      where,
      nodes.length > MOST_NODES && " and more",
      `, losing ${number(lostGpuSeconds / 3600)} GPU-hours.`,
      recalled && " As recorded in its namespace, whose users can edit that.",
    ),
  ];
}
