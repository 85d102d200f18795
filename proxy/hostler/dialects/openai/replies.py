"""Writes a worker's chunks as an OpenAI reply, under the model name that the client asked for."""

import time
import uuid
from collections import defaultdict
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import decode, encode

from hostler_backends.protocol.chunks import Chunk, Members, choices_of
from hostler_backends.protocol.merge import CUT_SHORT, ChoiceSum, drop_half_call
from hostler_backends.protocol.request import Json

from ...errors import Culprit, HostlerError
from ..dialect import StreamingWriter, Usage, Writer
from ..long_list import LongList

_MAX_HELD = 1000  # A stream begins after this many chunks even if none has output, so that they can't pile up.


def error_body(error: HostlerError) -> bytes:
    """Returns an error in OpenAI's shape."""
    kind = "invalid_request_error" if error.culprit is Culprit.CLIENT else "server_error"
    return encode({"error": {"message": error.text, "type": kind, "param": error.param, "code": error.code}})


class StreamWriter(StreamingWriter):
    """Passes a worker's events on as they come, with the usage moved to the end, where OpenAI has it."""

    def __init__(self, model: str, with_usage: bool) -> None:
        self._model = model
        self._with_usage = with_usage
        self._held: list[Chunk] = []  # The chunks that came before the first output.
        # The final usage event takes its other members, such as the id, from these two chunks.
        self._last_with_choices: Members = {}
        self._last_with_usage: Members = {}

    def begin(self, context: int | None) -> None:
        self._held = []

    def feed(self, chunks: list[Chunk]) -> bytes:
        if self.committed:
            return self._events(chunks)
        self._held += chunks
        if len(self._held) < _MAX_HELD and not any(chunk.has_output for chunk in chunks):
            return b""
        self.committed = True
        return self._held_events()

    def finish(self, usage: Usage) -> bytes:
        events = self._held_events()
        if usage and self._with_usage:
            members = {**self._last_with_usage, **self._last_with_choices, "choices": [], "usage": usage}
            events += b"data: %b\n\n" % encode(members)
        return events + b"data: [DONE]\n\n"

    def _held_events(self) -> bytes:
        """Returns the events of the held chunks, and forgets those."""
        held = self._held
        self._held = []
        return self._events(held)

    def _events(self, chunks: list[Chunk]) -> bytes:
        """Returns the chunks as server-sent events, with the model renamed."""
        events = []
        for chunk in chunks:
            # A chunk without choices is left out if it is empty, or if it carries the usage, which `finish` sends.
            is_sent = chunk.choices or (bool(chunk.members) and not chunk.usage)
            chunk.members["model"] = self._model
            if chunk.usage:
                self._last_with_usage = chunk.members
            if chunk.choices:
                self._last_with_choices = chunk.members
            if is_sent:
                events.append(b"data: %b\n\n" % encode(chunk.members))
        return b"".join(events)

    def heartbeat(self) -> bytes:
        return b": keepalive\n\n"

    def fail(self, error: HostlerError) -> bytes:
        """Returns an error event. No [DONE] follows, so even a client that ignores the event sees no normal end."""
        return b"data: %b\n\n" % error_body(error)


class WholeWriter(Writer):
    """Adds the chunks up to the reply that the worker would have given without streaming."""

    def __init__(self, model: str, is_chat: bool) -> None:
        self._model = model
        self._is_chat = is_chat
        self._members: Members = {}  # The last value of each top-level member.
        self._choices: defaultdict[int, ChoiceSum] = defaultdict(ChoiceSum)  # The choices so far, by index.
        # The texts of a run of text-only chunks. Merging them at once is much cheaper than merging each.
        self._texts: list[str] = []

    def feed(self, chunks: list[Chunk]) -> bytes:
        for chunk in chunks:
            self._members.update(chunk.members)
            if chunk.text:
                self._texts.append(chunk.text)
                continue
            self._merge_texts()
            for choice in choices_of(chunk):
                index = choice.get("index") or 0
                self._choices[index].add(choice)
        return b""

    def finish(self, usage: Usage) -> bytes:
        self._merge_texts()
        reply = {
            **self._members,
            "object": "chat.completion" if self._is_chat else "text_completion",
            "model": self._model,
            "choices": [self._whole_choice(index, self._choices[index].whole()) for index in sorted(self._choices)],
        }
        if "id" not in reply or "created" not in reply:
            reply = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), **reply}
        if usage:
            reply["usage"] = usage
        return encode(reply)

    def _merge_texts(self) -> None:
        """Adds the waiting texts to the first choice."""
        if self._texts:
            self._choices[0].add({"delta": {"content": "".join(self._texts)}})
            self._texts.clear()

    def _whole_choice(self, index: int, choice: dict[str, Any]) -> dict[str, Any]:
        """Returns a merged choice in the shape that it has without streaming."""
        message = {"role": "assistant", "content": "", **choice.pop("delta", {})}
        if choice.get("finish_reason") in CUT_SHORT:
            whole_calls = drop_half_call(message.get("tool_calls", []))
            if not whole_calls:
                message.pop("tool_calls", None)
        if message.get("tool_calls"):
            # Beside tool calls, OpenAI sends null for an empty content. Only a stream numbers its calls.
            message["content"] = message["content"] or None
            for call in message["tool_calls"]:
                call.pop("index", None)
        if self._is_chat:
            return {"logprobs": None, "message": message, **choice, "index": index}
        return {"logprobs": None, "text": "", **choice, "index": index}


class CountWriter(Writer):
    """Writes the reply to a count, which is only the prompt's size from the usage."""

    def feed(self, chunks: list[Chunk]) -> bytes:
        return b""

    def finish(self, usage: Usage) -> bytes:
        return encode({"input_tokens": (usage or {})["prompt_tokens"]})


class DocumentWriter(Writer):
    """Writes an embeddings or rerank reply. Embeddings come as one chunk for each batch."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._members: Members = {}
        self._data = LongList()

    def feed(self, chunks: list[Chunk]) -> bytes:
        self._members = {**chunks[0].members, "model": self._model}
        if "data" in self._members:
            self.size = self._data.extend(decode(self._members["data"], type=list[Raw]))
        return b""

    def finish(self, usage: Usage) -> bytes:
        reply = {**self._members, "usage": usage} if usage else self._members
        return self._data.within(reply, "data") if "data" in reply else encode(reply)


class _Score(Struct):
    index: int
    relevance_score: float


class ScoreListWriter(Writer):
    """Writes a rerank reply as Text Embeddings Inference does. It repeats the documents if it is given them."""

    def __init__(self, documents: Raw | None) -> None:
        self._documents = documents
        self._scores: list[Json] = []

    def feed(self, chunks: list[Chunk]) -> bytes:
        results = decode(chunks[0].members.get("results", b""), type=list[_Score])
        self._scores = [{"index": each.index, "score": each.relevance_score} for each in results]
        if self._documents:
            texts = dict(enumerate(decode(self._documents, type=list[Raw])))
            self._scores = [{**score, "text": texts.get(score["index"])} for score in self._scores]
        return b""

    def finish(self, usage: Usage) -> bytes:
        return encode(self._scores)
