// The chosen gang: why it waits, where each member is, its sub-groups and its recent cycles.

import { choice, nodeLink } from "./address.js";
import { byId, fill, h } from "./dom.js";
import { eviction } from "./evictions.js";
import { badge, counted, dotted, number } from "./format.js";
import { factsOf } from "./lists.js";
import { queueLink } from "./teams.js";
import { cycles } from "./waterfall.js";

const TONES = { Running: "good", Damaged: "bad", HalfBound: "bad" };

export function showGang(gang, now) {
  byId("gang").hidden = !gang;
  fill(byId("gang"), gang && h("div", { "data-key": gang.id }, describe(gang, now)));
}

function describe(gang, now) {
  const { id, phase, queue, quorum, waiting, members, membersInAll, evictions } = gang;
  const facts = waiting ? factsOf(waiting) : dotted(counted(membersInAll, "pod"), quorum > 1 && `quorum ${quorum}`);
  return [
    h("div.bar", {}, h("h2.title", {}, id), choice("a", "gang", id, {}, "Close")),
    queue
      ? h(
        "div.line",
        {},
        phase && phase !== "Pending" && badge(phase, TONES[phase]),
        waiting && badge(waiting.reason),
        h("span.dim", {}, queueLink(queue), ` · ${facts}`),
      )
      : h("p.dim", {}, "Nothing of this name waits or runs now."),
    waiting && h("p.message", {}, waiting.message),
    evictions.length > 0 && part("losses", "Evictions", h("ol", {}, evictions.map((each) => h("li", { "data-key": each.key }, eviction(each))))),
    members.length > 0 && part("members", `Members (${number(membersInAll)})`, table(members, membersInAll)),
    h(
      "div",
      { id: "outline", "data-key": "outline" },
      outline("Later stages", gang.stages.map((text) => [0, text])),
      outline("Sub-groups", gang.subgroups),
    ),
    part("cycles", "Recent cycles", cycles(gang.cycles, waiting, now)),
  ];
}

const part = (id, title, body) => h("div.part", { id, "data-key": id }, h("h3", {}, title), body);

function outline(title, lines) {
  const items = lines.map(([depth, text]) => h("li.message", { "--depth": depth }, text));
  return lines.length > 0 && h("div.part", {}, h("h3", {}, title), h("ol", {}, items));
}

function table(members, inAll) {
  const row = ({ name, state, node, gpus, cards }) => h(
    "tr",
    { "data-key": name },
    h("td", {}, name),
    h("td.dim", {}, state),
    h("td", {}, node ? nodeLink(node) : "–"),
    h("td", {}, gpus || "–", cards.map((card) => h("code.block", {}, card))),
  );
  const head = h("tr", {}, ["Pod", "State", "Node", "Cards"].map((each) => h("th", { scope: "col" }, each)));
  return [
    h("div.scroll", {}, h("table.grid", {}, h("thead", {}, head), h("tbody", {}, members.map(row)))),
    inAll > members.length && h("p.note", {}, `and ${counted(inAll - members.length, "more member")}`),
  ];
}
