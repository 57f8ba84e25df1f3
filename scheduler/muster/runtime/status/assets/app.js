// Fetches one snapshot, again every few seconds while the page is in view, and hands it to the panels.

import { addressWith, chosen } from "./address.js";
import { byId } from "./dom.js";
import { showEvictions } from "./evictions.js";
import { showGang } from "./gang.js";
import { showFilters, showRunning, showWaiting } from "./lists.js";
import { showMap } from "./map.js";
import { showNode } from "./node.js";
import { noteAnswer, noteFailure, noteRequest } from "./notice.js";
import { showFigures, showQueues } from "./queues.js";
import { showUsage } from "./usage.js";

const PERIOD_MS = 3000;
const PATIENCE_MS = 30000;
const TYPING_MS = 200;
const ROWS = { few: 25, all: 500 };
const ASKED = ["text", "queue", "namespace", "reason", "gang", "node"];
const CONTROLS = [...document.querySelectorAll("[name]:is(input, select)")];

let shown = null;
let timer;
let asking = new AbortController();

async function refresh() {
  clearTimeout(timer);
  asking.abort();
  const { signal } = (asking = new AbortController());
  noteRequest();
  const answer = await ask(signal).catch((error) => signal.aborted || noteFailure(error));
  if (signal.aborted) return;
  timer = setTimeout(() => document.hidden || refresh(), PERIOD_MS);
  if (answer) noteAnswer(answer);
  if (answer?.overview) show({ ...answer, map: answer.map ?? shown.map });
}

/** A replica that does not lead answers with a 503 that says why. */
async function ask(superseded) {
  const query = new URLSearchParams(ASKED.map((key) => [key, chosen(key).trim()]));
  query.set("limit", chosen("all") ? ROWS.all : ROWS.few);
  query.set("mapAt", shown?.mapAt ?? 0);
  const signal = AbortSignal.any([superseded, AbortSignal.timeout(PATIENCE_MS)]);
  const response = await fetch(`status/all?${query}`, { signal });
  if (!response.ok && response.status !== 503) throw new Error(`it answered ${response.status}`);
  return response.json();
}

function show(snapshot) {
  const before = shown;
  const { overview, waiting, running, evictions, map, gang, node } = (shown = snapshot);
  if (chosen("team")) return followTeam(overview.queues);
  // With the default queue alone, the teams are the namespaces.
  const by = (byId("by").value = chosen("by") || (overview.queues.length > 1 ? "queue" : "namespace"));
  showFigures(overview);
  showQueues(overview);
  showFilters();
  showWaiting(waiting);
  showRunning(running);
  showEvictions(evictions);
  showUsage(by);
  showMap(map, by, overview.queues);
  showNode(node, by);
  showGang(gang, overview.at);
  if (node && node.name !== before?.node?.name) reveal(byId("node"));
  if (gang && gang.id !== before?.gang?.id) {
    for (const link of document.querySelectorAll(".rows .line .id[aria-current=true]")) link.closest("li").scrollIntoView({ block: "nearest" });
    reveal(byId("gang"));
  }
}

function reveal(panel) {
  const { top } = panel.getBoundingClientRect();
  if (top < 0 || top > innerHeight * 0.7) panel.scrollIntoView();
}

/** `team=NAME` means the queue of that name, or else the namespace. */
function followTeam(queues) {
  const kind = queues.some((each) => each.name === chosen("team")) ? "queue" : "namespace";
  location.replace(addressWith({ team: "", [kind]: chosen("team"), by: kind }));
}

function follow(delayMs = 0) {
  for (const control of CONTROLS) {
    const value = chosen(control.name) || (control.dataset.usual ?? "");
    if (control.value !== value) control.value = value;
  }
  if (shown) show(shown); // At once, since every link holds the other choices.
  clearTimeout(timer);
  timer = setTimeout(refresh, delayMs);
}

for (const control of CONTROLS) {
  control.addEventListener("input", () => {
    history.replaceState(null, "", addressWith({ [control.name]: control.value }));
    follow(TYPING_MS);
  });
}
addEventListener("hashchange", () => follow());
addEventListener("resize", () => shown && show(shown));
document.addEventListener("visibilitychange", () => document.hidden || refresh());
follow();
