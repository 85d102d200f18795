"""A scripted engine that serves the model "bench" at no cost of its own: `free_engine.py PORT`.

A prompt that ends in `tokens=N gap_ms=M` gets N tokens, M milliseconds apart.
"""

import asyncio
import json
import re
import sys

import httptools
import uvloop

HOST = "127.0.0.1"
WORD = b"zq7"
SCRIPT = re.compile(rb"tokens=(\d+) gap_ms=(\d+)")
COMMON = {"id": "chatcmpl-0", "created": 1, "model": "bench", "system_fingerprint": "b0"}


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def http_chunk(payload: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(payload), payload)


def event(delta: dict | None, finish: str | None = None, **extra: object) -> bytes:
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return http_chunk(
        b"data: %b\n\n" % compact({**COMMON, "object": "chat.completion.chunk", "choices": choices, **extra})
    )


def usage(tokens: int) -> dict:
    return {"prompt_tokens": 10, "completion_tokens": tokens, "total_tokens": tokens + 10}


TOKEN = event({"content": " " + WORD.decode()})
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


class Upstream(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser, self.body = transport, httptools.HttpRequestParser(self), []

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.url = url

    def on_body(self, part):
        self.body.append(part)

    def on_message_complete(self):
        body, self.body = b"".join(self.body), []
        if self.parser.get_method() != b"POST":
            if self.url.endswith(b"/models"):
                return self.reply({"object": "list", "data": [{"id": "bench", "object": "model", "owned_by": "bench"}]})
            return self.reply({"status": "ok"}, 200 if self.url.startswith(b"/health") else 404)
        script = SCRIPT.search(body, max(0, body.rfind(b"tokens=")))
        tokens, gap_ms = map(int, script.groups()) if script else (1, 0)
        if b'"stream":true' in body or b'"stream": true' in body:
            self.transport.write(STREAM_HEAD + event({"role": "assistant", "content": ""}))
            return self.emit(tokens, tokens, gap_ms / 1000, b'"include_usage"' in body)
        message = {"role": "assistant", "content": (" " + WORD.decode()) * tokens}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return self.reply({**COMMON, "object": "chat.completion", "choices": [choice], "usage": usage(tokens)})

    def reply(self, value, status=200):
        payload = compact(value)
        head = b"HTTP/1.1 %d OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self.transport.write(head % (status, len(payload)) + payload)

    def emit(self, left, total, gap, with_usage):
        while left and not self.transport.is_closing():
            self.transport.write(TOKEN)
            left -= 1
            if gap:
                asyncio.get_running_loop().call_later(gap, self.emit, left, total, gap, with_usage)
                return
        if not self.transport.is_closing():
            tail = event({}, "stop") + (event(None, usage=usage(total)) if with_usage else b"")
            self.transport.write(tail + http_chunk(b"data: [DONE]\n\n") + b"0\r\n\r\n")


async def serve(port: int) -> None:
    await asyncio.get_running_loop().create_server(Upstream, HOST, port, backlog=4096)
    await asyncio.sleep(1800)  # in case whoever started it is gone


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
