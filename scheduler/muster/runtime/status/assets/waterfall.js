// A gang's recent cycles, newest first, each on a time axis of its own.

import { age, byId, counted, fill, h, percent } from "./dom.js";

const QUEUE_WAIT = "queue wait";
const TONES = { bound: "good", held: "calm", waiting: "warn" };
const MOST_PLUGINS = 4;

export function showCycles(gang, cycles) {
  const empty = gang
    ? `No cycle of ${gang} is on record. Check its namespace: a Job has none until it is admitted.`
    : "Choose a gang that waits or a pod on a node, or type a name.";
  fill(byId("cycles"), cycles.length ? cycles.map(cycle) : h("p.dim", {}, empty));
}

function cycle({ traceId, outcome, members, reason, message, whole, stages, binds, bindsInAll, plugins, links }) {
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
  const slowest = Object.entries(plugins).sort((a, b) => b[1] - a[1]).slice(0, MOST_PLUGINS);
  const ended = new Date(whole.end_ns / 1e6).toLocaleString("sv");
  return h(
    "article",
    {},
    h(
      "div.line",
      {},
      h(`span.badge.${TONES[outcome] ?? "bad"}`, {}, outcome),
      h("span", {}, `${counted(members, "pod")} · ${duration(whole.end_ns - whole.start_ns)}`),
      h("span.dim.end", {}, ended),
    ),
    message && h("p.message", {}, `${reason}: ${message}`),
    h(
      "div.waterfall",
      {},
      stages.flatMap((each) => span(each.name, each)),
      binds.flatMap((each) => span(`${each.pod} on ${each.node}`, each, each.error ? "bad" : "good")),
    ),
    bindsInAll > binds.length && h("p.note", {}, `and ${counted(bindsInAll - binds.length, "more bind")}`),
    binds.map((each) => each.error && h("p.problem", {}, `${each.pod} failed to bind: ${each.error}`)),
    slowest.length > 0 && h("p.note", {}, slowest.map(([name, s]) => `${name} ${duration(s * 1e9)}`).join(", ")),
    h("p.note", {}, "trace ", h("code", {}, traceId)),
    links.map((each) => h("p.note", {}, "submitted in ", h("code", {}, each))),
  );
}

function duration(ns) {
  if (ns >= 60e9) return age(ns / 1e9);
  return ns >= 1e9 ? `${(ns / 1e9).toFixed(1)} s` : `${(ns / 1e6).toFixed(2)} ms`;
}
