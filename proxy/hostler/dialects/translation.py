"""The interface through which a dialect turns a reply into its own events.

A dialect makes one set of events, which a stream sends and a whole reply adds up, so the two can't disagree. The
writers in writers.py call it.
"""

import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto

import msgspec

from hostler_backends.protocol.chunks import UNREADABLE
from hostler_backends.protocol.request import Json

from ..errors import Culprit, HostlerError
from .dialect import StreamingWriter


@dataclass(frozen=True)
class ToolCall:
    """One whole tool call by the model."""

    id: str
    name: str
    arguments_text: str  # The arguments as the model wrote them.

    @property
    def arguments(self) -> Json:
        """The decoded arguments. If they are not a JSON object, this raises a 502."""
        try:
            return msgspec.json.decode(self.arguments_text, type=Json)
        except UNREADABLE:
            message = f"The model's arguments for the tool {self.name[:100]!r} are not a JSON object. Try again."
            raise HostlerError(502, "bad_output", message, Culprit.NOBODY) from None


class Cutoff(Enum):
    """What ended a reply before the model did."""

    MAX_TOKENS = auto()
    CONTEXT = auto()
    FILTER = auto()


@dataclass(frozen=True)
class Durations:
    """How long each phase of a request took, in nanoseconds."""

    waiting: int  # From its arrival until a worker took it.
    prefill: int  # From then until the first output.
    decode: int  # From then until the end.


@dataclass(frozen=True)
class Ending:
    """All of a reply but its text, which is known only once the reply has ended.

    Tool calls are here, and whole, because a worker may interleave their pieces or be cut off inside one.
    """

    calls: list[ToolCall]
    cutoff: Cutoff | None
    stop_string: str | None  # The one that ended the reply, if the worker named it.
    prompt_tokens: int
    cached_tokens: int  # These are among the prompt's tokens.
    output_tokens: int
    reasoning_tokens: int  # These are among the output's tokens.
    durations: Durations


class Translation(ABC):
    """One reply in a dialect's terms. Its methods append to `events`, which the writer takes away.

    `text` is called for each piece of text, and then `end` or `fail`. `heartbeat` may come at any time before that.
    """

    content_type = StreamingWriter.content_type  # That of a stream.

    def __init__(self) -> None:
        self.events: list[Json] = []

    @abstractmethod
    def text(self, text: str, is_reasoning: bool, logprobs: list[Json]) -> None:
        """Adds the events for a piece of the answer or of the reasoning."""

    @abstractmethod
    def end(self, ending: Ending) -> Json:
        """Adds the closing events, and returns the whole reply."""

    @abstractmethod
    def heartbeat(self) -> None:
        """Adds an event that keeps this dialect's clients waiting."""

    @abstractmethod
    def fail(self, error: HostlerError) -> None:
        """Adds the last event of a reply that broke."""

    def frame(self, event: Json) -> bytes:
        """Returns an event as a stream's bytes. By default that is a server-sent event, named after its type."""
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def timestamp(seconds: float) -> str:
    """Formats a Unix time as RFC 3339, in UTC."""
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
