// The models, with a button to load or unload each variant.

import { call } from "./api.js";
import { byId, element, empty, notify, setText, show, tag } from "./dom.js";
import { count, joined, size } from "./words.js";

const TONES = { ready: "good", unavailable: "bad", failing: "bad", down: "bad", "not loaded": "idle" };

const pending = new Set(); // The places of the buttons whose requests have not been answered.
let latest = null;

export function drawModels({ status }) {
  latest = status;
  const words = byId("model-search").value.toLowerCase().split(/\s+/);
  const matches = (item) => words.every((word) => item.searched.toLowerCase().includes(word));
  const rows = status.models.flatMap((model) => model.variants.map((_, position) => rowOf(model, position, status.workers)));
  const found = rows.filter(matches);
  const nothing = rows.length ? "No model matches." : "There are no models.";
  show("models", found.length ? found : [nothing], (row) => (row === nothing ? empty(nothing) : modelRow(row)));
  setText("models-words", `${count(new Set(found.map((row) => row.name)).size)} of ${count(status.models.length)}`);

  const skipped = status.skipped.map((file) => ({ searched: `${file.path} ${file.reason}` })).filter(matches);
  byId("skipped-box").hidden = !skipped.length;
  setText("skipped-words", `Skipped files: ${count(skipped.length)}`);
  show("skipped", skipped, (file) => element("p", "", file.searched));
}

function rowOf(model, position, workers) {
  const variant = model.variants[position];
  // Another Hostler's variant has a worker here even while it is not loaded there.
  const own = workers.filter((worker) => variant.workers.includes(worker.id));
  const states = own.filter((worker) => worker.engine !== "server" || worker.loaded !== false).map((worker) => worker.state);
  const state = variant.problem ? "unavailable" : states.includes("ready") ? "ready" : (states[0] ?? "not loaded");
  const place = `${position} ${model.name}`;
  return {
    name: model.name,
    base: model.base,
    label: variant.pinned_name ?? `${model.name}, variant ${position + 1}`,
    position,
    place,
    variant,
    state,
    copies: states.length,
    isPending: pending.has(place),
    searched: [model.name, ...model.aliases, variant.format, variant.quantization, variant.engine, variant.machine, variant.task, state].join(" "),
  };
}

function modelRow(row) {
  const { variant } = row;
  const isRemote = variant.engine === "server";
  const build = joined(variant.quantization, variant.bits_per_weight && `${variant.bits_per_weight.toFixed(1)} bits a weight`);
  const facts = joined(
    isRemote ? `on ${variant.machine}` : variant.engine,
    variant.context && `${count(variant.context)} tokens`,
    variant.memory_bytes && size(variant.memory_bytes),
  );
  return element("div", "entry",
    element("div", "", element("b", "", row.name), " ", tag(variant.format), element("small", "", row.base ? `a preset of ${row.base}` : build)),
    element("span", `key ${TONES[row.state] ?? "load"}`, row.copies > 1 ? `${row.state} ×${row.copies}` : row.state),
    variant.problem ? element("div", "error", variant.problem) : element("div", "soft", facts),
    !variant.problem && !isRemote && switchButton(row));
}

function switchButton(row) {
  const action = row.copies ? "Unload" : "Load";
  const button = element("button", "", action);
  button.ariaLabel = `${action} ${row.label}`;
  button.ariaDisabled = row.isPending;
  button.dataset.place = row.place;
  button.addEventListener("click", async () => {
    if (pending.has(row.place)) return;
    pending.add(row.place);
    drawModels({ status: latest });
    try {
      await call(`/hostler/${action.toLowerCase()}`, { body: { model: row.name, variant: row.position } });
    } catch (error) {
      notify(error.message);
    }
    pending.delete(row.place);
  });
  return button;
}

byId("model-search").addEventListener("input", () => latest && drawModels({ status: latest }));
