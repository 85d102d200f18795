"""What a dialect provides for each of its routes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ..errors import HostlerError
from ..relay import Call
from ..upstream.chunks import Chunk


class Writer(Protocol):
    """Words one reply. One that doesn't stream returns nothing until `finish`."""

    content_type: bytes

    def feed(self, chunks: list[Chunk]) -> bytes: ...

    def finish(self, usage: dict[str, Any] | None) -> bytes: ...


@dataclass(frozen=True)
class Route:
    api: str  # the metrics' label
    read: Callable[[bytes], tuple[Call, Callable[[], Writer]]]  # each try gets a new writer
    error_body: Callable[[HostlerError], bytes]
    error_event: Callable[[HostlerError], bytes]
