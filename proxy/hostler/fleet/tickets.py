"""How a request gets a worker: it hands the fleet a ticket, waits in the queue, and is given a grant."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from ..background import Background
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
    size: int = 0  # The bytes of its body, which stand for its prompt if it has no fingerprint.
    token_limit: int | None = None
    peer: str = ""  # The Hostler that has forwarded it, if one has.
    background: Background | None = None  # It is None for an interactive request.
    was_paused: bool = False
    sets_keep_alive: bool = True  # Only an administrator decides how long a model stays loaded for everybody.


class Estimate(Struct, frozen=True, gc=False):
    """The seconds that a try is expected to take, by its phases."""

    queue: float = 0
    load: float = 0
    prefill: float = 0
    decode: float = 0

    @property
    def total(self) -> float:
        return self.queue + self.load + self.prefill + self.decode


class Grant(Struct, frozen=True, eq=False):
    """The scheduler's answer to a ticket."""

    worker: Worker
    reason: str  # Why this worker, in words for the request's record.
    estimate: Estimate
    expected_end: float
    peer: str
    background: Background | None = None

    def may_be_paused(self, now: float) -> bool:
        return self.background is not None and self.background.may_be_paused(now)

    def is_interactive(self, now: float) -> bool:
        """Says whether it has an interactive request's standing, as a background one has during its turn."""
        return self.background is None or now < self.background.turn_ends_at


class Prediction(Struct, frozen=True):
    """Where a request that had to wait was first expected to run, and how long that would take."""

    group: WorkerGroup
    estimate: Estimate


@dataclass(eq=False, slots=True)
class Waiter:
    """A ticket in the queue, with the groups of its variants."""

    ticket: Ticket
    groups: tuple[WorkerGroup, ...]
    prediction: Prediction | None = None

    @property
    def group(self) -> WorkerGroup:
        """The group that it is taken to be waiting for."""
        return self.prediction.group if self.prediction else self.groups[0]
