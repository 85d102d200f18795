// Says in words what requests got from the prompt cache.

const CAUSES = {
  tools_changed: "the client changed its tools",
  system_changed: "the client changed its system prompt",
  message_changed: "the client changed a message",
  template: "the template rewrote the history",
  evicted: "the conversation was evicted",
  engine_too_old: "the engine is too old",
};

/** Returns one request's line, or null if there is nothing to say. */
export function cacheWords(request) {
  const facts = [];
  if (request.cache_source === "disk") facts.push("restored from the disk");
  if (request.cache_miss === "first_turn") facts.push("first turn");
  if (request.reread_tokens) {
    const changed = request.cache_miss === "message_changed";
    const cause = changed ? `the client changed message ${request.changed_message}` : CAUSES[request.cache_miss];
    facts.push(`${request.reread_tokens.toLocaleString()} read again: ${cause}`);
  }
  return facts.join("; ") || null;
}

/** Returns the tokens that these requests read again, by cause and the most first. It is empty if there were none. */
export function rereadWords(requests) {
  const totals = new Map();
  for (const request of requests.filter((each) => each.reread_tokens)) {
    totals.set(request.cache_miss, (totals.get(request.cache_miss) ?? 0) + request.reread_tokens);
  }
  const largestFirst = [...totals].sort((first, second) => second[1] - first[1]);
  const parts = largestFirst.map(([miss, tokens]) => `${tokens.toLocaleString()} because ${CAUSES[miss]}`);
  return parts.length ? `Prompt tokens read again: ${parts.join("; ")}.` : "";
}
