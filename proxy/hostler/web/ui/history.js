// The stored requests, newest first. Each opens to its tries and its details.

import { get } from "./api.js";
import { byId, element, empty, notify, portion, setText, show, tag } from "./dom.js";
import { cacheWords, rereadWords } from "./misses.js";
import { clock, count, joined, seconds, speed } from "./words.js";

const PHASES = ["queue", "load", "prefill", "decode"];
const PAGE_ROWS = 30;

let rows = [];
let next = null;
let latestSeen;
let hasOlderPages = false;
let searches = 0; // Each search has a number, so that a slow answer can't replace that of a later one.

export async function drawHistory({ requests }) {
  setText("reread", rereadWords(requests));
  // New rows would push away what the reader is looking at.
  const isBeingRead = hasOlderPages || byId("requests").querySelector("details[open]");
  const latest = JSON.stringify(requests.at(-1) ?? null);
  if (latest === latestSeen || isBeingRead) return;
  latestSeen = latest;
  await search(null);
}

/** Shows the first page, or adds the one that begins at `before`. */
async function search(before) {
  const number = ++searches;
  const filters = { search: byId("history-search").value };
  if (byId("history-outcome").value) filters.outcome = byId("history-outcome").value;
  const found = [];
  let page = { next: before };
  // Hostler looks at only so many rows for one page, so a rare word may take several.
  do {
    page = await get("/hostler/requests", { ...filters, limit: PAGE_ROWS, ...(page.next && { before: page.next }) });
    if (number !== searches) return;
    found.push(...page.requests.toReversed());
  } while (page.next && found.length < PAGE_ROWS);

  hasOlderPages = before !== null;
  rows = hasOlderPages ? [...rows, ...found] : found;
  next = page.next;
  const nothing = filters.search || filters.outcome ? "No request matches." : "No requests yet.";
  show("requests", rows.length ? rows : [nothing], (row) => (row === nothing ? empty(nothing) : requestRow(row)));
  byId("older").hidden = !next;
  setText("history-problem", page.history_problem ?? "");
}

function requestRow(request) {
  const name = request.model || request.asked_name || "(not read)";
  const who = joined(request.key, request.client, request.priority === "background" && "background");
  const summary = element("summary", "entry",
    element("span", "soft", clock(request.time)),
    element("div", "", element("b", "", name), " ", tag(request.format), element("small", "", who)),
    outcomeOf(request),
    phasesOf(request.seconds));
  return element("details", "", summary, detailOf(request));
}

function outcomeOf(request) {
  if (request.error) return element("div", "error", request.error_message || request.error);
  const tokens = `${count(request.prompt_tokens)} in, ${count(request.cached_tokens)} cached, ${count(request.output_tokens)} out`;
  const tries = request.attempts.length > 1 && `${request.attempts.length} tries`;
  const words = request.outcome === "cancelled" ? "the client left" : request.prompt_tokens ? tokens : request.api;
  return element("div", "", words, element("small", "", joined(tries, cacheWords(request))));
}

const totalOf = (times) => PHASES.reduce((sum, phase) => sum + times[phase], 0);

function phaseWords(times) {
  const shown = PHASES.filter((phase) => times[phase] >= 0.0005);
  return joined(...shown.map((phase) => `${phase} ${seconds(times[phase])}`));
}

/** Draws the phases as a bar, whose full width stands for `whole` seconds. */
function phasesOf(times, whole = totalOf(times)) {
  const parts = PHASES.filter((phase) => times[phase] > whole / 500).map((phase) => portion(phase, times[phase] / whole));
  return element("div", "", element("div", "split", ...parts), element("small", "", phaseWords(times)));
}

function detailOf(request) {
  const whole = totalOf(request.seconds);
  const facts = [
    ["Took", seconds(whole)],
    ["First token", request.ttft_seconds !== null && seconds(request.ttft_seconds)],
    ["Speed", request.tokens_per_second !== null && `${speed(request.tokens_per_second)} tokens/s`],
    ["Predicted", request.predicted_seconds && phaseWords(request.predicted_seconds)],
    ["Asked for", request.asked_name],
    ["Left out", request.dropped_messages && `the oldest ${request.dropped_messages} messages`],
    ["Error", request.error && `${request.status} ${request.error}`],
    ["API", request.api],
    ["Id", request.id],
  ];
  const known = facts.filter(([, value]) => value);
  const list = element("dl", "", ...known.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))));
  return element("div", "detail", ...request.attempts.map((each, index) => tryRow(each, index, whole)), list);
}

function tryRow(attempt, index, whole) {
  const tone = { ok: "good", paused: "paused", cancelled: "idle" }[attempt.outcome] ?? "bad";
  return element("div", "try",
    element("span", "soft", `Try ${index + 1}`),
    element("div", "", attempt.worker, element("small", "", joined(attempt.reason, attempt.resumes && "resumed", attempt.cached_tokens && `${count(attempt.cached_tokens)} cached`))),
    element("span", `key ${tone}`, attempt.outcome),
    phasesOf(attempt.seconds, whole));
}

const searchOrSayWhyNot = (before) => search(before).catch((error) => notify(error.message));

byId("history-search").addEventListener("input", () => searchOrSayWhyNot(null));
byId("history-outcome").addEventListener("change", () => searchOrSayWhyNot(null));
byId("older").addEventListener("click", () => searchOrSayWhyNot(next));
