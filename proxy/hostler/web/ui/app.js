// Asks Hostler how it is, over and over, and has the open view draw the answer.

import { Locked, NotAllowed, get } from "./api.js";
import { drawChat } from "./chat.js";
import { byId, notify, setText } from "./dom.js";
import { drawHistory } from "./history.js";
import { drawLogs } from "./logs.js";
import { drawModels } from "./models.js";
import { drawNow } from "./now.js";

const VIEWS = { now: drawNow, history: drawHistory, models: drawModels, chat: drawChat, logs: drawLogs };
const ADMIN_VIEWS = ["models", "logs"];
const POLL_MS = 700;
// Listing the models has Hostler search the disk, which is worth doing often only while it has found none.
const RESCAN_MS = 30_000;
const RESCAN_WITHOUT_MODELS_MS = 2000;

let isAdmin = true;
let listed = [];
let listedAt = -Infinity;
let configProblem = null;
let wake = () => {};

function openView() {
  const asked = location.hash.slice("#/".length);
  const isOffered = Object.hasOwn(VIEWS, asked) && (isAdmin || !ADMIN_VIEWS.includes(asked));
  const open = isOffered ? asked : "now";
  for (const name of Object.keys(VIEWS)) {
    byId(`${name}-view`).hidden = name !== open;
    const link = document.querySelector(`nav a[href="#/${name}"]`);
    link.ariaCurrent = name === open ? "page" : null;
    link.hidden = !isAdmin && ADMIN_VIEWS.includes(name);
  }
  return open;
}

/** Returns the status, or null for a key that may not administer. */
async function getStatus() {
  try {
    return isAdmin ? await get("/hostler/status") : null;
  } catch (error) {
    if (!(error instanceof NotAllowed)) throw error;
    isAdmin = false;
    return null;
  }
}

async function rescanIfDue() {
  const gap = listed.length ? RESCAN_MS : RESCAN_WITHOUT_MODELS_MS;
  if (performance.now() - listedAt < gap) return;
  listed = (await get("/v1/models")).data;
  listedAt = performance.now();
}

function showConnection(tone, words) {
  byId("connection").className = `key ${tone}`;
  setText("connection", words);
  document.querySelector("main").classList.toggle("stale", tone === "bad");
}

function showLock(isLocked) {
  const changes = isLocked === byId("unlock").hidden;
  byId("unlock").hidden = !isLocked;
  document.querySelector("main").hidden = isLocked;
  document.querySelector("nav").hidden = isLocked;
  if (changes && isLocked) byId("key").focus();
}

async function refresh() {
  try {
    await rescanIfDue();
    const [status, { requests, running }] = await Promise.all([getStatus(), get("/hostler/requests")]);
    showLock(false);
    showConnection("good", "Live");
    const problem = status?.config_problem ?? null;
    if (problem !== configProblem) notify(problem ? `The config was not reloaded: ${problem}` : "");
    configProblem = problem;
    await VIEWS[openView()]({ status, listed, requests, running });
  } catch (error) {
    if (error instanceof Locked) {
      showLock(true);
      showConnection("idle", "Locked");
      setText("refused", sessionStorage.getItem("key") ? "That key was refused." : "");
      // Asking again with the same key would only add to the refusals that Hostler counts.
      await new Promise((resume) => byId("unlock").addEventListener("submit", resume, { once: true }));
    } else {
      console.error(error);
      showConnection("bad", "Disconnected");
    }
  }
}

function refreshWithRescan() {
  listedAt = -Infinity;
  wake();
}

byId("address").textContent = `${location.origin}/v1`;
byId("close-notice").addEventListener("click", () => notify(""));
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  // A pasted key may bring spaces or invisible characters, which no header can hold.
  sessionStorage.setItem("key", byId("key").value.replace(/[^!-~]/g, ""));
  isAdmin = true;
  listedAt = -Infinity;
});
window.addEventListener("focus", refreshWithRescan);
window.addEventListener("hashchange", () => {
  openView();
  refreshWithRescan();
});

while (true) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => {
    wake = resume;
    setTimeout(resume, POLL_MS);
  });
}
