"""The reply side of a dialect: one set of events, which a stream sends and a whole reply adds up."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from ..errors import Culprit, HostlerError
from ..upstream.chunks import UNREADABLE, Chunk, cached_tokens, choices_of, token_count
from .dialect import StreamingWriter, Usage, Writer
from .openai.merge import drop_half_call, merge_choice

Json = dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    text: str  # the arguments, as the model wrote them

    @property
    def arguments(self) -> Json:
        try:
            return msgspec.json.decode(self.text, type=Json)
        except UNREADABLE:
            message = f"The model's arguments for the tool {self.name[:100]!r} are not a JSON object. Try again."
            raise HostlerError(502, "bad_output", message, Culprit.NOBODY) from None


@dataclass(frozen=True)
class Ending:
    """Calls come at the end and whole, because workers may interleave them, or be cut off inside one."""

    calls: list[ToolCall]
    at_limit: bool
    stop: str | None  # the stop string that was met
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int


class Translation(ABC):
    """Its methods add to `events`."""

    content_type = StreamingWriter.content_type

    def __init__(self) -> None:
        self.events: list[Json] = []

    def begin(self) -> None:  # noqa: B027 - few need it
        """The request has a worker."""

    @abstractmethod
    def text(self, text: str, thinking: bool, logprobs: list[Json]) -> None: ...

    @abstractmethod
    def end(self, ending: Ending) -> Json:
        """Returns the whole reply."""

    @abstractmethod
    def heartbeat(self) -> None: ...

    @abstractmethod
    def fail(self, error: HostlerError) -> None: ...

    def frame(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))


def writer_for(new: Callable[[], Translation], stream: bool) -> Callable[[], Writer]:
    return lambda: (_Stream if stream else _Whole)(new())


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class _Whole(Writer):
    def __init__(self, translation: Translation) -> None:
        self._translation = translation
        self._rest: Json = {}  # all of the choice but its text
        self._pieces = self._thoughts = 0  # they stand for tokens where the worker gives no count

    def begin(self) -> None:
        self._translation.begin()

    def feed(self, chunks: list[Chunk]) -> bytes:
        for chunk in chunks:
            self._pieces += chunk.has_output
            for choice in choices_of(chunk):
                self._take(choice)
        return self._sent()

    def finish(self, usage: Usage) -> bytes:
        return msgspec.json.encode(self._end(usage))

    def _take(self, choice: Json) -> None:
        delta, logprobs = choice.get("delta") or {"content": choice.get("text")}, choice.pop("logprobs", None)
        rows = logprobs.get("content") if isinstance(logprobs, dict) else None
        for name in ("reasoning_content", "content", "refusal"):
            if isinstance(text := delta.pop(name, None), str) and text:
                self._translation.text(text, name == "reasoning_content", rows or [])
                self._thoughts += name == "reasoning_content"
                rows = None
        merge_choice(self._rest, {**choice, "text": None})

    def _end(self, usage: Usage) -> Json:
        at_limit = self._rest.get("finish_reason") == "length"
        pieces = self._rest.get("delta", {}).get("tool_calls", [])
        calls = [_tool_call(each) for each in (drop_half_call(pieces) if at_limit else pieces)]
        stop = self._rest.get("stop_reason") or self._rest.get("matched_stop")  # the second is SGLang's
        prompt = token_count(usage, "prompt_tokens")
        cached = min(cached_tokens(usage), prompt)
        written = token_count(usage, "completion_tokens") or self._pieces
        thought = token_count((usage or {}).get("completion_tokens_details"), "reasoning_tokens") or self._thoughts
        met = stop if isinstance(stop, str) else None
        return self._translation.end(Ending(calls, at_limit, met, prompt, cached, written, min(thought, written)))

    def _sent(self) -> bytes:
        self._translation.events.clear()
        return b""


class _Stream(_Whole, StreamingWriter):
    def __init__(self, translation: Translation) -> None:
        super().__init__(translation)
        self.content_type = translation.content_type

    def finish(self, usage: Usage) -> bytes:
        self._end(usage)
        return self._sent()

    def heartbeat(self) -> bytes:
        self._translation.heartbeat()
        return self._sent()

    def fail(self, error: HostlerError) -> bytes:
        self._translation.fail(error)
        return self._sent()

    def _sent(self) -> bytes:
        return b"".join(map(self._translation.frame, self._translation.events)) + super()._sent()


def _tool_call(call: Json) -> ToolCall:
    function = call["function"] if isinstance(call.get("function"), dict) else {}
    arguments = function.get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return ToolCall(str(call.get("id") or new_id("call")), str(function.get("name") or ""), text)
