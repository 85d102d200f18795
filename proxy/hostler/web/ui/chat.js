import { call, events } from "./api.js";
import { byId, element, offer, seconds } from "./dom.js";

let models = [], running = null;

export function offerModels(all) {
  models = all.filter((model) => model.variants.some(chats));
  offer("model", models.map((model) => [model.name, model.name]));
  byId("both").parentElement.hidden = formats().length < 2;
}

const chats = (variant) => !variant.problem && (variant.task ?? "chat") === "chat";

function formats() {
  const variants = models.find((model) => model.name === byId("model").value)?.variants.filter(chats) ?? [];
  return ["mlx", "gguf"].filter((format) => variants.some((variant) => variant.format === format));
}

async function ask(model, content, signal) {
  const tag = element("span", ""), thought = element("p", "soft"), text = element("p", ""), foot = element("small", "", "Waiting");
  byId("replies").append(element("div", "", tag, thought, text, foot));
  const sent = performance.now();
  let first = 0, last = 0;
  try {
    const body = { model, messages: [{ role: "user", content }], max_tokens: 1024, stream: true, stream_options: { include_usage: true } };
    const reply = await call("/v1/chat/completions", body, signal), format = reply.headers.get("x-hostler-format");
    Object.assign(tag, format && { className: `tag ${format}`, textContent: format });
    foot.textContent = "";
    for await (const event of events(reply)) {
      if (event.error) throw new Error(event.error.message);
      const delta = event.choices[0]?.delta ?? {};
      if (delta.content || delta.reasoning_content) first ||= last = performance.now();
      if (event.choices.length) last = performance.now();
      thought.append(delta.reasoning_content ?? "");
      text.append(delta.content ?? "");
      const tokens = event.usage?.completion_tokens, speed = tokens > 1 && last > first && ((tokens - 1) / (last - first)) * 1000;
      if (first) foot.textContent = `first token in ${seconds((first - sent) / 1000)}${speed ? `, ${speed.toFixed(1)} tokens/s` : ""}`;
    }
  } catch (error) {
    Object.assign(foot, signal.aborted ? { textContent: "Stopped" } : { className: "error", textContent: error.message });
  }
}

byId("model").addEventListener("change", () => offerModels(models));
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || running) return;
  event.preventDefault();
  byId("chat").requestSubmit();
});
byId("chat").addEventListener("submit", async (event) => {
  event.preventDefault();
  const name = byId("model").value;
  if (running || !name) return running?.abort();
  running = new AbortController();
  byId("send").textContent = "Stop";
  byId("replies").replaceChildren();
  const names = byId("both").checked && formats().length > 1 ? formats().map((format) => `${name}:${format}`) : [name];
  await Promise.all(names.map((each) => ask(each, byId("prompt").value, running.signal)));
  running = null;
  byId("send").textContent = "Send";
});
