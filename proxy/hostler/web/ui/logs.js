// The log. Lines are only ever added below, and none is removed while it is being read, so the text stays in place.

import { get } from "./api.js";
import { byId, element, offer } from "./dom.js";
import { clock } from "./words.js";

const LINES_OF_SOURCE = 300; // Each worker has so many, so that a chatty one can't push out another's.

let model = "";
let last = 0;
let isAtEnd = true;
let linesBySource = new Map();

export async function drawLogs({ status }) {
  offer("log-model", [["", "Everything"], ...status.models.map((each) => [each.name, each.name])]);
  const box = byId("logs");
  if (byId("log-model").value !== model) {
    model = byId("log-model").value;
    last = 0;
    isAtEnd = true;
    linesBySource = new Map();
    box.replaceChildren();
  }
  const answer = await get("/hostler/logs", { model, after: last });
  last = answer.last;

  const selection = document.getSelection();
  const hasSelection = !selection.isCollapsed && box.contains(selection.anchorNode);
  for (const line of answer.lines) {
    const node = element("div", "", element("span", "soft", `${clock(line.time)} ${line.source} `), line.text);
    box.append(node);
    if (!linesBySource.has(line.source)) linesBySource.set(line.source, []);
    linesBySource.get(line.source).push(node);
  }
  if (isAtEnd && !hasSelection) {
    removeOldLines();
    box.scrollTop = box.scrollHeight;
  }
}

function removeOldLines() {
  for (const nodes of linesBySource.values()) {
    while (nodes.length > LINES_OF_SOURCE) nodes.shift().remove();
  }
}

byId("logs").addEventListener("scroll", ({ target: box }) => {
  isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
});
