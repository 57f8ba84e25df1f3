// A team is a queue or a namespace. Each has one colour, and its link narrows every panel to it.

import { choice } from "./address.js";
import { h } from "./dom.js";

export const OTHERS = "other schedulers";

const PALETTE = [
  "#4c78e8", "#f0993a", "#2fb39a", "#d9609f", "#9470e0", "#8db63c", "#e2604f", "#3db4dd", "#c9a92c",
];
const colours = new Map([["", "#8a919e"]]);

/** A team keeps its colour while the page is open. Other schedulers' pods are grey. */
export function colourOf(team) {
  const next = colours.size - 1;
  if (!colours.has(team)) {
    colours.set(team, PALETTE[next] ?? `hsl(${(next * 137.5) % 360} 55% ${48 + 8 * (next % 3)}%)`);
  }
  return colours.get(team);
}

export const swatch = (team) => h("span.swatch", { "--colour": colourOf(team) });

export const queueLink = (name) => choice("a.team", "queue", name, { title: name }, swatch(name), name);

/** The names of a queue and of those below it. `queues` has each before those below it. */
export function subtree(queues, name) {
  const at = queues.findIndex((each) => each.name === name);
  const end = queues.findIndex((each, index) => index > at && each.depth <= queues[at]?.depth);
  return at < 0 ? [name] : queues.slice(at, end < 0 ? undefined : end).map((each) => each.name);
}
