"""The last step of a plan: which of the workers that were asked for get memory, and which must leave for them.

An evicted worker frees its memory only when it has exited, which may be after a long reply. So there are two accounts.
The memory that will be free once all who are leaving have exited decides whether more must leave. The memory that is
free now decides whether a worker can start yet.

A start request is *overdue* once it has waited for `swap_after`. Until then, only idle workers leave for it.
"""

from collections import Counter
from collections.abc import Collection

from .actions import Action, Drain, Start, Stop
from .draft import Draft, Priority, StartRequest, reserved_bytes
from .states import LEAVING, SERVING, State, Worker, WorkerGroup

_GAP_BETWEEN_REQUESTS = 0.25  # In seconds. A client that sends one request after another is back within this time.
_INTERACTIVE_SECONDS = 60  # A worker is in interactive use for this long after an interactive request.
_EVICTABLE = (*SERVING, State.CHECKING)  # A worker that is still loading is never evicted for another.


class Room:
    """The memory accounts of one plan."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        groups = draft.snapshot.groups
        self._workers_now = Counter({group: len(group.workers) for group in groups})
        self._workers_later = Counter({group: group.staying for group in groups})
        self._free_now = draft.snapshot.budget - reserved_bytes(groups)
        # This goes below zero when an overdue request claims memory that nobody can be evicted for yet.
        self._free_later = draft.snapshot.budget - _bytes_of(self._workers_later)
        self._leaving: set[Worker] = set()  # The workers that this plan stops or evicts.
        for action in draft.actions:
            if isinstance(action, Stop) and action.worker.state not in LEAVING:
                self._count_as_leaving(action.worker)

    def allot(self) -> list[Action]:
        """Returns the drains and the starts for the plan's start requests."""
        actions: list[Action] = []
        for request in sorted(self._draft.start_requests, key=_urgency):
            actions += self._allot_one(request)
        return actions

    def _allot_one(self, request: StartRequest) -> list[Action]:
        group = request.group
        cost_now = _cost_of_one_more(group, self._workers_now[group])
        cost_later = _cost_of_one_more(group, self._workers_later[group])
        actions: list[Action] = []
        holds_memory = cost_now > 0
        if holds_memory and cost_later > self._free_later:
            if request.waiting_since is None:
                # No request waits for this worker, so nobody is evicted for it.
                return []
            is_overdue = self._draft.is_due(request.waiting_since + self._draft.snapshot.swap_after)
            victims = self._choose_victims(request, cost_later - self._free_later, request.waiting_since, is_overdue)
            # An overdue request claims its memory even if nobody can be evicted yet, to keep later requests out.
            if not (victims or (is_overdue and request.priority is not Priority.BACKGROUND)):
                return []
            for victim in victims:
                self._count_as_leaving(victim)
                actions.append(Drain(victim, group))
        self._workers_later[group] += 1
        self._free_later -= cost_later
        # It must fit now, and must not take what an earlier request is waiting for.
        if not holds_memory or (cost_now <= self._free_now and self._free_later >= 0):
            self._workers_now[group] += 1
            self._free_now -= cost_now
            actions.append(Start(group))
        return actions

    def _choose_victims(self, request: StartRequest, shortfall: int, since: float, is_overdue: bool) -> list[Worker]:
        """Chooses whom to evict: idle before busy, the least recently used first, and none unless that is enough."""
        idle = []
        in_background = []
        busy = []
        for worker in sorted(self._evictable_for(request.group), key=lambda each: each.last_used):
            if request.priority is Priority.BACKGROUND and self._is_in_interactive_use(worker):
                continue
            if not self._is_busy(worker, since):
                idle.append(worker)
            elif request.priority is Priority.INTERACTIVE and self._has_only_background_work(worker):
                in_background.append(worker)
            elif is_overdue and self._has_had_its_turn(worker):
                busy.append(worker)
        victims: list[Worker] = []
        for worker in idle + in_background + busy:
            victims.append(worker)
            if self._freed_by(victims) >= shortfall:
                return self._without_needless(victims, shortfall)
        return []

    def _evictable_for(self, group: WorkerGroup) -> list[Worker]:
        evictable = []
        for other in self._draft.snapshot.groups:
            if other is group or other.variant.settings.pinned or not _holds_memory(other):
                continue
            for worker in other.workers:
                if worker.state in _EVICTABLE and worker not in self._leaving:
                    evictable.append(worker)
        return evictable

    def _is_busy(self, worker: Worker, since: float) -> bool:
        if self._draft.load(worker) > 0 or worker.group in self._draft.promised:
            return True
        # A worker that served during this wait has another client, which is often just between two requests.
        return worker.last_used > since and not self._draft.is_due(worker.last_used + _GAP_BETWEEN_REQUESTS)

    def _has_interactive_work(self, worker: Worker) -> bool:
        draft = self._draft
        return any(grant.is_interactive(draft.now) for grant in worker.grants) or draft.has_interactive_waiter(
            worker.group
        )

    def _is_in_interactive_use(self, worker: Worker) -> bool:
        return self._has_interactive_work(worker) or not self._draft.is_due(
            worker.interactive_at + _INTERACTIVE_SECONDS
        )

    def _has_only_background_work(self, worker: Worker) -> bool:
        has_background_work = (
            any(grant.background for grant in worker.grants) or worker.group.background_ran_at >= worker.last_used
        )
        if not has_background_work or self._has_interactive_work(worker):
            return False
        return self._draft.is_due(worker.interactive_at + _GAP_BETWEEN_REQUESTS)

    def _has_had_its_turn(self, worker: Worker) -> bool:
        """Says whether a worker has been ready for `swap_after`. Two busy models would else swap after every batch."""
        return self._draft.is_due((worker.ready_at or 0) + self._draft.snapshot.swap_after)

    def _without_needless(self, victims: list[Worker], shortfall: int) -> list[Worker]:
        """Spares the small victims that a large last one has made needless."""
        for candidate in reversed(victims[:-1]):
            others = [victim for victim in victims if victim is not candidate]
            if self._freed_by(others) >= shortfall:
                victims = others
        return victims

    def _freed_by(self, workers: list[Worker]) -> int:
        """Returns the bytes that evicting these would free. Replicas may share weights, which only the last frees."""
        freed = 0
        for group, count in Counter(worker.group for worker in workers).items():
            staying = self._workers_later[group]
            freed += group.variant.footprint.of(staying) - group.variant.footprint.of(staying - count)
        return freed

    def _count_as_leaving(self, worker: Worker) -> None:
        self._free_later += self._freed_by([worker])
        self._workers_later[worker.group] -= 1
        self._leaving.add(worker)


def surplus(groups: Collection[WorkerGroup], budget: int) -> list[Worker]:
    """Returns the workers that a lowered `replicas` or `memory` has no place for.

    The least recently used go first, and pinned ones last.
    """
    sizes = Counter({group: group.staying for group in groups})
    workers = [worker for group in groups for worker in group.workers if worker.state not in LEAVING]
    workers.sort(key=lambda worker: (worker.variant.settings.pinned, worker.last_used))
    leaving = []
    for worker in workers:
        if sizes[worker.group] > worker.variant.settings.replicas:
            sizes[worker.group] -= 1
            leaving.append(worker)
    for worker in workers:
        if worker not in leaving and _holds_memory(worker.group) and _bytes_of(sizes) > budget:
            sizes[worker.group] -= 1
            leaving.append(worker)
    return leaving


def _urgency(request: StartRequest) -> tuple[bool, Priority, float, bool]:
    """Orders start requests: by priority, then the longest wait, then the pinned. Those without a waiter are last."""
    since = request.waiting_since
    return since is None, request.priority, since or 0, not request.group.variant.settings.pinned


def _holds_memory(group: WorkerGroup) -> bool:
    """A command without a `memory` setting holds none, so evicting it would gain nothing."""
    return group.variant.footprint.of(1) > 0


def _bytes_of(sizes: Counter[WorkerGroup]) -> int:
    return sum(group.variant.footprint.of(size) for group, size in sizes.items())


def _cost_of_one_more(group: WorkerGroup, size: int) -> int:
    """Returns the bytes that one more worker adds to a group that has so many."""
    return group.variant.footprint.of(size + 1) - group.variant.footprint.of(size)
