"""The HTTP server for a model that writes text.

It answers these routes of llama-server's:

    GET   /health, /props
    POST  /v1/chat/completions, /v1/completions, /v1/embeddings
    POST  /apply-template, /tokenize, /detokenize
    POST  /slots/N?action=save, /slots/N?action=restore, /slots/N?action=erase

Its only client is Hostler, which always asks for a stream, and cancels a request by hanging up.
"""

import json
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from .documents import detokenize_reply, embeddings_reply, tokenize_reply
from .handler import BaseHandler, SocketServer
from .model import Body, ChoiceRequest, Generation, LoadedModel, RequestError, unsupported
from .reply import Reply

_SLOT_ROUTE = re.compile(r"/slots/(?P<slot>\d+)\?action=(?P<action>save|restore|erase)")


class Server(SocketServer):
    """Serves one model."""

    def __init__(self, path: str, model: LoadedModel, lock: AbstractContextManager[Any] | None = None) -> None:
        """A model that serves one request at a time needs a `lock`, which is held whenever its KV cache is in use."""
        super().__init__(path, partial(Handler, model, lock or nullcontext()))


class Handler(BaseHandler):
    """Answers one request to a model that writes text."""

    def __init__(self, model: LoadedModel, lock: AbstractContextManager[Any], *args: Any) -> None:
        self._model = model
        self._lock = lock
        self._chunk_fields: Body = {}  # what every chunk of the stream repeats
        super().__init__(*args)  # this handles the request, so it comes last

    def do_GET(self) -> None:
        if self.path == "/props":
            self._send_json(200, {"total_slots": self._model.concurrency})
        else:
            super().do_GET()

    def _answer(self, data: bytes) -> None:
        body = json.loads(data)
        if self.path == "/apply-template":
            self._send_json(200, {"prompt": self._model.render(body)})
        elif self.path == "/tokenize":
            self._send_json(200, tokenize_reply(self._model, body))
        elif self.path == "/detokenize":
            self._send_json(200, detokenize_reply(self._model, body))
        elif match := _SLOT_ROUTE.fullmatch(self.path):
            with self._lock:
                self._act_on_slot(int(match["slot"]), match["action"], body)
        elif self.path == "/v1/embeddings":
            with self._lock:
                self._send_json(200, embeddings_reply(self._model, body))
        elif self.path in ("/v1/chat/completions", "/v1/completions"):
            with self._lock:
                self._stream_completion(body, is_chat=self.path == "/v1/chat/completions")
        else:
            raise unsupported(f"This engine has no route {self.path}.")

    def _act_on_slot(self, slot: int, action: str, body: Body) -> None:
        """Erases a slot's KV cache, saves it to a file in the socket's folder, or restores it from one."""
        if action == "erase":
            self._model.erase(slot)
            self._send_json(200, {})
            return
        file = Path(str(self.server.server_address)).with_name(body["filename"])
        if action == "save":
            self._send_json(200, {"n_saved": self._model.save(slot, file)})
        else:
            self._send_json(200, {"n_restored": self._model.restore(slot, file)})

    def _stream_completion(self, body: Body, is_chat: bool) -> None:
        """Streams all of a request's choices. They are generated one after another, so that they take one slot."""
        # The models tell a chat from a text completion by its fields, so the other route's field must go.
        body.pop("prompt" if is_chat else "messages", None)
        id_prefix = "chatcmpl" if is_chat else "cmpl"
        self._chunk_fields = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": body["model"],
        }
        no_output: Body = {"delta": {}} if is_chat else {"text": ""}
        prompt_tokens = 0
        cached_tokens = 0
        completion_tokens = 0

        # The chunk with a choice's finish reason is held until the next choice begins. That of the last choice is sent
        # in one write with the usage, so that a worker can't die between the two.
        held: list[Body] = []
        for index, choice_body in enumerate(_choice_bodies(body)):
            self._send_events(*held)
            request = ChoiceRequest(choice_body, self._has_hung_up)
            generation = self._model.generate(request)
            # Left to the garbage collector, the steps of a cancelled request could be closed on any thread.
            with closing(generation.steps):
                reply = self._stream_choice(request, generation, index)
            held = [self._chunk(index, no_output, reply.finish_reason)]

            completion_tokens += reply.tokens
            if index % body.get("n", 1) == 0:  # a prompt is counted once, with its first choice
                prompt_tokens += generation.prompt_tokens
                cached_tokens += generation.cached_tokens

        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
        self._send_events(*held, {**self._chunk_fields, "choices": [], "usage": usage}, "[DONE]")

    def _stream_choice(self, request: ChoiceRequest, generation: Generation, index: int) -> Reply:
        """Streams one choice, all but its finish reason."""
        if not self._streaming:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self._streaming = True
        if request.is_chat:
            self._send_events(self._chunk(index, {"delta": {"role": "assistant", "content": ""}}))

        reply = Reply(self._model, request, generation.start)
        for step in generation.steps:
            output = reply.feed(step) if step else None
            if output:
                # With the counts in every chunk, Hostler knows the usage even of a reply that it cuts short.
                chunk = self._chunk(index, output)
                chunk["timings"] = {
                    "cache_n": generation.cached_tokens,
                    "prompt_n": generation.prompt_tokens - generation.cached_tokens,
                    "predicted_n": reply.tokens,
                }
                self._send_events(chunk)
            else:
                # This shows Hostler that the worker is making progress. The write also fails if Hostler has hung up.
                self.wfile.write(b": keepalive\n\n")
            if reply.finish_reason:
                return reply
        raise ConnectionAbortedError  # the steps end without a finish reason only when the request was cancelled

    def _chunk(self, index: int, output: Body, finish_reason: str | None = None) -> Body:
        return {**self._chunk_fields, "choices": [{"index": index, **output, "finish_reason": finish_reason}]}

    def _send_error(self, error: RequestError) -> None:
        """Sends an error as the response, or as the last event of a stream that has begun."""
        if self._streaming:
            # It is too late for an HTTP status, so the status goes in `code`, where llama-server puts it.
            self._send_events({"error": {"message": str(error), "type": error.code, "code": error.status}})
        else:
            super()._send_error(error)

    def _send_events(self, *events: Body | str) -> None:
        """Sends server-sent events, all in one write."""
        text = ""
        for event in events:
            data = event if isinstance(event, str) else json.dumps(event)
            text += f"data: {data}\n\n"
        self.wfile.write(text.encode())


def _choice_bodies(body: Body) -> Iterator[Body]:
    """A request body for each of the `n` choices of each prompt. A chat counts as one prompt."""
    prompts = body.get("prompt", "")
    if not isinstance(prompts, list):
        prompts = [prompts]
    for prompt in prompts:
        if not isinstance(prompt, str):
            raise unsupported("This engine takes `prompt` as text, not as token ids.")
        for number in range(body.get("n", 1)):
            choice_body = {**body, "prompt": prompt}
            if "seed" in body:
                choice_body["seed"] = body["seed"] + number  # with one seed, all the choices would be the same
            yield choice_body
