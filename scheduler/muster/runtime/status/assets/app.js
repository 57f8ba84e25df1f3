// Fetches the page's data, again every few seconds while it is in view, and hands it to the panels.

import { addressWith, byId, chosen, fill, h } from "./dom.js";
import { showMap, showNode } from "./map.js";
import { showOutline } from "./outline.js";
import { showFigures, showQueues } from "./queues.js";
import { showCycles } from "./waterfall.js";
import { showReasons, showWaiting } from "./waiting.js";

const PERIOD_MS = 3000;
const PATIENCE_MS = 30000;
const TYPING_MS = 200;
const ROWS = { few: 25, all: 500 };

class Standby extends Error {}

let latest = 0;
let timer;
let shown = { overview: null, nodes: [] };

async function get(route, query = {}) {
  const address = `status/${route}?${new URLSearchParams(query)}`;
  const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.status === 503) throw new Standby((await response.json()).leader ?? "");
  if (!response.ok && response.status !== 404) throw new Error(`it answered ${response.status}`);
  return response.json();
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  const [gang, node] = [chosen("gang"), chosen("node")];
  const filters = { text: byId("waiting-filter").value.trim(), queue: chosen("queue"), reason: chosen("reason") };
  try {
    const overview = await get("overview");
    const [nodes, waiting, outline, cycles, detail] = await Promise.all([
      overview.at === shown.overview?.at ? shown.nodes : get("map"),
      get("waiting", { ...filters, limit: chosen("all") ? ROWS.all : ROWS.few }),
      gang ? get("gang", { name: gang }) : {},
      gang ? get("cycles", { name: gang }) : [],
      node && get("node", { name: node }),
    ]);
    if (turn !== latest) return;
    // With the default queue alone, the teams are the namespaces.
    if (!shown.overview && overview.queues.length === 1) byId("team").value = "namespace";
    shown = { overview, nodes };
    showNotice(null);
    showFigures(overview);
    showQueues(overview.queues);
    showReasons(overview.reasons);
    showWaiting(waiting, Object.values(filters).some(Boolean));
    showMap(nodes);
    showNode(node, detail);
    showOutline(outline);
    showCycles(gang, cycles);
    fill(byId("freshness"), `As of ${new Date(1000 * overview.at).toLocaleTimeString("sv")}`);
  } catch (error) {
    if (turn !== latest) return;
    showNotice(error);
  }
  timer = setTimeout(() => document.hidden || refresh(), PERIOD_MS);
}

function showNotice(error) {
  const standby = error instanceof Standby;
  const [notice, main] = [byId("notice"), document.querySelector("main")];
  notice.hidden = !error;
  main.hidden = standby || !shown.overview;
  main.classList.toggle("stale", Boolean(error));
  if (standby) fill(byId("freshness"), "Standby");
  if (standby && error.message) {
    // A replica's identity is its pod's name, an underscore and a suffix.
    const command = `kubectl -n NAMESPACE port-forward ${error.message.split("_")[0]} 10251`;
    fill(notice, "This replica stands by. The leader is ", h("b", {}, error.message), ":", h("pre", {}, command));
  } else if (error) {
    fill(notice, standby ? "No replica leads yet." : `Muster cannot be reached: ${error.message}. Still trying.`);
  }
}

function follow() {
  byId("gang").value = chosen("gang");
  return refresh();
}

byId("gang").addEventListener("change", ({ target }) => {
  const name = target.value.trim();
  location.hash = addressWith("gang", !name || name.includes("/") ? name : `default/${name}`);
});
byId("waiting-filter").addEventListener("input", () => {
  clearTimeout(timer);
  timer = setTimeout(refresh, TYPING_MS);
});
byId("resource").addEventListener("change", () => showQueues(shown.overview.queues));
byId("team").addEventListener("change", refresh);
byId("node-filter").addEventListener("input", () => showMap(shown.nodes));
addEventListener("resize", () => shown.overview && showMap(shown.nodes));
addEventListener("hashchange", async ({ oldURL }) => {
  const before = new URLSearchParams(new URL(oldURL).hash.slice(1));
  await follow();
  for (const [key, panel] of [["node", "node"], ["gang", "cycles"]]) {
    if (chosen(key) && chosen(key) !== before.get(key)) {
      byId(panel).firstElementChild?.scrollIntoView({ block: "nearest" });
    }
  }
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
follow();
