// Sends a prompt to a model, or to both of its formats at once. The figures are Hostler's own, from its records.

import { call, events } from "./api.js";
import { byId, element, offer } from "./dom.js";
import { joined, seconds, speed } from "./words.js";

const MAX_TOKENS = 1024;

let models = [];
let cards = [];
let sending = null; // The controller that stops the replies, while any is running.

export function drawChat({ listed, requests, running }) {
  models = listed.filter((model) => model.capabilities.includes("completion"));
  offer("model", models.map((model) => [model.id, model.id]));
  offerComparison();
  for (const card of cards) {
    const record = requests.find((request) => request.id === card.id);
    const open = running.find((request) => request.id === card.id);
    if (record) card.figures.textContent = figuresOf(record);
    else if (open) card.figures.textContent = open.waits_for ? `Waiting for ${open.waits_for}` : `On ${open.worker}`;
  }
}

function figuresOf(record) {
  return joined(
    record.outcome === "cancelled" && "Stopped",
    record.ttft_seconds !== null && `first token in ${seconds(record.ttft_seconds)}`,
    record.tokens_per_second !== null && `${speed(record.tokens_per_second)} tokens/s`,
    record.worker,
  );
}

function formats() {
  const chosen = models.find((model) => model.id === byId("model").value);
  return ["mlx", "gguf"].filter((format) => chosen?.formats.includes(format));
}

function offerComparison() {
  byId("both").parentElement.hidden = formats().length < 2;
}

async function ask(model, content, signal) {
  // By this id its record is found, even if it is stopped before Hostler has sent anything.
  const id = `page-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(16)}`;
  const thought = element("p", "soft");
  const text = element("p", "");
  const figures = element("small", "", "Waiting");
  byId("replies").append(element("div", "", element("b", "", model), thought, text, figures));
  cards.push({ id, figures });
  const body = { model, messages: [{ role: "user", content }], max_tokens: MAX_TOKENS, stream: true };
  try {
    const reply = await call("/v1/chat/completions", { body, signal, headers: { "x-request-id": id } });
    for await (const event of events(reply)) {
      if (event.error) throw new Error(event.error.message);
      const delta = event.choices[0]?.delta ?? {};
      thought.append(delta.reasoning_content ?? "");
      text.append(delta.content ?? "");
    }
  } catch (error) {
    if (!signal.aborted) figures.before(element("p", "error", error.message));
  }
}

async function send() {
  const name = byId("model").value;
  const compares = byId("both").checked && formats().length > 1;
  const names = compares ? formats().map((format) => `${name}:${format}`) : [name];
  sending = new AbortController();
  cards = [];
  byId("send").textContent = "Stop";
  byId("replies").replaceChildren();
  await Promise.all(names.map((each) => ask(each, byId("prompt").value, sending.signal)));
  sending = null;
  byId("send").textContent = "Send";
}

byId("model").addEventListener("change", offerComparison);
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || sending) return;
  event.preventDefault();
  byId("chat").requestSubmit();
});
byId("chat").addEventListener("submit", (event) => {
  event.preventDefault();
  if (sending) sending.abort();
  else send();
});
