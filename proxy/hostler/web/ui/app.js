import { Locked, call, get } from "./api.js";
import { chart } from "./chart.js";
import { offerModels } from "./chat.js";
import { byId, clock, element, offer, portion, seconds, show, size } from "./dom.js";
import { cacheWords, rereadWords } from "./misses.js";

const PHASES = ["queue", "load", "prefill", "decode"], LOG_LINES = 500, ROWS = 30;
const pending = new Set();
let log = { model: "", last: 0, lines: [] }, failure = "";

function drawMemory({ memory, workers, queued }) {
  const flying = workers.reduce((sum, worker) => sum + worker.in_flight, 0);
  byId("memory-words").textContent = `${size(memory.reserved_bytes)} of ${size(memory.budget_bytes)} reserved · ${flying} running · ${queued} queued`;
  const own = workers.filter((worker) => worker.engine !== "server"), sized = own.filter((worker) => worker.memory_bytes);
  show("memory-bar", [sized, memory], () => sized.map((worker) => portion(worker.format, worker.memory_bytes / memory.budget_bytes)));
  show("workers", own, () => own.length
    ? own.map((worker) => element("li", "", element("span", `key ${worker.format}`, worker.id),
      element("span", "soft", ` ${size(worker.memory_bytes)}, ${worker.state}, ${worker.in_flight} of ${worker.parallel} slots`)))
    : [element("li", "soft", "Nothing is loaded. A model loads when a request needs it.")]);
}

function drawMachines({ machines }) {
  byId("machines-card").hidden = machines.length < 2;
  show("machines", machines, () => machines.map((machine) => element("div", "entry",
    element("b", "", machine.name),
    element("span", "soft", [machine.kind, machine.address].filter(Boolean).join(" · ")),
    element("span", "", machine.loaded.join(", ") || "nothing known to be loaded",
      element("small", "", `${machine.in_flight} running` + (machine.other_clients ? `, and ${machine.other_clients} of other clients` : ""))),
    element("span", `key ${machine.problem ? "bad" : "good"}`, machine.problem ? "down" : "up"),
    machine.problem && element("span", "error", `It ${machine.problem}.`))));
}

function drawModels({ models, workers }) {
  const rows = models.flatMap((model) => model.variants.map((variant) =>
    ({ name: model.name, ...variant, states: workers.filter((worker) => worker.model === model.name && worker.variant === variant.key && (worker.engine !== "server" || worker.loaded !== false || worker.state === "down")).map((worker) => worker.state) })));
  show("models", [rows, [...pending]], () => rows.length
    ? rows.map(modelRow)
    : [element("p", "empty", "No models yet. Get one with ", element("code", "", "hostler pull REPO"), ".")]);
}

function modelRow(row) {
  const state = row.problem ? "unavailable" : row.states.includes("ready") ? "ready" : (row.states[0] ?? "not loaded");
  const tone = { ready: "good", unavailable: "bad", failing: "bad", down: "bad", "not loaded": "idle" }[state] ?? "busy";
  const build = [row.quantization, row.bits_per_weight && `${row.bits_per_weight.toFixed(1)} bits a weight`].filter(Boolean).join(", ");
  const facts = [row.engine === "server" ? `on ${row.machine}` : row.engine, row.context && `${row.context.toLocaleString()} tokens`, row.memory_bytes && size(row.memory_bytes)];
  return element("div", "entry",
    element("b", "", row.name),
    element("span", "", element("span", `tag ${row.format}`, row.format), ` ${build || row.source}`),
    element("span", "soft", facts.filter(Boolean).join(" · ")),
    element("span", `key ${tone}`, state + (row.states.length > 1 ? ` ×${row.states.length}` : "")),
    row.problem ? element("span", "error", row.problem) : row.engine === "server" ? null : switchButton(row));
}

function switchButton(row) {
  const action = row.states.length ? "unload" : "load", model = row.pinned_name ?? `${row.name}:${row.format}`;
  const button = element("button", "", row.states.length ? "Unload" : "Load");
  Object.assign(button, { ariaLabel: `${button.textContent} ${model}`, ariaDisabled: pending.has(row.key) });
  button.dataset.place = model;
  button.addEventListener("click", async () => {
    if (pending.has(row.key)) return;
    pending.add(row.key);
    button.ariaDisabled = true;
    failure = await call(`/hostler/${action}`, { model }).then(() => "", (error) => error.message);
    pending.delete(row.key);
    const mine = failure;
    setTimeout(() => { if (failure === mine) failure = ""; }, 20_000);
  });
  return button;
}

function drawRequests(requests) {
  const rows = requests.slice(-ROWS).reverse(), total = (request) => PHASES.reduce((sum, phase) => sum + request.seconds[phase], 0);
  byId("reread").textContent = rereadWords(requests);
  show("requests", rows, () => rows.length ? rows.map((request) => {
    const phases = PHASES.filter((phase) => request.seconds[phase] >= 0.001);
    const tokens = request.prompt_tokens ? `${request.prompt_tokens} in, ${request.cached_tokens} cached, ${request.output_tokens} out` : null;
    const cache = cacheWords(request);
    return element("div", "entry",
      element("span", "soft", clock(request.time)),
      element("span", "", request.model || "unknown model", " ", request.format ? element("span", `tag ${request.format}`, request.format) : null,
        request.outcome === "ok" ? element("small", "", tokens ?? request.api) : element("small", "error", request.error ?? request.outcome),
        cache && element("small", "", cache)),
      element("span", "", request.worker ?? "", element("small", "", request.reason)),
      element("div", "", element("div", "split", ...phases.map((phase) => portion(phase, request.seconds[phase] / total(request)))),
        element("small", "", phases.map((phase) => `${phase} ${seconds(request.seconds[phase])}`).join(" · "))));
  }) : [element("p", "empty", "No requests yet. Try a prompt below.")]);
}

async function followLog(models) {
  offer("log-model", [["", "Everything"], ...models.map((model) => [model.name, model.name])]);
  const model = byId("log-model").value, box = byId("logs");
  if (model !== log.model) log = { model, last: 0, lines: [] };
  const { lines, last } = await get(`/hostler/logs?${new URLSearchParams({ model, after: log.last })}`);
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  log = { model, last, lines: [...log.lines, ...lines].slice(-LOG_LINES) };
  show("logs", [model, log.lines.length, log.lines.at(-1)], () =>
    log.lines.length ? log.lines.flatMap((line) => [element("span", "soft", `${clock(line.time)} ${line.source} `), `${line.text}\n`]) : ["Nothing yet."]);
  if (atEnd) box.scrollTop = box.scrollHeight;
}

function announce(tone, words, notice) {
  if (byId("connection").textContent !== words) Object.assign(byId("connection"), { className: tone, textContent: words });
  if (byId("notice").textContent !== notice) Object.assign(byId("notice"), { hidden: !notice, textContent: notice });
  document.querySelector("main").classList.toggle("stale", tone === "bad");
}

function lock(locked) {
  const changes = locked === byId("unlock").hidden;
  byId("unlock").hidden = !locked;
  document.querySelector("main").hidden = locked;
  if (changes) (locked ? byId("key") : document.querySelector("main")).focus();
}

async function refresh() {
  try {
    const [status, { requests }] = await Promise.all([get("/hostler/status"), get("/hostler/requests")]);
    lock(false);
    announce("good", "Live", failure || (status.config_problem ? `The config was not reloaded: ${status.config_problem}` : ""));
    drawMemory(status);
    drawMachines(status);
    drawModels(status);
    drawRequests(requests);
    chart("speed", requests, "tokens_per_second", (value) => value.toFixed(value < 10 ? 1 : 0));
    chart("ttft", requests, "ttft_seconds", seconds);
    offerModels(status.models);
    await followLog(status.models);
  } catch (error) {
    if (!(error instanceof Locked)) return announce("bad", "Disconnected", "Hostler doesn't answer. This page goes on when it is back.");
    lock(true);
    announce("", "Locked", sessionStorage.getItem("key") ? "That key was refused." : "");
  }
}

byId("address").textContent = `${location.origin}/v1`;
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.replace(/[^!-~]/g, ""));
});
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, 700));
}
