// A gang's recent cycles, newest first, each on a time axis of its own.

import { h } from "./dom.js";
import { age, badge, counted, dated, dotted, percent } from "./format.js";

const QUEUE_WAIT = "queue wait";
const TONES = { bound: "good", held: "calm", waiting: "warn", evicted: "warn" };
const MOST_PLUGINS = 4;

export function cycles(records, waiting, now) {
  // A wait for victims or for an autoscaler begins between cycles, and a suspended Job has none.
  const [newest] = records;
  const outdated = waiting && newest?.reason !== waiting.reason && !(newest?.whole.end_ns > now * 1e9);
  return [
    outdated && h("article", { "data-key": "now" }, h("div.line", {}, badge("now")), cause(waiting)),
    records.map(cycle),
    !newest && h("p.note", {}, "This leader has no cycle of it on record."),
  ];
}

const cause = ({ reason, message }) => message && h("p.message", {}, reason && `${reason}: `, message);

function cycle(record, index) {
  const { traceId, outcome, members, whole, binds, bindsInAll, plugins, links, decision } = record;
  const slowest = Object.entries(plugins).sort((a, b) => b[1] - a[1]).slice(0, MOST_PLUGINS);
  const summary = h(
    "summary",
    {},
    h(
      "span.line",
      {},
      badge(outcome, TONES[outcome] ?? "bad"),
      h("span", {}, dotted(counted(members, "pod"), outcome !== "evicted" && duration(whole.end_ns - whole.start_ns))),
      h("span.end.dim", {}, dated(whole.end_ns / 1e9)),
    ),
  );
  const details = h(
    "details",
    { open: index ? undefined : "" },
    summary,
    cause(record),
    outcome !== "evicted" && waterfall(record),
    bindsInAll > binds.length && h("p.note", {}, `and ${counted(bindsInAll - binds.length, "faster bind")}`),
    binds.map((each) => each.error && h("p.problem", {}, `${each.pod} failed to bind: ${each.error}`)),
    decision.length > 0 && h("ol.decision", {}, decision.map((line) => h(line.startsWith(" ") ? "li.inner" : "li", {}, line.trim()))),
    slowest.length > 0 && h("p.note", {}, slowest.map(([name, s]) => `${name} ${duration(s * 1e9)}`).join(", ")),
    h("p.note", {}, "trace ", h("code", {}, traceId)),
    links.map((each) => h("p.note", {}, "submitted in ", h("code", {}, each))),
  );
  return h("article", { "data-key": `${traceId} ${whole.end_ns}` }, details);
}

function waterfall({ whole, stages, binds }) {
  // A queue wait can be a million times longer than the work, so it stays off the axis.
  const start = Math.min(...stages.filter((each) => each.name !== QUEUE_WAIT).map((each) => each.start_ns));
  const length = Math.max(whole.end_ns - start, 1);
  const span = (label, times, tone) => [
    h(tone ? "span.label.inner" : "span.label", { title: label }, label),
    h("span.number.dim", {}, duration(times.end_ns - times.start_ns)),
    label === QUEUE_WAIT
      ? h("span.dim", {}, "not to scale")
      : h("span.axis", {}, h(tone ? `i.${tone}` : "i", {
        "--from": percent((times.start_ns - start) / length),
        "--share": percent((times.end_ns - times.start_ns) / length),
      })),
  ];
  return h(
    "div.waterfall",
    {},
    stages.map((each) => span(each.name, each)),
    binds.map((each) => span(`${each.pod} on ${each.node}`, each, each.error ? "bad" : "good")),
  );
}

function duration(ns) {
  if (ns >= 60e9) return age(ns / 1e9);
  return ns >= 1e9 ? `${(ns / 1e9).toFixed(1)} s` : `${(ns / 1e6).toFixed(2)} ms`;
}
