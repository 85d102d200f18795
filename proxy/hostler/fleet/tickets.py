"""How a request gets a worker: it hands the fleet a ticket, waits in the queue, and is given a grant."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from ..caches import PromptFingerprint
from ..variants import Variant
from .states import Worker, WorkerGroup


class Ticket(Struct, frozen=True):
    """What one try of a request asks of the scheduler."""

    arrived: float  # When the request came. A retry keeps this, and with it the request's place in the queue.
    variants: Sequence[Variant] = ()  # Those that could serve it, the preferred first.
    avoided_workers: frozenset[Worker] = frozenset()  # Those that have failed it.
    fingerprint: PromptFingerprint | None = None
    alone: bool = False  # It needs a worker that has no other request.
    keep_alive: float | None = None


class Grant(Struct, frozen=True):
    """The scheduler's answer to a ticket."""

    worker: Worker
    reason: str  # Why this worker, in words for the request's record.


@dataclass(eq=False, slots=True)
class Waiter:
    """A ticket in the queue, with the groups of its variants."""

    ticket: Ticket
    groups: tuple[WorkerGroup, ...]
