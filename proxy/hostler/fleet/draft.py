"""A plan in the making: the actions so far, and what they have given away.

The scheduler changes nothing in the fleet, so each decision looks here for what the earlier ones of the same plan did.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from hostler_backends.models.memory import size_words

from ..errors import HostlerError, unavailable
from .actions import Action, Admit, Pause
from .states import State, Worker, WorkerGroup
from .tickets import Grant, Waiter

_READY_OR_SOON = (State.READY, State.STARTING, State.CHECKING)
# No event says when a background request can be paused, so a plan that waits for that is made again after this long.
_LOOK_AGAIN_SECONDS = 0.25


class Priority(IntEnum):
    """Whom a worker is wanted for. A lower one comes first."""

    STARVED = 0  # A background request that has waited for its `background_wait`.
    INTERACTIVE = 1
    BACKGROUND = 2


@dataclass(slots=True)
class Snapshot:
    """All that the scheduler knows of the fleet."""

    waiters: Sequence[Waiter]  # In order of arrival.
    groups: Collection[WorkerGroup]  # Those that have a process, or want one.
    budget: int  # In bytes.
    swap_after: float


@dataclass(slots=True)
class StartRequest:
    """A request for one more worker of a variant, which still has to be given memory."""

    group: WorkerGroup
    waiting_since: float | None  # It is None for a worker that may take only free memory, and evicts nothing.
    priority: Priority


class Draft:
    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self.snapshot = snapshot
        self.now = now
        self.actions: list[Action] = []
        self.wake_at = math.inf
        self.start_requests: list[StartRequest] = []
        self.reservations: dict[Waiter, Worker] = {}  # Each worker is kept for a request that needs it alone.
        self.promised: dict[WorkerGroup, int] = {}  # How many requests wait for workers that will soon be ready.
        self.waiting_for: defaultdict[WorkerGroup, int] = defaultdict(int)  # How many others wait for each group.
        self.full: set[tuple[WorkerGroup, ...]] = set()  # The sets of groups that have had no room for a request.
        self.starved: Collection[Waiter] = ()
        self._admitted: dict[Worker, int] = {}
        self._paused: set[Grant] = set()

    def admit(self, waiter: Waiter, grant: Grant) -> None:
        self._admitted[grant.worker] = self._admitted.get(grant.worker, 0) + 1
        self.actions.append(Admit(waiter, grant, is_turn=waiter in self.starved))

    def priority(self, waiter: Waiter) -> Priority:
        if waiter.ticket.background is None:
            return Priority.INTERACTIVE
        return Priority.STARVED if waiter in self.starved else Priority.BACKGROUND

    def pausable(self, worker: Worker) -> list[Grant]:
        """Returns the requests that could make way, and that this plan has not yet counted on.

        The best to pause is the last: one that has been asked already, or else the one that has run for the longest.
        So the pauses go round, and no one reply is left to finish by itself long after the others.
        """
        background = [grant for grant in reversed(worker.grants) if grant.background and grant not in self._paused]
        if background:
            self.is_due(self.now + _LOOK_AGAIN_SECONDS)
        pausable = [grant for grant in background if grant.may_be_paused(self.now)]
        return sorted(pausable, key=lambda grant: bool(grant.background and grant.background.is_asked))

    def pause(self, grants: Iterable[Grant]) -> None:
        for grant in grants:
            self._paused.add(grant)
            self.actions.append(Pause(grant))

    def has_interactive_waiter(self, group: WorkerGroup) -> bool:
        """Says whether an interactive request was waiting for a group as this plan began."""
        waiters = self.snapshot.waiters
        return any(group in each.groups for each in waiters if self.priority(each) is not Priority.BACKGROUND)

    def load(self, worker: Worker) -> int:
        """Returns how many requests a worker will have."""
        return worker.in_flight + self._admitted.get(worker, 0)

    def has_room(self, worker: Worker, alone: bool) -> bool:
        """Says whether a worker can take one more request. Nobody joins one that must be alone, or waits to be."""
        if worker.exclusive or (self.reservations and worker in self.reservations.values()):
            return False
        limit = 1 if alone else worker.concurrency
        return limit is None or self.load(worker) < limit

    def neighbours(self, group: WorkerGroup) -> int:
        """Returns how many requests will share a machine with one more of this group's."""
        if group.variant.managed:
            return sum(self.load(worker) for other in self.snapshot.groups for worker in other.workers)
        return sum(self.load(worker) + (worker.far.neighbours if worker.far else 0) for worker in group.workers)

    def is_due(self, moment: float) -> bool:
        """Says whether a moment has come. If it hasn't, the plan will ask to be made again then."""
        if moment <= self.now:
            return True
        self.wake_at = min(self.wake_at, moment)
        return False

    def starts_requested(self, group: WorkerGroup) -> int:
        return len([each for each in self.start_requests if each.group is group])

    def planned_size(self, group: WorkerGroup) -> int:
        """Returns how many workers a group has, with those that this plan has asked for."""
        return len(group.workers) + self.starts_requested(group)

    def may_add_worker(self, group: WorkerGroup) -> bool:
        """Says whether a group may have one more worker, once any backoff is over."""
        variant = group.variant
        if not variant.managed or self.planned_size(group) >= variant.settings.replicas:
            return False
        if self._has_worker(group):
            # A further replica takes only memory that is free.
            return variant.footprint.each <= self.snapshot.budget - reserved_bytes(self.snapshot.groups)
        return self.pinned_memory_error(group) is None

    def request_start(
        self,
        group: WorkerGroup,
        waiting_since: float | None,
        not_before: float,
        priority: Priority = Priority.INTERACTIVE,
    ) -> bool:
        """Asks for one more worker of a group, if it may have one, and says whether it did."""
        if not (self.may_add_worker(group) and self.is_due(not_before)):
            return False
        self.start_requests.append(StartRequest(group, None if self._has_worker(group) else waiting_since, priority))
        return True

    def _has_worker(self, group: WorkerGroup) -> bool:
        return any(worker.state in _READY_OR_SOON for worker in group.workers) or self.starts_requested(group) > 0

    def pinned_memory_error(self, group: WorkerGroup) -> HostlerError | None:
        """Returns the error for a variant that can't start even if every worker that may be evicted is."""
        pinned = [other for other in self.snapshot.groups if other is not group and other.variant.settings.pinned]
        held = sum(other.variant.footprint.of(other.staying) for other in pinned)
        needed = group.variant.footprint.of(1)
        budget = self.snapshot.budget
        if needed + held <= budget:
            return None
        names = ", ".join(dict.fromkeys(other.variant.model for other in pinned if other.workers))
        numbers = f"needs {size_words(needed)}, and pinned models hold {size_words(held)} of {size_words(budget)}"
        fix = f"Unload or unpin {names}, lower a `context`, or raise `memory`."
        return unavailable("memory_pinned", f"{group.variant.model} {numbers}. {fix}", retry_after=60)


def reserved_bytes(groups: Iterable[WorkerGroup]) -> int:
    """Returns the memory that these groups hold. A worker holds its share from before its spawn to its exit."""
    return sum(group.variant.footprint.of(len(group.workers)) for group in groups)
