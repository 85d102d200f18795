"""The reply side of a dialect: one set of events, which a stream sends and a whole reply adds up."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto

import msgspec

from hostler_backends.protocol.chunks import UNREADABLE, Chunk, choices_of
from hostler_backends.protocol.fixes import are_logprob_rows
from hostler_backends.protocol.request import Json
from hostler_backends.protocol.usage import cached_tokens, token_count

from ..errors import Culprit, HostlerError
from .dialect import StreamingWriter, Usage, Writer
from .openai.merge import CUT_SHORT, drop_half_call, merge_choice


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


class Cut(Enum):
    """What ended a reply before the model did."""

    LIMIT = auto()
    CONTEXT = auto()
    FILTER = auto()


@dataclass(frozen=True)
class Times:
    """In nanoseconds."""

    waiting: int  # for a worker
    reading: int
    writing: int


@dataclass(frozen=True)
class Ending:
    """Calls come at the end and whole, because workers may interleave them, or be cut off inside one."""

    calls: list[ToolCall]
    cut: Cut | None
    stop: str | None  # the stop string that was met
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int
    times: Times


class Translation(ABC):
    """Its methods add to `events`."""

    content_type = StreamingWriter.content_type

    def __init__(self) -> None:
        self.events: list[Json] = []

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


def writer_for(new: Callable[[], Translation], stream: bool, silent: bool = False) -> Callable[[], Writer]:
    """A silent one, for a request that only warms the cache, passes on nothing that the model wrote."""
    return lambda: (_Stream if stream else _Whole)(new(), silent)


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class _Whole(Writer):
    def __init__(self, translation: Translation, silent: bool) -> None:
        self._translation, self._silent = translation, silent
        self._arrived = time.monotonic_ns()
        self.begin(None)

    def begin(self, context: int | None) -> None:
        self._context = context
        self._rest: Json = {}  # all of the choice but its text
        self._pieces = self._thoughts = 0  # they stand for tokens where the worker gives no count
        self._logprobs: list[Json] = []  # of tokens whose text has not come yet
        self._began = self._answered = time.monotonic_ns()

    def feed(self, chunks: list[Chunk]) -> bytes:
        self._add(chunks)
        self._translation.events.clear()
        return b""

    def _add(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.has_output and not self._pieces:
                self._answered = time.monotonic_ns()
            self._pieces += chunk.has_output
            for choice in choices_of(chunk):
                self._take({"finish_reason": choice.get("finish_reason")} if self._silent else choice)

    def finish(self, usage: Usage) -> bytes:
        return msgspec.json.encode(self._end(usage))

    def _take(self, choice: Json) -> None:
        delta, logprobs = choice.get("delta") or {"content": choice.get("text")}, choice.pop("logprobs", None)
        self._logprobs += _rows(logprobs) if isinstance(logprobs, dict) else ()
        for name in ("reasoning_content", "content", "refusal"):
            if isinstance(text := delta.pop(name, None), str) and text:
                self._translation.text(text, name == "reasoning_content", self._logprobs)
                self._thoughts += name == "reasoning_content"
                self._logprobs = []
        merge_choice(self._rest, {**choice, "text": None})

    def _end(self, usage: Usage) -> Json:
        reason, pieces = self._rest.get("finish_reason"), self._rest.get("delta", {}).get("tool_calls", [])
        calls = [_tool_call(each) for each in (drop_half_call(pieces) if reason in CUT_SHORT else pieces)]
        stop = self._rest.get("stop_reason") or self._rest.get("matched_stop")  # the second is SGLang's
        prompt = token_count(usage, "prompt_tokens")
        cached = min(cached_tokens(usage), prompt)
        written = token_count(usage, "completion_tokens") or self._pieces
        thought = token_count((usage or {}).get("completion_tokens_details"), "reasoning_tokens") or self._thoughts
        met = stop if isinstance(stop, str) else None
        limit = Cut.CONTEXT if self._context and prompt + written >= self._context else Cut.LIMIT
        cut = limit if reason == "length" else Cut.FILTER if reason in CUT_SHORT else None
        times = Times(self._began - self._arrived, self._answered - self._began, time.monotonic_ns() - self._answered)
        return self._translation.end(Ending(calls, cut, met, prompt, cached, written, min(thought, written), times))


class _Stream(_Whole, StreamingWriter):
    def __init__(self, translation: Translation, silent: bool) -> None:
        super().__init__(translation, silent)
        self.content_type = translation.content_type

    def feed(self, chunks: list[Chunk]) -> bytes:
        events_before = len(self._translation.events)
        self._add(chunks)
        # A tool call is held until the end, and reasoning may be hidden, so not all output makes an event.
        if len(self._translation.events) > events_before:
            self.committed = True
        # The events that open the stream wait for the first output.
        return self._sent() if self._pieces else b""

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
        events = b"".join(map(self._translation.frame, self._translation.events))
        self._translation.events.clear()
        return events


def _rows(logprobs: Json) -> list[Json]:
    """A chat's rows, or a text completion's columns as rows. Only a chat may do without `bytes`."""
    names = ("tokens", "token_logprobs", "top_logprobs")
    columns = (column if isinstance(column := logprobs.get(name), list) else [] for name in names)
    rows = logprobs.get("content") or [
        {"token": token, "logprob": logprob, "top_logprobs": [{"token": t, "logprob": p} for t, p in top.items()]}
        for token, logprob, top in zip(*columns, strict=False)
        if isinstance(top, dict)
    ]
    if not are_logprob_rows(rows):
        return []
    for row in rows:
        for each in (row, *row.get("top_logprobs", ())):
            each["bytes"] = each.get("bytes") or list(each["token"].encode())
    return rows


def _tool_call(call: Json) -> ToolCall:
    function = call["function"] if isinstance(call.get("function"), dict) else {}
    arguments = function.get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return ToolCall(str(call.get("id") or new_id("call")), str(function.get("name") or ""), text)
