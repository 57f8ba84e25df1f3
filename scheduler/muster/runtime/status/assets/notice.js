// Says whether what the page shows can be trusted: how old it is, and who has stopped answering.

import { byId, fill, h } from "./dom.js";
import { age, dated } from "./format.js";

const SLOW_SECONDS = 5;

const now = () => performance.now() / 1000;

let answer = {}; // The last one, which a replica that does not lead gives with no `overview`.
let answeredAt = 0;
let askedAt = null; // Of the oldest request that has had no answer.
let failure = "";
let dataAt = null; // When the data on the page was last known to be true.

export function noteRequest() {
  askedAt ??= now();
}

export function noteAnswer(latest) {
  [answer, answeredAt, askedAt, failure] = [latest, now(), null, ""];
  if (answer.overview) {
    dataAt = now() - answer.staleSeconds;
    fill(byId("freshness"), `As of ${dated(answer.overview.at - answer.staleSeconds).slice(-8)}`);
  } else if (answer.staleSeconds && dataAt !== null) {
    dataAt = Math.min(dataAt, now() - answer.staleSeconds);
  }
  byId("refusal").hidden = !answer.configRefusal;
  fill(byId("refusal"), `This replica has refused its config file, and uses the last good one: ${answer.configRefusal}`);
  showNotice();
}

export function noteFailure(error) {
  failure = error.message;
  showNotice();
}

function showNotice() {
  const words = problem();
  byId("notice").hidden = !words;
  fill(byId("notice"), words);
  const main = document.querySelector("main");
  main.hidden = dataAt === null;
  main.classList.toggle("stale", Boolean(words));
}

// A screen reader is told of the notice once, and not of every second that passes.
const since = (time) => h("b", { "aria-live": "off" }, age(now() - time));

function problem() {
  const stale = dataAt !== null && [" The data below is stale: it is ", since(dataAt), " old."];
  if (failure) return [`Muster cannot be reached: ${failure}. Still trying.`, stale];
  if (askedAt !== null && now() - askedAt > SLOW_SECONDS) return ["Muster has not answered for ", since(askedAt), ".", stale];
  if (answer.staleSeconds) {
    const silent = ["The API server has not answered this replica for ", since(answeredAt - answer.staleSeconds), "."];
    return [silent, stale || " Its data is stale.", !answer.overview && " It schedules nothing meanwhile."];
  }
  if (answer.overview || !answeredAt) return null;
  if (!answer.leader) return ["No replica leads yet.", stale];
  // A replica's identity is its pod's name, an underscore and a suffix.
  const command = `kubectl -n NAMESPACE port-forward ${answer.leader.split("_")[0]} 10251`;
  return ["This replica stands by. The leader is ", h("b", {}, answer.leader), ".", stale, h("pre", {}, command)];
}

setInterval(() => document.hidden || showNotice(), 1000);
