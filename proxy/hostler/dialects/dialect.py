"""The parts that make up a dialect: its routes, which read a request and word its reply, and its views."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from hostler_backends.protocol.chunks import Chunk
from hostler_backends.protocol.request import Json

from ..catalog import Catalog
from ..errors import HostlerError
from ..fleet import Worker
from ..relay import Call

Usage = Json | None


class Writer(ABC):
    """Words one reply as bytes for the client.

    Unless it streams events, each try of the request gets a new one, and it returns nothing before `finish` but audio.
    """

    content_type = b"application/json"
    committed = False  # It has returned some of the model's output, so the reply can no longer start again.
    size = 0  # The bytes that `finish` has to put together, where they can be very many.

    def hold(self) -> None:  # noqa: B027 - few need it
        """Notes that the model is writing output which will come later."""

    def begin(self, context: int | None) -> None:  # noqa: B027 - few need it
        """Starts a try on a worker with this context, if that is known. It forgets an earlier, uncommitted try."""

    @abstractmethod
    def feed(self, chunks: list[Chunk]) -> bytes:
        """Takes the worker's next chunks, and returns what is to be sent now."""

    @abstractmethod
    def finish(self, usage: Usage) -> bytes:
        """Returns the rest of the reply."""


class StreamingWriter(Writer):
    """Words a stream. It returns nothing before the first output, so that an early error keeps its HTTP status."""

    content_type = b"text/event-stream; charset=utf-8"

    @abstractmethod
    def heartbeat(self) -> bytes:
        """Returns an event that keeps this dialect's clients waiting."""

    @abstractmethod
    def fail(self, error: HostlerError) -> bytes:
        """Returns the last event of a reply that broke."""


NewWriter = Callable[[], Writer]
Parsed = tuple[Call, NewWriter]


@dataclass(frozen=True)
class Route:
    """A route that the relay answers."""

    api: str  # Its value of the metrics' `api` label.
    read: Callable[[bytes], Parsed]


@dataclass(frozen=True)
class FormRoute:
    """A route whose body is a form, and not JSON. It is read together with its Content-Type."""

    api: str
    read: Callable[[bytes, bytes], Parsed]


@dataclass(frozen=True)
class ViewContext:
    """All that a view may look at."""

    catalog: Catalog
    running: Sequence[Worker]
    name: str  # The model that the path or the body asks about, if any.
    is_for_hostler: bool = False
    is_for_codex: bool = False


@dataclass(frozen=True)
class View:
    """A route that is answered without a worker, such as a model list."""

    show: Callable[[ViewContext], Json]
    method: str = "GET"  # A POST names its model in the body.
    rescans: bool = True  # The disk is searched for models first.


@dataclass(frozen=True, eq=False)
class Dialect:
    """One client API."""

    error_body: Callable[[HostlerError], bytes]
    routes: Mapping[str, Route | FormRoute]
    views: Mapping[str, View] = field(default_factory=dict)
    prefixes: tuple[str, ...] = ()  # Paths that begin with these are its own, even those that Hostler doesn't serve.
    header: bytes = b""  # The header by which its clients are known on a path that it shares with another dialect.
    not_found: str = ""  # What a 404 under its prefixes says, with {} for the path.
