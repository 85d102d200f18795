"""A reply as Ollama's lines of JSON. Durations are in nanoseconds."""

import time

import msgspec
from msgspec import Raw
from msgspec.json import encode

from hostler_backends.protocol.chunks import Chunk
from hostler_backends.protocol.request import Json
from hostler_backends.protocol.usage import token_count

from ...errors import HostlerError
from ..dialect import Usage, Writer
from ..translation import Cut, Ending, Translation, timestamp


def error_body(error: HostlerError) -> bytes:
    return encode({"error": error.text})


class Lines(Translation):
    content_type = b"application/x-ndjson"

    def __init__(self, model: str, chat: bool) -> None:
        super().__init__()
        self._model, self._chat = model, chat
        self._content: list[str] = []
        self._thinking: list[str] = []
        self._logprobs: list[Json] = []

    def text(self, text: str, thinking: bool, logprobs: list[Json]) -> None:
        (self._thinking if thinking else self._content).append(text)
        self._logprobs += logprobs
        self.events.append(self._line(*(("", text) if thinking else (text, "")), [], logprobs))

    def end(self, ending: Ending) -> Json:
        times = ending.times
        calls = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
            for index, call in enumerate(ending.calls)
        ]
        done = {
            "done": True,
            "done_reason": "content_filter" if ending.cut is Cut.FILTER else "length" if ending.cut else "stop",
            "total_duration": times.waiting + times.reading + times.writing,
            "load_duration": times.waiting,
            "prompt_eval_count": ending.prompt_tokens,
            "prompt_eval_duration": max(times.reading, 1),  # clients divide by these
            "eval_count": ending.output_tokens,
            "eval_duration": max(times.writing, 1),
        }
        self.events += [*([self._line("", "", calls, [])] if calls else []), self._line("", "", [], []) | done]
        return self._line("".join(self._content), "".join(self._thinking), calls, self._logprobs) | done

    def heartbeat(self) -> None:
        self.events.append(self._line("", "", [], []))

    def fail(self, error: HostlerError) -> None:
        self.events.append({"error": error.text})

    def frame(self, event: Json) -> bytes:
        return encode(event) + b"\n"

    def _line(self, content: str, thinking: str, calls: list[Json], logprobs: list[Json]) -> Json:
        more = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
        message = {"role": "assistant", "content": content, **more}
        said = {"message": message} if self._chat else {"response": content, **more}
        head = {"model": self._model, "created_at": timestamp(time.time())}
        return {**head, **said, **({"logprobs": logprobs} if logprobs else {}), "done": False}


class LoadWriter(Writer):
    """One line is both a stream and a whole reply."""

    def __init__(self, model: str, nothing: Json, reason: str) -> None:
        self._line = {"model": model, **nothing, "done": True, "done_reason": reason}

    def feed(self, chunks: list[Chunk]) -> bytes:
        return b""

    def finish(self, usage: Usage) -> bytes:
        return encode({**self._line, "created_at": timestamp(time.time())}) + b"\n"


class _Embedding(msgspec.Struct):
    embedding: Raw
    index: int = 0


class EmbedWriter(Writer):
    def __init__(self, model: str, single: bool) -> None:
        self._model, self._single = model, single
        self._arrived = self._began = time.monotonic_ns()
        self._vectors: list[Raw] = []

    def begin(self, context: int | None) -> None:
        self._began = time.monotonic_ns()

    def feed(self, chunks: list[Chunk]) -> bytes:
        data = msgspec.json.decode(chunks[0].members.get("data", b""), type=list[_Embedding])
        self._vectors = [each.embedding for each in sorted(data, key=lambda each: each.index)]
        return b""

    def finish(self, usage: Usage) -> bytes:
        if self._single:
            return encode({"embedding": self._vectors[0] if self._vectors else []})
        times = {"total_duration": time.monotonic_ns() - self._arrived, "load_duration": self._began - self._arrived}
        read = token_count(usage, "prompt_tokens")
        return encode({"model": self._model, "embeddings": self._vectors, **times, "prompt_eval_count": read})
