export class Locked extends Error {}

export async function call(path, body, signal = body ? undefined : AbortSignal.timeout(10_000)) {
  const key = sessionStorage.getItem("key");
  const headers = { ...(key && { authorization: `Bearer ${key}` }), ...(body && { "content-type": "application/json" }) };
  const reply = await fetch(path, { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal });
  if (reply.status === 401) throw new Locked();
  if (!reply.ok) throw new Error((await reply.json()).error.message);
  return reply;
}

export const get = async (path) => (await call(path)).json();

export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const whole = (rest + piece.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) if (event.startsWith("data: {")) yield JSON.parse(event.slice(6));
  }
}
