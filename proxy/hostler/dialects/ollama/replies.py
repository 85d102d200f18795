"""Writes replies and errors in the shape of Ollama's API, whose durations are in nanoseconds."""

import time
from collections.abc import Sequence

import msgspec
from msgspec import Raw
from msgspec.json import encode

from hostler_backends.protocol.chunks import Chunk
from hostler_backends.protocol.request import Json
from hostler_backends.protocol.usage import token_count

from ...errors import HostlerError
from ..dialect import Usage, Writer
from ..long_list import LongList
from ..translation import Cutoff, Ending, Translation, timestamp


def error_body(error: HostlerError) -> bytes:
    return encode({"error": error.text})


class GenerationTranslation(Translation):
    """A reply of /api/chat or /api/generate. Each event is one line of JSON, and a whole reply has the same shape."""

    content_type = b"application/x-ndjson"

    def __init__(self, model: str, is_chat: bool) -> None:
        super().__init__()
        self._model = model
        self._is_chat = is_chat
        # These collect the pieces for the whole reply.
        self._content: list[str] = []
        self._thinking: list[str] = []
        self._logprobs: list[Json] = []

    def text(self, text: str, is_reasoning: bool, logprobs: list[Json]) -> None:
        self._logprobs += logprobs
        if is_reasoning:
            self._thinking.append(text)
            self.events.append(self._line(thinking=text, logprobs=logprobs))
        else:
            self._content.append(text)
            self.events.append(self._line(content=text, logprobs=logprobs))

    def end(self, ending: Ending) -> Json:
        calls = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
            for index, call in enumerate(ending.calls)
        ]
        durations = ending.durations
        summary = {
            "done": True,
            "done_reason": _done_reason(ending.cutoff),
            "total_duration": durations.waiting + durations.prefill + durations.decode,
            "load_duration": durations.waiting,
            "prompt_eval_count": ending.prompt_tokens,
            # Clients divide by the two eval durations, so neither may be 0.
            "prompt_eval_duration": max(durations.prefill, 1),
            "eval_count": ending.output_tokens,
            "eval_duration": max(durations.decode, 1),
        }
        if calls:
            self.events.append(self._line(calls=calls))
        self.events.append(self._line() | summary)
        return self._line("".join(self._content), "".join(self._thinking), calls, self._logprobs) | summary

    def heartbeat(self) -> None:
        self.events.append(self._line())

    def fail(self, error: HostlerError) -> None:
        self.events.append({"error": error.text})

    def frame(self, event: Json) -> bytes:
        return encode(event) + b"\n"

    def _line(
        self, content: str = "", thinking: str = "", calls: Sequence[Json] = (), logprobs: Sequence[Json] = ()
    ) -> Json:
        """Returns a line that is not the last. A chat has its output under `message`, and /api/generate at the top."""
        extras: Json = {}
        if thinking:
            extras["thinking"] = thinking
        if calls:
            extras["tool_calls"] = calls
        line: Json = {"model": self._model, "created_at": timestamp(time.time())}
        if self._is_chat:
            line["message"] = {"role": "assistant", "content": content, **extras}
        else:
            line |= {"response": content, **extras}
        if logprobs:
            line["logprobs"] = logprobs
        line["done"] = False
        return line


def _done_reason(cutoff: Cutoff | None) -> str:
    if cutoff is None:
        return "stop"
    if cutoff is Cutoff.FILTER:
        return "content_filter"
    return "length"


class LoadWriter(Writer):
    """Writes the reply to a request that only loads or unloads a model. Its one line also serves as a stream."""

    def __init__(self, model: str, empty_output: Json, done_reason: str) -> None:
        self._line = {"model": model, **empty_output, "done": True, "done_reason": done_reason}

    def feed(self, chunks: list[Chunk]) -> bytes:
        return b""

    def finish(self, usage: Usage) -> bytes:
        return encode({**self._line, "created_at": timestamp(time.time())}) + b"\n"


class _Embedding(msgspec.Struct):
    """One entry of an OpenAI embeddings reply. Its vector is passed on undecoded."""

    embedding: Raw
    index: int = 0


class EmbedWriter(Writer):
    """Writes the reply of /api/embed or, with `single`, that of the older /api/embeddings, which is one vector."""

    def __init__(self, model: str, single: bool) -> None:
        self._model = model
        self._single = single
        self._arrived_at = time.monotonic_ns()
        self._began_at = self._arrived_at
        self._vectors = LongList()
        self._first_vector = Raw(b"[]")

    def begin(self, context: int | None) -> None:
        self._began_at = time.monotonic_ns()

    def feed(self, chunks: list[Chunk]) -> bytes:
        entries = msgspec.json.decode(chunks[0].members.get("data", b""), type=list[_Embedding])
        entries.sort(key=lambda entry: entry.index)
        self.size = self._vectors.extend([entry.embedding for entry in entries])
        if entries and self._single:
            self._first_vector = entries[0].embedding
        return b""

    def finish(self, usage: Usage) -> bytes:
        if self._single:
            return encode({"embedding": self._first_vector})
        reply = {
            "model": self._model,
            "total_duration": time.monotonic_ns() - self._arrived_at,
            "load_duration": self._began_at - self._arrived_at,
            "prompt_eval_count": token_count(usage, "prompt_tokens"),
        }
        return self._vectors.within(reply, "embeddings")
