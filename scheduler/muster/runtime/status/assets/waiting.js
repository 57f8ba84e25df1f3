// What waits and why, longest wait first.

import { addressWith, age, byId, choice, chosen, counted, fill, h, number, swatch } from "./dom.js";

const FAULTS = ["InvalidSpec", "Unsupported", "Refused", "SchedulerError", "TimedOut"];

function tone(reason) {
  if (FAULTS.includes(reason)) return "bad";
  return ["Unschedulable", "WaitingForAutoscaler"].includes(reason) ? "warn" : "calm";
}

export function showReasons(reasons) {
  const queue = chosen("queue");
  const counts = { ...(chosen("reason") && { [chosen("reason")]: 0 }), ...reasons };
  fill(
    byId("reasons"),
    queue && choice("a.chip", "queue", queue, {}, swatch(queue), `in ${queue} ×`),
    Object.keys(counts)
      .sort()
      .map((each) => choice(`a.chip.${tone(each)}`, "reason", each, {}, each, h("b", {}, number(counts[each])))),
  );
}

export function showWaiting({ rows, matches, more }, filtered) {
  fill(byId("waiting"), rows.map(row));
  const nothing = filtered ? "Nothing that waits matches." : "Nothing waits.";
  fill(
    byId("waiting-count"),
    !matches && nothing,
    rows.length < matches && `The ${rows.length} oldest of ${number(matches)}. `,
    more && h("a", { href: addressWith("all", "1") }, "Show more"),
  );
}

function row({ id, kind, queue, pods, quorum, seconds, reason, message }) {
  const size = kind === "Gang" ? `${counted(pods, "pod")}${quorum ? `, quorum ${quorum}` : ""}` : kind;
  return h(
    "li",
    {},
    h(
      "div.line",
      {},
      choice("a.id", "gang", id, { title: id }, id),
      h(`span.badge.${tone(reason)}`, {}, reason),
      h("span.dim.end", {}, swatch(queue), `${queue} · ${size} · ${age(seconds)}`),
    ),
    h("p.message", {}, message),
  );
}
