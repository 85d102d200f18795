"""The HTTP side of both workers, on a Unix socket. Hostler always asks for a stream, and cancels by hanging up."""

import base64
import json
import re
import socket
import struct
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer
from typing import Any

from .model import Body, Generation, Job, Model, Refusal
from .reply import Reply


class Server(ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, path: str, model: Model, turn: AbstractContextManager[Any] | None = None) -> None:
        """`turn` is held around each use of a model that serves one request at a time."""
        super().__init__(path, partial(Handler, model, turn or nullcontext()))

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    def __init__(self, model: Model, turn: AbstractContextManager[Any], *args: Any) -> None:
        self._model, self._turn, self._streaming = model, turn, False
        super().__init__(*args)

    def log_message(self, format: str, *args: Any) -> None:
        """Hostler logs the requests."""

    def do_GET(self) -> None:
        if self.path == "/props":
            return self._answer(200, {"total_slots": self._model.batch})
        return self._answer(200 if self.path == "/health" else 404, {})

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            if self.path == "/apply-template":
                return self._answer(200, {"prompt": self._model.render(body)})
            if self.path == "/tokenize":
                return self._answer(200, {"tokens": self._model.tokens(body["content"])})
            with self._turn:
                if asked := re.fullmatch(r"/slots/(\d+)\?action=(save|restore)", self.path):
                    file = Path(str(self.server.server_address)).with_name(body["filename"])
                    if asked[2] == "save":
                        return self._answer(200, {"n_saved": self._model.save(int(asked[1]), file)})
                    return self._answer(200, {"n_restored": self._model.restore(int(asked[1]), file)})
                if self.path == "/v1/embeddings":
                    return self._answer(200, _embeddings(self._model, body))
                return self._generate(body, chat=self.path == "/v1/chat/completions")
        except ConnectionError:
            raise
        except Exception as error:  # before the stream it is the request's fault: templates and schemas raise all kinds
            if self._streaming and not isinstance(error, Refusal):
                raise
            refusal = error if isinstance(error, Refusal) else Refusal(f"{type(error).__name__}: {error}")
            said = {"message": str(refusal), "type": refusal.code, "code": refusal.code}
            if self._streaming:
                return self._send({"error": {**said, "code": refusal.status}})
            return self._answer(refusal.status, {"error": said})

    def _generate(self, body: Body, chat: bool) -> None:
        body.pop("prompt" if chat else "messages", None)
        self._envelope = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if chat else "text_completion",
            "created": int(time.time()),
            "model": body["model"],
        }
        read = cached = written = 0
        last: list[Body] = []
        for index, own in enumerate(_choices(body)):
            self._send(*last)
            job = Job(own, self._hung_up)
            generation = self._model.generate(job)
            reply = self._write(job, generation, index)
            nothing: Body = {"delta": {}} if chat else {"text": ""}
            last = [self._chunk(index, nothing, reply.finish_reason)]
            written += reply.tokens
            if index % body.get("n", 1) == 0:
                read, cached = read + generation.prompt_tokens, cached + generation.cached_tokens
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        usage_chunk = {
            **self._envelope,
            "choices": [],
            "usage": {**usage, "prompt_tokens_details": {"cached_tokens": cached}},
        }
        self._send(*last, usage_chunk, "[DONE]")  # in one write, so that no death comes between them

    def _write(self, job: Job, generation: Generation, index: int) -> Reply:
        if not self._streaming:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self._streaming = True
        if "messages" in job.body:
            self._send(self._chunk(index, {"delta": {"role": "assistant", "content": ""}}))
        reply = Reply(self._model, job, generation.opening)
        for step in generation.steps:
            if choice := step and reply.feed(step):
                cached = generation.cached_tokens
                counts = {"cache_n": cached, "prompt_n": generation.prompt_tokens - cached, "predicted_n": reply.tokens}
                self._send({**self._chunk(index, choice), "timings": counts})
            else:
                self.wfile.write(b": keepalive\n\n")
            if reply.finish_reason:
                generation.steps.close()
                return reply
        raise ConnectionAbortedError

    def _chunk(self, index: int, output: Body, finish_reason: str | None = None) -> Body:
        return {**self._envelope, "choices": [{"index": index, **output, "finish_reason": finish_reason}]}

    def _hung_up(self) -> bool:
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def _send(self, *events: Body | str) -> None:
        lines = (f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
        self.wfile.write("".join(lines).encode())

    def _answer(self, status: int, value: object) -> None:
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _choices(body: Body) -> Iterator[Body]:
    """A request for each choice of each prompt. They are written in turn, so that they take one slot."""
    prompts = body.get("prompt", "")
    for prompt in prompts if isinstance(prompts, list) else [prompts]:
        if not isinstance(prompt, str):
            raise Refusal("This engine takes `prompt` as text, not as token ids.", "unsupported", 501)
        for number in range(body.get("n", 1)):
            yield {**body, "prompt": prompt, **({"seed": body["seed"] + number} if "seed" in body else {})}


def _embeddings(model: Model, body: Body) -> Body:
    def packed(vector: list[float]) -> str:
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()

    vectors, tokens = model.embeddings(body["input"] if isinstance(body["input"], list) else [body["input"]])
    encode = packed if body.get("encoding_format") == "base64" else list
    data = [{"object": "embedding", "index": i, "embedding": encode(vector)} for i, vector in enumerate(vectors)]
    return {
        "object": "list",
        "model": body["model"],
        "data": data,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
