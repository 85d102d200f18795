// Everything from Hostler reaches the page through these, as text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, classes, ...children) {
  const node = document.createElement(tag);
  node.className = classes;
  node.append(...children.filter((child) => child != null));
  return node;
}

export function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function portion(classes, share) {
  const node = element("div", classes);
  node.style.width = `${share * 100}%`;
  return node;
}

const shown = new Map();

// Redraws only when the data changed, and keeps the keyboard's place.
export function show(id, data, draw) {
  const text = JSON.stringify(data);
  if (shown.get(id) === text) return;
  shown.set(id, text);
  const box = byId(id), focus = box.contains(document.activeElement) && document.activeElement.dataset.place;
  box.replaceChildren(...draw());
  if (focus) [...box.querySelectorAll("[data-place]")].find((each) => each.dataset.place === focus)?.focus();
}

export function offer(id, options) {
  const chosen = byId(id).value;
  show(id, options, () => options.map(([value, label]) => new Option(label, value, false, value === chosen)));
}

export const size = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`);
export const seconds = (value) => (value < 1 ? `${Math.round(value * 1000)} ms` : `${value.toFixed(1)} s`);
export const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { hour12: false });
