// How numbers, times and reasons are written, which is the same in every panel.

import { h } from "./dom.js";

const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const FAULTS = ["InvalidSpec", "Unsupported", "Refused", "SchedulerError", "TimedOut"];

export const number = (value) => NUMBERS.format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => `${(100 * share).toFixed(2)}%`;
export const sum = (values) => values.reduce((total, each) => total + each, 0);
export const dotted = (...facts) => facts.flat().filter(Boolean).join(" · ");
export const dated = (seconds) => new Date(1000 * seconds).toLocaleString("sv");

export function age(seconds) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= size) return `${Math.floor(seconds / size)} ${unit}`;
  }
  return `${Math.floor(Math.max(seconds, 0))} s`;
}

export function toneOf(reason) {
  if (FAULTS.includes(reason)) return "bad";
  return ["Unschedulable", "WaitingForAutoscaler"].includes(reason) ? "warn" : "calm";
}

export const badge = (text, tone = toneOf(text)) => h(`span.badge.${tone}`, {}, text);
