"""A scripted engine that serves the model "bench" at almost no cost of its own.

    free_engine.py --port PORT
        A plain OpenAI server on loopback.
    free_engine.py --host FILE.sock --parallel N --slot-save-path FOLDER
        A stand-in for a llama-server that Hostler starts. It also answers /props and /slots, and ignores other flags.

A prompt that ends in `tokens=N gap_ms=M` gets N tokens, M milliseconds apart.
"""

import argparse
import asyncio
import json
import re
from functools import cache, partial
from pathlib import Path

import httptools
import msgspec
import uvloop

HOST = "127.0.0.1"
MODEL = "bench"
WORD = b"zq7"  # the text of every token, which clients count

_PROMPT_TOKENS = 10
_SAVED_TOKENS = 26
_LIFETIME_SECONDS = 3600  # It exits by itself, in case whoever started it is gone.

_SCRIPT = re.compile(rb"tokens=(\d+) gap_ms=(\d+)")
_SLOT_ROUTE = re.compile(r"/slots/(\d+)\?action=(save|restore|erase)")
_COMMON = {"id": "chatcmpl-0", "created": 1, "model": MODEL, "system_fingerprint": "b0"}
_TOKEN_TEXT = " " + WORD.decode()


class StreamOptions(msgspec.Struct):
    include_usage: bool = False


class ChatRequest(msgspec.Struct):
    """The fields that shape a reply. Decoding them costs the same in whatever order a proxy writes the body."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    timings_per_token: bool = False


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _event(data: bytes) -> bytes:
    """Frames one server-sent event as one HTTP chunk."""
    payload = b"data: %b\n\n" % data
    return b"%x\r\n%b\r\n" % (len(payload), payload)


def _chunk(choices: list[dict], **extra: object) -> bytes:
    return compact({**_COMMON, "object": "chat.completion.chunk", "choices": choices, **extra})


def _choice(delta: dict, finish_reason: str | None = None) -> dict:
    return {"index": 0, "delta": delta, "finish_reason": finish_reason}


def _usage(tokens: int) -> dict:
    return {"prompt_tokens": _PROMPT_TOKENS, "completion_tokens": tokens, "total_tokens": _PROMPT_TOKENS + tokens}


def _timings(tokens: int) -> dict:
    """The running counts that llama-server sends, with its fields and numbers as long as its own."""
    return {
        "cache_n": 0,
        "prompt_n": _PROMPT_TOKENS,
        "prompt_ms": 31.417,
        "prompt_per_token_ms": 3.1417000000000006,
        "prompt_per_second": 318.29900996275904,
        "predicted_n": tokens,
        "predicted_ms": 104.729,
        "predicted_per_token_ms": 10.472900000000001,
        "predicted_per_second": 95.48453627934956,
    }


# The events are encoded ahead of time, so that the engine's own work stays out of the measurements.
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_ROLE = _event(_chunk([_choice({"role": "assistant", "content": ""})]))
_TOKEN = _event(_chunk([_choice({"content": _TOKEN_TEXT})]))
_FINISH = _event(_chunk([_choice({}, "stop")]))
_DONE = _event(b"[DONE]") + b"0\r\n\r\n"


@cache
def _token_with_timings(number: int) -> bytes:
    return _event(_chunk([_choice({"content": _TOKEN_TEXT})], timings=_timings(number)))


@cache
def _usage_event(tokens: int, with_timings: bool) -> bytes:
    if with_timings:
        return _event(_chunk([], usage=_usage(tokens), timings=_timings(tokens)))
    return _event(_chunk([], usage=_usage(tokens)))


class Connection(asyncio.Protocol):
    """One client's connection. httptools calls the `on_` methods as it parses a request."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._parser = httptools.HttpRequestParser(self)
        self._url = ""
        self._body_parts: list[bytes] = []

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._url = url.decode()

    def on_body(self, part: bytes) -> None:
        self._body_parts.append(part)

    def on_message_complete(self) -> None:
        body = b"".join(self._body_parts)
        self._body_parts = []
        if self._parser.get_method() != b"POST":
            self._answer_get()
        elif slot_route := _SLOT_ROUTE.fullmatch(self._url):
            self._answer_slots(int(slot_route[1]), slot_route[2], body)
        else:
            self._answer_chat(body)

    def _answer_get(self) -> None:
        if self._url.endswith("/models"):
            self._reply({"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": MODEL}]})
        elif self._url.startswith("/health"):
            self._reply({"status": "ok"})
        elif self._url == "/props" and self._arguments.host:
            self._reply({"total_slots": self._arguments.parallel})
        else:
            self._refuse(404, "File Not Found")

    def _answer_slots(self, slot: int, action: str, body: bytes) -> None:
        """Saves, restores or erases a slot as llama-server does. A saved cache is a file of a few bytes."""
        if action == "erase":
            self._reply({"id_slot": slot, "n_erased": _SAVED_TOKENS})
            return
        name = json.loads(body)["filename"]
        file = self._arguments.slot_save_path / name
        if action == "save":
            size = file.write_bytes(b"a KV cache")
            self._reply({"id_slot": slot, "filename": name, "n_saved": _SAVED_TOKENS, "n_written": size})
        elif file.exists():
            size = len(file.read_bytes())
            self._reply({"id_slot": slot, "filename": name, "n_restored": _SAVED_TOKENS, "n_read": size})
        else:
            self._refuse(400, "Unable to restore slot, no available space in KV cache or invalid slot save file")

    def _answer_chat(self, body: bytes) -> None:
        request = msgspec.json.decode(body, type=ChatRequest)
        tokens, gap_ms = _read_script(body)
        if request.stream:
            self._transport.write(_STREAM_HEAD + _ROLE)
            self._stream(request, 0, tokens, gap_ms)
            return
        message = {"role": "assistant", "content": _TOKEN_TEXT * tokens}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        self._reply({**_COMMON, "object": "chat.completion", "choices": [choice], "usage": _usage(tokens)})

    def _stream(self, request: ChatRequest, sent: int, tokens: int, gap_ms: int) -> None:
        """Writes the tokens after the first `sent`, and ends the stream. After each gap, a timer calls it again."""
        while sent < tokens and not self._transport.is_closing():
            sent += 1
            self._transport.write(_token_with_timings(sent) if request.timings_per_token else _TOKEN)
            if gap_ms:
                asyncio.get_running_loop().call_later(gap_ms / 1000, self._stream, request, sent, tokens, gap_ms)
                return
        if self._transport.is_closing():
            return
        usage = b""
        if request.stream_options and request.stream_options.include_usage:
            usage = _usage_event(tokens, request.timings_per_token)
        self._transport.write(_FINISH + usage + _DONE)

    def _refuse(self, status: int, message: str) -> None:
        self._reply({"error": {"code": status, "message": message}}, status)

    def _reply(self, value: object, status: int = 200) -> None:
        payload = compact(value)
        head = b"HTTP/1.1 %d OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self._transport.write(head % (status, len(payload)) + payload)


def _read_script(body: bytes) -> tuple[int, int]:
    """Returns the tokens and the gap that a prompt asks for. A prompt without a script gets one token at once."""
    start = body.rfind(b"tokens=")
    script = _SCRIPT.match(body, start) if start >= 0 else None
    if script is None:
        return 1, 0
    return int(script[1]), int(script[2])


async def serve(arguments: argparse.Namespace) -> None:
    loop = asyncio.get_running_loop()
    connection = partial(Connection, arguments)
    if arguments.host:
        await loop.create_unix_server(connection, arguments.host, backlog=4096)
    else:
        await loop.create_server(connection, HOST, arguments.port, backlog=4096)
    await asyncio.sleep(_LIFETIME_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    address = parser.add_mutually_exclusive_group(required=True)
    address.add_argument("--port", type=int, help="a port on loopback")
    address.add_argument("--host", help="the path of a Unix socket")
    parser.add_argument("--parallel", type=int, default=1)
    parser.add_argument("--slot-save-path", type=Path)
    arguments, _ = parser.parse_known_args()
    uvloop.run(serve(arguments))


if __name__ == "__main__":
    main()
