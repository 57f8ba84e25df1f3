// Nodes and their cards, coloured by team. A few nodes are named tiles; many are drawn on a canvas.
// A node is [name, cards, cpu, outage, windowAt], cards are [count, free, parts],
// and a part is [share, queue, namespace, held].

import { addressWith, choice, chosen } from "./address.js";
import { byId, fill, h } from "./dom.js";
import { counted, dated, dotted, number, percent } from "./format.js";
import { colourOf, OTHERS, subtree, swatch } from "./teams.js";

const MOST_TILES = 96;
const MOST_CARDS = 16;
const MOST_TEAMS = 200;
const CELL_SIZES = [12, 9, 7, 5, 4, 3];
const BEST_HEIGHT = 560;
const TALLEST_CANVAS = 16000;
const HELD_OPACITY = 0.45;
const DIMMED_OPACITY = 0.12;

const canvas = byId("canvas");
let nodeAt = () => undefined;
let drawnFrom = [];

canvas.addEventListener("mousemove", (event) => (canvas.title = nodeAt(event) ?? ""));
canvas.addEventListener("click", (event) => (location.hash = addressWith({ node: nodeAt(event) })));

export function showMap(all, by, queues) {
  const text = chosen("nodes").trim().toLowerCase();
  const column = by === "queue" ? 1 : 2;
  const [below, namespace] = [chosen("queue") && new Set(subtree(queues, chosen("queue"))), chosen("namespace")];
  // Drawing thousands of nodes takes long enough to be worth skipping.
  const ink = getComputedStyle(canvas).color;
  const inputs = [all, column, queues.length, location.hash, byId("tiles").clientWidth, devicePixelRatio, ink];
  if (inputs.every((each, at) => each === drawnFrom[at])) return;
  drawnFrom = inputs;
  const nodes = all.filter(([name, , , outage]) => `${name} ${outage}`.toLowerCase().includes(text));
  const look = (part) => {
    const dimmed = (below && !below.has(part[1])) || (namespace && namespace !== part[2]);
    return [colourOf(part[column]), dimmed ? DIMMED_OPACITY : part[3] ? HELD_OPACITY : 1];
  };
  showLegend(nodes, by, column, queues);
  canvas.hidden = nodes.length <= MOST_TILES;
  const tiles = canvas.hidden ? nodes.map((node) => tile(node, look)) : [];
  fill(byId("tiles"), tiles, !nodes.length && h("p.dim", {}, text ? "No node matches." : "There are no nodes."));
  if (!canvas.hidden) draw(nodes, look);
}

/** Each team's GPUs on these nodes, as the queues' table counts them. */
function showLegend(nodes, by, column, queues) {
  const gpus = new Map();
  for (const [, cards, cpu] of nodes) {
    for (const [count, , parts] of cpu ? [cpu] : cards) {
      for (const part of parts) {
        if (!gpus.has(part[column])) gpus.set(part[column], { used: 0, held: 0 });
        gpus.get(part[column])[part[3] ? "held" : "used"] += cpu ? 0 : count * part[0];
      }
    }
  }
  const parents = new Set(queues.filter((each, at) => queues[at + 1]?.depth > each.depth).map((each) => each.name));
  const chip = ([team, { used, held }]) => {
    const name = by === "queue" && parents.has(team) ? `${team} itself` : team || OTHERS;
    const words = [swatch(team), name, h("b", {}, number(used)), held > 0 && h("span.dim", {}, ` + ${number(held)} held`)];
    return team ? choice("a.chip", by, team, {}, words) : h("span.chip", {}, words);
  };
  const teams = [...gpus].sort((a, b) => b[1].used - a[1].used).slice(0, MOST_TEAMS);
  const rest = gpus.size - teams.length;
  fill(byId("legend"), teams.map(chip), rest > 0 && h("span.key", {}, `and ${counted(rest, "more team")}`));
}

/** One [count, free, parts] for each card, or an even sample where a node has very many. */
function spread([, cards, cpu]) {
  if (cpu) return [cpu];
  const total = cards.reduce((sum, [count]) => sum + count, 0);
  const step = Math.max(total / MOST_CARDS, 1);
  const shown = [];
  let seen = 0;
  for (const each of cards) {
    seen += each[0];
    while ((shown.length + 0.5) * step < seen) shown.push(each);
  }
  return shown;
}

function tile(node, look) {
  const [name, , cpu, outage, windowAt] = node;
  const card = ([, free, parts]) => h(
    cpu ? "span.card.cpu" : "span.card",
    {},
    parts.map((part) => {
      const [colour, opacity] = look(part);
      const title = `${part[1] || OTHERS}, namespace ${part[2]}${part[3] ? ", held" : ""}`;
      return h("i", { title, "--share": percent(part[0]), "--colour": colour, "--opacity": opacity });
    }),
    free > 0 && h("i.free", { "--share": percent(free) }),
  );
  const label = h("span.label", {}, name, cpu && h("span.dim", {}, " · CPU"));
  const cards = h("span.cards", {}, spread(node).map(card));
  const state = outage || (windowAt && `out ${dated(windowAt).slice(5, 16)}`);
  const note = state && h(outage ? "span.label.problem" : "span.label.dim", {}, state);
  return choice("a.tile", "node", name, { title: dotted(name, state) }, label, cards, note);
}

function draw(nodes, look) {
  const width = byId("tiles").clientWidth;
  const layouts = CELL_SIZES.map((cell) => {
    const gap = Math.ceil(cell / 2);
    const [across, down] = [4 * cell + gap, 2 * cell + gap];
    const columns = Math.max(Math.floor(width / across), 1);
    return { cell, across, down, columns, height: down * Math.ceil(nodes.length / columns) };
  });
  const { cell, across, down, columns, height } = layouts.find((each) => each.height <= BEST_HEIGHT) ?? layouts.at(-1);
  const scale = Math.min(devicePixelRatio, TALLEST_CANVAS / height);
  [canvas.width, canvas.height] = [width * scale, height * scale];
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  const theme = getComputedStyle(canvas);
  const [freeColour, lostColour, ink] = ["--free", "--lost", "--ink"].map((name) => theme.getPropertyValue(name));
  const selected = chosen("node");
  const seam = cell > 4 ? 1 : 0;
  let loaded; // Setting a colour parses it.

  nodes.forEach((node, at) => {
    const [left, top] = [(at % columns) * across, Math.floor(at / columns) * down];
    const cards = spread(node);
    const rows = cards.length > 4 ? 2 : 1;
    const perRow = Math.ceil(cards.length / rows);
    const [wide, tall] = [(4 * cell) / perRow, (2 * cell) / rows];
    cards.forEach(([, free, parts], index) => {
      let used = 0;
      const paint = (share, colour, opacity = 1) => {
        if (share < 1e-6) return;
        if (colour !== loaded) pen.fillStyle = loaded = colour;
        pen.globalAlpha = opacity;
        const x = left + (index % perRow) * wide + used * (wide - seam);
        pen.fillRect(x, top + Math.floor(index / perRow) * tall, share * (wide - seam), tall - seam);
        used += share;
      };
      for (const part of parts) paint(part[0], ...look(part));
      paint(free, freeColour);
      paint(1 - used, lostColour);
    });
    if (node[0] === selected) {
      [pen.strokeStyle, pen.globalAlpha, pen.lineWidth] = [ink, 1, 2];
      pen.strokeRect(left, top, 4 * cell, 2 * cell);
    }
  });
  nodeAt = ({ offsetX, offsetY }) => {
    const column = Math.floor(offsetX / across);
    return column < columns ? nodes[Math.floor(offsetY / down) * columns + column]?.[0] : undefined;
  };
}
