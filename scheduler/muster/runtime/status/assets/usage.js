// GPUs in use over time, stacked by team, and each team's GPU-hours. It has a slower pace of its own.

import { choice, chosen } from "./address.js";
import { byId, fill, h, svg } from "./dom.js";
import { dated, number, sum } from "./format.js";
import { colourOf, swatch } from "./teams.js";

const FOLDED = "(other)";
const PATIENCE_MS = 30000;
const FIGURES = { used: "Used", borrowed: "Borrowed", lost: "Lost to eviction", held: "Held idle" };

let asked = "";
let due = 0;

export async function showUsage(by) {
  const query = String(new URLSearchParams({ seconds: byId("period").value || 86400, by, queue: chosen("queue"), namespace: chosen("namespace") }));
  if (query === asked && performance.now() < due) return;
  [asked, due] = [query, Infinity];
  // The notice at the top says when Muster cannot be reached.
  const usage = await fetch(`status/usage?${query}`, { signal: AbortSignal.timeout(PATIENCE_MS) })
    .then((response) => (response.ok ? response.json() : null))
    .catch(() => null);
  if (query !== asked) return;
  due = usage ? performance.now() + 1000 * Math.min((usage.end - usage.start) / 60, 60) : 0;
  if (usage) fill(byId("usage"), usage.teams.length ? [chart(usage), table(usage)] : h("p.dim", {}, "No GPU was used in this time."));
}

const teamOf = (name) => (name === FOLDED ? "" : name);

function chart({ start, end, by, teams }) {
  const totals = teams[0].gpus.map((_, at) => sum(teams.map((each) => each.gpus[at])));
  const peak = Math.max(...totals);
  const top = roundedUp(peak);
  const time = (seconds) => dated(seconds).slice(5, end - start < 600 ? 19 : 16);
  const column = (total, at) => {
    let y = top;
    const present = teams.filter((each) => each.gpus[at] > 0);
    const lines = [`${time(start + ((end - start) * at) / totals.length)}: ${number(total)} GPUs`];
    lines.push(...present.map((each) => `${each.name}: ${number(each.gpus[at])}`));
    const part = ({ name, gpus }) => svg("rect", { x: at + 0.06, width: 0.88, y: (y -= gpus[at]), height: gpus[at], fill: colourOf(teamOf(name)) });
    return svg("g", {}, svg("title", {}, lines.join("\n")), present.map(part));
  };
  const label = `GPUs in use by ${by}, from ${dated(start)} to ${dated(end)}: at most ${number(peak)}, and lastly ${number(totals.at(-1))}. The table has each one's GPU-hours.`;
  return h(
    "div.chart",
    {},
    h("div.scale", { "aria-hidden": true }, [top, top / 2, 0].map((each) => h("span", {}, number(each)))),
    svg(
      "svg",
      { viewBox: `0 0 ${totals.length} ${top}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
      [0, top / 2, top].map((y) => svg("line", { x2: totals.length, y1: y, y2: y })),
      totals.map(column),
    ),
    h("div.times", { "aria-hidden": true }, [start, end].map((each) => h("span", {}, time(each)))),
  );
}

/** To a number whose half is round too. */
function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find((each) => each * unit >= value - 1e-9);
}

function table({ by, teams }) {
  const row = ({ name, hours }) => h(
    "tr",
    { "data-key": name },
    h("td", {}, name === FOLDED ? [swatch(""), name] : choice("a.team", by, name, {}, swatch(name), name)),
    Object.keys(FIGURES).map((each) => h(hours[each] ? "td.number" : "td.number.dim", {}, number(hours[each]))),
  );
  const titles = Object.values(FIGURES).map((each) => h("th.number", { scope: "col" }, each));
  return h("table.grid", {}, h("thead", {}, h("tr", {}, h("th", { scope: "col" }, "GPU-hours"), titles)), h("tbody", {}, teams.map(row)));
}
