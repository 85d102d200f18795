// Everything from Hostler reaches the page through these, as text nodes.

export const byId = (id) => document.getElementById(id);

/** Makes an element. Children that are null, false or empty are left out. */
export function element(tag, classes, ...children) {
  const node = document.createElement(tag);
  node.className = classes;
  node.append(...children.filter(Boolean));
  return node;
}

export function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Makes one part of a bar. */
export function portion(classes, share) {
  const node = element("div", classes);
  node.style.width = `${share * 100}%`;
  return node;
}

export const tag = (format) => format && format !== "other" && element("span", "tag", format);
export const empty = (...words) => element("p", "empty", ...words);

export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

const drawn = new WeakMap();

/**
 * Makes a box show one node for each item. The node of an item that has not changed stays as it is, and with it any
 * selected text, open detail or focus. A redrawn control gets the focus back by its `data-place`.
 */
export function show(id, items, draw) {
  const box = byId(id);
  const place = box.contains(document.activeElement) ? document.activeElement.dataset.place : undefined;
  const earlier = drawn.get(box) ?? new Map();
  const nodes = new Map();
  for (const item of items) {
    let key = JSON.stringify(item);
    while (nodes.has(key)) key += "'";
    nodes.set(key, earlier.get(key) ?? draw(item));
  }
  for (const [key, node] of earlier) {
    if (!nodes.has(key)) node.remove();
  }
  let next = box.firstChild;
  for (const node of nodes.values()) {
    if (node === next) next = next.nextSibling;
    else box.insertBefore(node, next);
  }
  drawn.set(box, nodes);
  if (place && !box.contains(document.activeElement)) {
    box.querySelector(`[data-place="${CSS.escape(place)}"]`)?.focus();
  }
}

/** Fills a picker with pairs of a value and a label. What is chosen stays chosen, even once it is no longer offered. */
export function offer(id, options) {
  const chosen = byId(id).value;
  const isGone = chosen && !options.some(([value]) => value === chosen);
  const all = isGone ? [[chosen, `${chosen} (unavailable)`], ...options] : options;
  show(id, all, ([value, label]) => new Option(label, value));
  if (chosen && byId(id).value !== chosen) byId(id).value = chosen;
}

/** Shows a message above the page until it is closed, or until an empty one replaces it. */
export function notify(message) {
  setText("notice-text", message);
  byId("notice").hidden = !message;
}
