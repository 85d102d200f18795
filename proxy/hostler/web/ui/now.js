// The first view: what runs and waits, who has the memory, the machines, and the latest speeds.

import { drawCharts } from "./chart.js";
import { byId, element, empty, portion, setText, show } from "./dom.js";
import { clock, count, joined, seconds, size } from "./words.js";

const PHASE_WORDS = { queue: "waiting", paused: "paused", load: "loading", prefill: "reading", decode: "writing" };
const MOST_RUNNING = 20;
const MOST_SWAPS = 3;
const MOST_CAUSES = 5;
const COLOURS = 6;

export function drawNow({ status, listed, requests, running }) {
  drawWelcome(status, listed);
  drawRunning(running, status);
  drawCharts(requests);
  byId("memory-card").hidden = !status;
  byId("machines-card").hidden = !status || status.machines.length < 2;
  if (status) {
    drawMemory(status);
    show("machines", status.machines, machineRow);
  }
}

/** While no model can be served, says why not, or else how to get one. */
function drawWelcome(status, listed) {
  const variants = status?.models.flatMap((model) => model.variants) ?? [];
  const canServe = status ? variants.some((variant) => !variant.problem) : listed.length > 0;
  byId("welcome").hidden = canServe;
  if (canServe) return;
  const causes = status ? causesOf(status, variants) : ["This key may use none of the models that are there."];
  setText("welcome-title", causes.length ? "No model can be served" : "No models yet");
  show("causes", causes.slice(0, MOST_CAUSES), (cause) => element("p", "error", cause));
  byId("advice").hidden = causes.length > 0;
}

function causesOf(status, variants) {
  const down = status.machines.filter((machine) => machine.problem);
  return [...new Set([
    ...down.map((machine) => `The ${machine.kind === "attached" ? "server" : "machine"} ${machine.name} ${machine.problem}.`),
    ...variants.map((variant) => variant.problem),
    ...status.skipped.map((file) => `${file.path} ${file.reason}`),
  ])];
}

function drawRunning(running, status) {
  const onWorkers = running.filter((request) => request.worker).length;
  const waiting = Math.max(running.length - onWorkers, status?.queued ?? 0);
  setText("running-words", running.length ? `${onWorkers} running · ${waiting} waiting` : "");
  const shown = running.slice(0, MOST_RUNNING);
  show("running", shown.length ? shown : [null], (request) => (request ? runningRow(request) : empty("Nothing is running.")));
  const more = onWorkers + waiting - shown.length;
  setText("running-more", running.length && more > 0 ? `and ${count(more)} more` : "");
}

function runningRow(request) {
  const who = joined(request.key, request.client, request.priority === "background" && "background");
  return element("div", "entry",
    element("div", "", element("b", "", request.model || "being read"), element("small", "", who)),
    element("span", `key ${request.phase}`, PHASE_WORDS[request.phase] ?? request.phase),
    element("div", "", progressWords(request), request.share !== null && request.phase !== "decode" && progressBar(request)),
    element("span", "soft right", seconds(request.age_seconds)));
}

function progressWords(request) {
  if (request.waits_for) return `waits for ${request.waits_for}`;
  if (request.phase === "decode") return `about ${count(request.output_chunks)} tokens, on ${request.worker}`;
  const share = request.share === null ? "" : `${Math.round(request.share * 100)}% `;
  return request.worker ? `${share}on ${request.worker}` : "";
}

const progressBar = (request) => element("div", "split well", portion(request.phase, request.share));

function drawMemory({ memory, workers, swaps }) {
  setText("memory-words", `${size(memory.reserved_bytes)} of ${size(memory.budget_bytes)} reserved`);
  const own = workers.filter((worker) => worker.engine !== "server");
  const coloured = own.map((worker, index) => ({ ...worker, colour: `series-${index % COLOURS}` }));
  const parts = coloured.filter((worker) => worker.memory_bytes).map((worker) => [worker.colour, worker.memory_bytes / memory.budget_bytes]);
  show("memory-bar", parts, ([colour, share]) => portion(colour, share));
  show("workers", own.length ? coloured : [null], workerItem);
  const latestFirst = swaps.slice(-MOST_SWAPS).reverse();
  show("swaps", latestFirst, (swap) => element("p", "", element("span", "soft", `${clock(swap.time)} `), swap.text));
}

function workerItem(worker) {
  if (!worker) return element("li", "soft", "Nothing is loaded. A model loads when a request needs it.");
  const facts = joined(worker.memory_bytes && size(worker.memory_bytes), worker.state, `${worker.in_flight} of ${worker.parallel} slots`);
  return element("li", "", element("span", `key ${worker.colour}`, worker.id), element("small", "", facts));
}

function machineRow(machine) {
  const load = joined(`${machine.in_flight} running`, machine.other_clients && `${machine.other_clients} of other clients`);
  return element("div", "entry",
    element("div", "", element("b", "", machine.name), element("small", "", joined(machine.kind, machine.address))),
    element("span", `key ${machine.problem ? "bad" : "good"}`, machine.problem ? "down" : "up"),
    machine.problem
      ? element("div", "error", `It ${machine.problem}.`)
      : element("div", "", machine.loaded.join(", ") || "nothing known to be loaded", element("small", "", load)));
}
