"""Lists where one waiting request could run, and when it would finish there. placement.py chooses among these."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from .costs import Work, eviction_seconds, load_seconds, remaining_seconds, turn_seconds
from .draft import Draft
from .states import LEAVING, State, Worker, WorkerGroup
from .tickets import Estimate, Grant, Waiter

# In seconds. One request that crashes workers must not cost the others a long backoff.
_LONGEST_WAIT_AFTER_CRASH = 2
# A place in a queue counts this many times, because whoever comes next has to wait for it too. If it counted once,
# requests would queue for the faster machine while the slower one stood idle.
_WEIGHT_OF_QUEUE = 2
_LEAST_WAIT = 0.001
# A shorter prefix, such as a one-line system prompt, is no reason for a new conversation to prefer one worker.
_LEAST_SHARED_BYTES = 1024
# A worker is CHECKING while a probe decides whether it is sound, so it is about to be either ready or gone.
_SOON_READY = (State.STARTING, State.CHECKING)
_MAY_LEAVE = (State.CHECKING, *LEAVING)

Preference = tuple[float, int]
"""A variant's measured seconds for a typical request, and its place in `prefer`. A lower one is better."""


class Readiness(IntEnum):
    """How soon a variant could serve a request. A lower one is sooner."""

    RUNNING = 0
    STARTING = 1
    COLD = 2
    BACKING_OFF = 3


@dataclass(slots=True, eq=False)
class Option:
    """One place for a request: on a worker, or on one of a group's that is not ready yet."""

    group: WorkerGroup
    worker: Worker | None
    estimate: Estimate
    cost: float  # The estimate's total, and what else the choice would cost. The lowest wins.
    can_run_now: bool = False
    holds_conversation: bool = False
    pauses: Sequence[Grant] = ()  # The background requests that would make way for it.

    @property
    def must_wait(self) -> bool:
        """Whether other requests are in its way. A load is no such wait, and nor is a pause."""
        return self.estimate.queue > 0


class Options:
    """One waiter's view of the fleet, during one plan."""

    def __init__(self, draft: Draft, waiter: Waiter) -> None:
        self._draft = draft
        self._waiter = waiter
        self._ticket = waiter.ticket
        self._work = Work(waiter.ticket, waiter.groups)

    def by_machine(self) -> list[list[Option]]:
        """Returns each machine's options, beginning with those of the variant that is its first choice.

        That is a running variant before one that is starting or cold, and among those the preferred or the fastest.
        No other variant may be loaded from cold, because overflow is no reason to hold a model twice on one machine.
        """
        machines: dict[str, list[tuple[Readiness, WorkerGroup]]] = {}
        for group in self._waiter.groups:
            readiness = self.readiness(group)
            if readiness is not None:
                machines.setdefault(group.variant.machine, []).append((readiness, group))
        result = []
        for groups in machines.values():
            if len(groups) > 1:
                groups.sort(key=lambda each: (each[0], self.preference(each[1])))
            options = self._options_of(groups[0][1])
            for readiness, group in groups[1:]:
                if readiness <= Readiness.STARTING:
                    options += self._options_of(group)
            result.append(options)
        return result

    def readiness(self, group: WorkerGroup) -> Readiness | None:
        """Returns how soon a group could serve the waiter, or None if it can't at all."""
        workers = [worker for worker in group.workers if worker not in self._ticket.avoided_workers]
        for worker in workers:
            if worker.state is State.CHECKING or self._is_in_rotation(worker):
                return self._far_readiness(worker)
        if any(worker.state is State.STARTING for worker in workers):
            return Readiness.STARTING
        if not self._could_start(group):
            return None
        return Readiness.COLD if self._draft.now >= group.backoff_until else Readiness.BACKING_OFF

    def preference(self, group: WorkerGroup) -> Preference:
        """Orders variants by `prefer`. Under `prefer: fastest`, the measured ones come first, by their speed."""
        if not goes_by_speed(group):
            return math.inf, group.variant.rank
        # Prefill counts only if it is known for all of them, or those without would look faster.
        with_prefill = all(other.speed.prefill for other in self._waiter.groups if other.speed.decode)
        return group.speed.seconds(with_prefill), 0

    def _far_readiness(self, worker: Worker) -> Readiness:
        far = worker.far
        if far is None or far.is_loaded:
            return Readiness.RUNNING
        if far.is_loading or self._draft.load(worker):
            return Readiness.STARTING
        return Readiness.BACKING_OFF if far.is_backing_off else Readiness.COLD

    def _could_start(self, group: WorkerGroup) -> bool:
        """Says whether the waiter can expect a new worker of this group, now or after a backoff or a worker's exit."""
        variant = group.variant
        if not variant.managed:
            return False
        # A request is told of a failed start at once, and one that waited for that start doesn't cause another.
        if group.start_error and (self._draft.now < group.backoff_until or group.failed_at >= self._ticket.arrived):
            return False
        sure_to_stay = sum(1 for worker in group.workers if worker.state not in _MAY_LEAVE)
        return sure_to_stay < variant.settings.replicas and self._draft.pinned_memory_error(group) is None

    def _is_in_rotation(self, worker: Worker) -> bool:
        if worker.state is State.FAILING:
            # It may have one trial request.
            return self._draft.now >= worker.trial_at and self._draft.load(worker) == 0
        return worker.state is State.READY

    def _options_of(self, group: WorkerGroup) -> list[Option]:
        avoided = self._ticket.avoided_workers
        workers = [worker for worker in group.workers if worker not in avoided and self._is_in_rotation(worker)]
        options = self.on_workers(group, workers)
        if group.variant.managed and not any(option.can_run_now for option in options):
            has_place = places_coming(self._draft, group) > 0 or self._draft.may_add_worker(group)
            if has_place or not options:
                options.append(self._on_new_worker(group, has_place))
        return options

    def on_workers(self, group: WorkerGroup, workers: list[Worker]) -> list[Option]:
        prompt = self._ticket.fingerprint
        if prompt is None:
            return [self._on_worker(worker, 0, holds=False) for worker in workers]
        held = [worker.cache.match(prompt) for worker in workers]
        if any(held):
            return [
                self._on_worker(worker, own or worker.cache.shared_bytes(prompt), holds=own > 0)
                for worker, own in zip(workers, held, strict=True)
            ]
        # All replicas count as having what any has, so that requests which share only a system prompt are spread.
        saved = group.saved_bytes(prompt)
        shared = max((worker.cache.shared_bytes(prompt) for worker in workers), default=0)
        cached = max(saved, shared) if shared >= _LEAST_SHARED_BYTES else saved
        return [self._on_worker(worker, cached, holds=saved > 0) for worker in workers]

    def _on_worker(self, worker: Worker, cached_bytes: int, holds: bool) -> Option:
        draft = self._draft
        group = worker.group
        far = worker.far
        has_room = draft.has_room(worker, self._ticket.alone)
        is_taken_by_others = far is not None and not far.has_slot_beside(draft.load(worker))
        pauses = [] if has_room else self._to_pause(worker)
        is_free = (has_room or bool(pauses)) and not is_taken_by_others
        queue = 0.0 if is_free else self._wait_for_slot(worker)
        neighbours = draft.neighbours(group)
        if queue and worker.concurrency:
            # Some of them will have gone by then.
            neighbours = max(neighbours - 1, 0)
        prefill, decode = self._work.seconds(group.speed, cached_bytes, neighbours)
        if far is None or far.is_loaded:
            estimate = Estimate(queue, 0, prefill, decode)
            return Option(group, worker, estimate, self._cost(group, estimate), has_room and not queue, holds, pauses)
        estimate = Estimate(queue + far.memory_wait_seconds, far.load_seconds, prefill, decode)
        cost = self._cost(group, estimate) + far.reload_seconds
        return Option(group, worker, estimate, cost, has_room and not queue, holds)

    def _to_pause(self, worker: Worker) -> list[Grant]:
        """Returns the background requests whose leaving would give the waiter its place on a full worker."""
        if self._ticket.background:
            return []
        pausable = self._draft.pausable(worker)
        if self._ticket.alone:
            return pausable if len(pausable) == self._draft.load(worker) else []
        return pausable[-1:]

    def _wait_for_slot(self, worker: Worker) -> float:
        draft = self._draft
        remaining = remaining_seconds(worker, draft.now)
        ahead = draft.waiting_for[worker.group]
        if worker.far:
            remaining += worker.far.remaining_seconds
            ahead += worker.far.queued
        pick = max if self._ticket.alone or worker.exclusive else min
        first_free = pick(remaining, default=turn_seconds(worker.group.speed, draft.load(worker)))
        slots = (worker.concurrency or 1) * len(worker.group.workers)
        return max(first_free + _queue_seconds(worker.group, ahead, slots), _LEAST_WAIT)

    def _on_new_worker(self, group: WorkerGroup, has_place: bool) -> Option:
        draft = self._draft
        coming = [worker for worker in group.workers if worker.state in _SOON_READY]
        queue = 0.0
        load = load_seconds(group)
        reload = 0.0
        if coming and (places_coming(draft, group) > 0 or not has_place):
            load = max(load - (draft.now - coming[0].started_at), 0)
        else:
            memory_wait, reload = (0, 0) if group.staying else eviction_seconds(draft.snapshot, group, draft.now)
            queue = max(memory_wait, earliest_start(group) - draft.now, 0)
        if not has_place:
            slots = group.variant.concurrency or 1
            leaving = [each for worker in group.workers for each in remaining_seconds(worker, draft.now)]
            first_free = max(leaving, default=turn_seconds(group.speed, slots))
            queue += first_free + _queue_seconds(group, draft.waiting_for[group], slots)
        prompt = self._ticket.fingerprint
        saved = group.saved_bytes(prompt) if prompt else 0
        estimate = Estimate(queue, load, *self._work.seconds(group.speed, saved, draft.neighbours(group)))
        return Option(group, None, estimate, self._cost(group, estimate) + reload, holds_conversation=saved > 0)

    def _cost(self, group: WorkerGroup, estimate: Estimate) -> float:
        # A wait that has outlasted its prediction counts as what it has been so far, so that no request waits for
        # longer than going elsewhere would have cost.
        queue = max(estimate.queue, self._draft.now - self._ticket.arrived) if estimate.queue else 0
        # A load is paid for once. What earlier requests lost for want of it counts towards it.
        load = max(estimate.load - group.forgone_seconds, 0)
        return queue + load + estimate.prefill + estimate.decode


def _queue_seconds(group: WorkerGroup, ahead: int, slots: int) -> float:
    """Predicts how much longer a wait is for having so many requests ahead of it."""
    return _WEIGHT_OF_QUEUE * ahead * turn_seconds(group.speed, slots) / slots


def places_coming(draft: Draft, group: WorkerGroup) -> int:
    """Counts the slots of a group's workers that will soon be ready, less those that this plan has promised."""
    concurrency = group.variant.concurrency or 0
    places = concurrency * draft.starts_requested(group)
    places += sum(concurrency - worker.in_flight for worker in group.workers if worker.state in _SOON_READY)
    return places - draft.promised.get(group, 0)


def earliest_start(group: WorkerGroup) -> float:
    """Returns when a waiting request may have a worker of this group started."""
    if group.start_error:
        return group.backoff_until
    return min(group.backoff_until, group.failed_at + _LONGEST_WAIT_AFTER_CRASH)


def goes_by_speed(group: WorkerGroup) -> bool:
    return group.variant.by_speed and group.speed.decode > 0
