"""The feed in which one Hostler tells another how it is: server-sent events from GET /hostler/feed.

A `report` comes whenever the fleet changes, and every two seconds, so that silence means that the machine or the link
is gone. An `offer` follows the first report, and any after a change of the catalog. Unknown fields and events are
ignored.
"""

from collections.abc import AsyncGenerator
from contextlib import closing
from http import HTTPStatus

import msgspec
from msgspec import Struct

from hostler_backends.models.info import Format

from .client import Client
from .connection import Broken, Declined
from .sse import EventParser

PATH = "/hostler/feed"
REPORT_SECONDS = 2


class FarVariant(Struct, frozen=True, kw_only=True):
    """One variant of another Hostler's."""

    id: str  # The header X-Hostler-Variant pins a request to it.
    model: str
    format: Format
    selectors: tuple[str, ...] = ()
    quantization: str | None = None
    engine: str | None = None
    context: int | None = None
    abilities: frozenset[str] = frozenset()  # By the names of `Ability`.
    problem: str | None = None


class Offer(Struct, frozen=True, tag="offer"):
    variants: tuple[FarVariant, ...]  # Those of one model are in their order of preference.
    addresses: tuple[str, ...] = ()  # Where a paired machine can reach it now.


class FarState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one variant is. The requests of the Hostler that is told are left out, because it knows those itself."""

    slots: int | None = None  # None means no limit.
    is_loaded: bool = False
    is_loading: bool = False
    is_backing_off: bool = False
    remaining_seconds: tuple[float, ...] = ()  # A prediction for each running request.
    queued: int = 0
    neighbours: int = 0  # The requests on the whole machine.
    # Predictions for a variant that is not loaded: the wait for memory, the load, and the loads of what it evicts.
    memory_wait_seconds: float = 0
    load_seconds: float = 0
    reload_seconds: float = 0
    # Its measured `Speed`.
    prefill: float = 0
    decode: float = 0
    slowdown: float = 0
    reply_tokens: float = 0

    def has_slot_beside(self, own_requests: int) -> bool:
        return self.slots is None or own_requests + len(self.remaining_seconds) + self.queued < self.slots


class Progress(Struct, frozen=True):
    """What is happening to one request."""

    phase: str  # It is queue, load, prefill or decode.
    share: float | None = None  # How much of the load or the prefill is done, if that is known.


class Report(Struct, frozen=True, tag="report"):
    states: dict[str, FarState]  # By the variant's id.
    requests: dict[str, Progress] = {}  # The open requests of the Hostler that is told, by their ids.


class _Event(Struct):
    type: str = ""


def encode_event(message: Offer | Report) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(message)


async def read_feed(client: Client, root: str = "") -> AsyncGenerator[Offer | Report, None]:
    """Yields a feed's messages until it raises Broken. That is Declined if the server has no feed for this client."""
    with closing(await client.get(root + PATH)) as connection:
        if connection.status != HTTPStatus.OK:
            raise Declined(f"answers {connection.status} for its feed", connection.status)
        parser = EventParser()
        while data := await connection.read():
            for _, payload in parser.feed(data):
                try:
                    if msgspec.json.decode(payload, type=_Event).type in ("offer", "report"):
                        yield msgspec.json.decode(payload, type=Offer | Report)
                except (msgspec.DecodeError, RecursionError):
                    raise Broken("sends a feed that this Hostler can't read. Upgrade both") from None
    raise Broken("has stopped")
