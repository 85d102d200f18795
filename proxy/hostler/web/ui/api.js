// The page's requests to Hostler.

export class Locked extends Error {}
export class NotAllowed extends Error {}

const TIMEOUT_MS = 10_000;

/** Sends a GET, or a POST if there is a body. It returns the reply, or throws Hostler's error. */
export async function call(path, { body, signal, headers = {} } = {}) {
  const key = sessionStorage.getItem("key");
  if (key) headers.authorization = `Bearer ${key}`;
  const options = { headers, signal: signal ?? AbortSignal.timeout(TIMEOUT_MS) };
  if (body) {
    headers["content-type"] = "application/json";
    // A POST may wait for a load, which can take minutes.
    Object.assign(options, { method: "POST", body: JSON.stringify(body), signal });
  }
  const reply = await fetch(path, options);
  if (reply.ok) return reply;
  const { message } = (await reply.json()).error;
  if (reply.status === 401) throw new Locked(message);
  if (reply.status === 403) throw new NotAllowed(message);
  throw new Error(message);
}

export async function get(path, parameters) {
  const query = parameters ? `?${new URLSearchParams(parameters)}` : "";
  const reply = await call(path + query);
  return reply.json();
}

/** Yields the JSON events of a streamed reply. */
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) return;
    const whole = (rest + value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) {
      if (event.startsWith("data: {")) yield JSON.parse(event.slice("data: ".length));
    }
  }
}
