"""What a dialect provides for each of its routes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import HostlerError
from ..relay import Call
from ..upstream.chunks import Chunk

Usage = dict[str, Any] | None


class Writer(ABC):
    """Words one reply. Unless it streams, it returns nothing until `finish`, and each try gets a new one."""

    content_type = b"application/json"

    def begin(self) -> None:  # noqa: B027 - few need it
        """The request has a worker."""

    @abstractmethod
    def feed(self, chunks: list[Chunk]) -> bytes: ...

    @abstractmethod
    def finish(self, usage: Usage) -> bytes: ...


class StreamingWriter(Writer):
    content_type = b"text/event-stream; charset=utf-8"

    @abstractmethod
    def heartbeat(self) -> bytes:
        """What keeps this dialect's clients waiting."""

    @abstractmethod
    def fail(self, error: HostlerError) -> bytes:
        """The last event of a reply that broke."""


Parsed = tuple[Call, Callable[[], Writer]]


@dataclass(frozen=True)
class Route:
    api: str  # the metrics' label
    read: Callable[[bytes], Parsed]
    error_body: Callable[[HostlerError], bytes]
