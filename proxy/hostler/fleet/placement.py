"""The first step of a plan: where one waiting request goes. All the scheduler's rules are at the top of scheduler.py.

A *waiter* is a request in the queue, and its *groups* are the workers of each variant that could serve it. It is
admitted to the worker that holds its conversation, if there is one. Otherwise its groups are sorted into *tiers*, by
how soon they could serve it and then by preference, and the tiers are tried in turn. In each, it is admitted to a
worker that has room, or else *promised* a place on a worker that is loading or that this plan asks for. A promise only
keeps later waiters from counting on the same place: the waiter stays in the queue, and the next plan starts anew.
"""

import math
from enum import IntEnum

from ..errors import Culprit, HostlerError, Retry
from ..speeds import USUAL_PREFILL
from ..upstream.activity import BYTES_PER_TOKEN
from .actions import Reject
from .draft import Draft
from .states import LEAVING, State, Worker, WorkerGroup
from .tickets import Grant, Waiter

# In seconds. One request that crashes workers must not cost the others a long backoff.
_LONGEST_WAIT_AFTER_CRASH = 2
# A worker is CHECKING while a probe decides whether it is sound, so it is about to be either ready or gone.
_SOON_READY = (State.STARTING, State.CHECKING)
_MAY_LEAVE = (State.CHECKING, *LEAVING)

_OUTDATED = HostlerError(503, "no_worker", "The model changed. Try again.", Culprit.NOBODY, Retry.AFRESH, retry_after=1)

_Preference = tuple[float, int]
"""A variant's measured seconds for a typical request, and its place in `prefer`. A lower one is better."""


class _Readiness(IntEnum):
    """How soon a variant could serve a request. A lower one is sooner."""

    RUNNING = 0
    STARTING = 1
    COLD = 2
    BACKING_OFF = 3


def place(draft: Draft, waiter: Waiter) -> None:
    """Admits a waiter, rejects it, or leaves it waiting, perhaps with a worker asked for."""
    if any(group.retired for group in waiter.groups):
        draft.actions.append(Reject(waiter, _OUTDATED))
        return
    # If an earlier waiter for the same groups found no room, this one won't either. Skipping it keeps long queues
    # cheap. That holds only between waiters that would take any free place.
    takes_any_place = not (waiter.ticket.avoided_workers or waiter.ticket.alone)
    if takes_any_place and waiter.groups in draft.full:
        return
    if _follow_cache(draft, waiter):
        return
    tiers = _tiers(draft, waiter)
    if not tiers:
        _last_resort(draft, waiter)
        return
    for position, (readiness, groups) in enumerate(tiers):
        workers = [worker for group in groups for worker in group.workers if _is_in_rotation(draft, worker)]
        reason = _reason(waiter, groups[0], len(workers), spilled=position > 0)
        if _admit_to_best(draft, waiter, workers, reason):
            return
        # Only the best tier may be loaded from cold. Overflow is no reason to load another variant of the same model.
        may_get_new_worker = position == 0 or readiness <= _Readiness.STARTING
        if may_get_new_worker and any(_promise(draft, waiter, group) for group in groups):
            return
    if takes_any_place:
        draft.full.add(waiter.groups)


def _follow_cache(draft: Draft, waiter: Waiter) -> bool:
    """Sends a conversation to the worker that holds it, or has it wait there. It says whether it did either."""
    ticket = waiter.ticket
    prompt = ticket.fingerprint
    if prompt is None:
        return False
    ready = [worker for worker in _usable_workers(waiter) if worker.state is State.READY]
    held_bytes = {worker: worker.cache.match(prompt) for worker in ready}
    if not any(held_bytes.values()):
        return False
    holder = max(ready, key=held_bytes.__getitem__)
    if _admit_to_best(draft, waiter, [holder], "it holds this conversation"):
        return True
    # The holder is full. Waiting for it is worth as much as reading the prompt again would cost.
    rereading = [
        _prefill_seconds(worker.group, held_bytes[holder] - worker.cache.shared_bytes(prompt))
        for worker in ready
        if worker is not holder and draft.has_room(worker)
    ]
    patience = min(rereading, default=_prefill_seconds(holder.group, held_bytes[holder]))
    return not draft.is_due(ticket.arrived + patience)


def _prefill_seconds(group: WorkerGroup, prompt_bytes: int) -> float:
    return prompt_bytes / BYTES_PER_TOKEN * (group.speed.prefill or USUAL_PREFILL)


def _usable_workers(waiter: Waiter) -> list[Worker]:
    avoided = waiter.ticket.avoided_workers
    return [worker for group in waiter.groups for worker in group.workers if worker not in avoided]


def _tiers(draft: Draft, waiter: Waiter) -> list[tuple[_Readiness, list[WorkerGroup]]]:
    """Sorts the groups that could serve a waiter into tiers, the best first. The groups of one tier share the load."""
    tiers: dict[tuple[_Readiness, _Preference], list[WorkerGroup]] = {}
    for group in waiter.groups:
        readiness = _readiness(draft, waiter, group)
        if readiness is not None:
            tiers.setdefault((readiness, _preference(waiter, group)), []).append(group)
    return [(key[0], tiers[key]) for key in sorted(tiers)]


def _readiness(draft: Draft, waiter: Waiter, group: WorkerGroup) -> _Readiness | None:
    """Returns how soon a group could serve a waiter, or None if it can't at all."""
    variant = group.variant
    workers = [worker for worker in group.workers if worker not in waiter.ticket.avoided_workers]
    for worker in workers:
        if worker.state is State.CHECKING or _is_in_rotation(draft, worker):
            # An attached server is always running. It ranks with the cold variants, so that `prefer` decides between
            # it and them. Otherwise a preferred variant of this machine would never be loaded.
            return _Readiness.RUNNING if variant.managed else _Readiness.COLD
    if any(worker.state is State.STARTING for worker in workers):
        return _Readiness.STARTING
    if not _could_start(draft, waiter, group):
        return None
    return _Readiness.COLD if draft.now >= group.backoff_until else _Readiness.BACKING_OFF


def _could_start(draft: Draft, waiter: Waiter, group: WorkerGroup) -> bool:
    """Says whether a waiter can expect a new worker of this group, now or after a backoff or a worker's exit."""
    variant = group.variant
    if not variant.managed:
        return False
    # A request is told of a failed start at once, and one that waited for that start doesn't cause another.
    if group.start_error and (draft.now < group.backoff_until or group.failed_at >= waiter.ticket.arrived):
        return False
    sure_to_stay = sum(1 for worker in group.workers if worker.state not in _MAY_LEAVE)
    return sure_to_stay < variant.settings.replicas and draft.pinned_memory_error(group) is None


def _preference(waiter: Waiter, group: WorkerGroup) -> _Preference:
    """Orders variants by `prefer`. Under `prefer: fastest`, the measured ones come first, by their speed."""
    if not _goes_by_speed(group):
        return math.inf, group.variant.rank
    # Prefill counts only if it is known for all of them, or those without would look faster.
    with_prefill = all(other.speed.prefill for other in waiter.groups if other.speed.decode)
    return group.speed.seconds(with_prefill), 0


def _goes_by_speed(group: WorkerGroup) -> bool:
    return group.variant.by_speed and group.speed.decode > 0


def _is_in_rotation(draft: Draft, worker: Worker) -> bool:
    if worker.state is State.FAILING:
        # It may have one trial request.
        return draft.now >= worker.trial_at and draft.load(worker) == 0
    return worker.state is State.READY


def _admit_to_best(draft: Draft, waiter: Waiter, workers: list[Worker], reason: str) -> bool:
    """Admits a waiter to the least loaded of these workers that has room, and says whether one had.

    A waiter that must be alone reserves that worker, and is admitted once it is empty. From then on the worker is
    exclusive. Nobody else is admitted to a reserved or an exclusive worker. Only one of a waiter's workers is reserved
    at a time, so that the others go on serving.
    """
    ticket = waiter.ticket
    reserved = draft.reservations.values()
    candidates = [
        worker for worker in workers if not (worker in ticket.avoided_workers or worker in reserved or worker.exclusive)
    ]
    if not ticket.alone:
        candidates = [worker for worker in candidates if draft.has_room(worker)]
    if not candidates:
        return False

    def order(worker: Worker) -> tuple[int, int, float]:
        conversations = worker.cache.conversations if ticket.fingerprint else 0
        return draft.load(worker), conversations, worker.last_used

    best = min(candidates, key=order) if len(candidates) > 1 else candidates[0]
    if ticket.alone and draft.load(best) > 0:
        if not any(worker in reserved for worker in _usable_workers(waiter)):
            # Later requests must not keep the worker from emptying.
            draft.reservations[waiter] = best
        return False
    if ticket.alone:
        draft.reservations[waiter] = best
    draft.admit(waiter, Grant(best, reason))
    return True


def _promise(draft: Draft, waiter: Waiter, group: WorkerGroup) -> bool:
    """Promises a waiter a worker that will soon be ready, asking for one if need be. It says whether it could."""
    concurrency = group.variant.concurrency or 0
    coming = concurrency * draft.starts_requested(group)
    coming += sum(concurrency - worker.in_flight for worker in group.workers if worker.state in _SOON_READY)
    promised = draft.promised.get(group, 0)
    if promised >= coming:
        # If this group has just been evicted, its older waiters count their wait from that. Otherwise they would be
        # overdue already, and would at once evict the model that took its memory.
        waiting_since = max(waiter.ticket.arrived, group.drained_at)
        not_before = group.backoff_until
        if not group.start_error:
            not_before = min(not_before, group.failed_at + _LONGEST_WAIT_AFTER_CRASH)
        if not draft.request_start(group, waiting_since, not_before):
            return False
    draft.promised[group] = promised + 1
    return True


def _last_resort(draft: Draft, waiter: Waiter) -> None:
    """Deals with a waiter that no variant can serve in the usual way."""
    # A failing worker is better than none: the requests that it failed may have been at fault.
    failing = [worker for worker in _usable_workers(waiter) if worker.state is State.FAILING]
    if failing:
        _admit_to_best(draft, waiter, failing, "it is failing, but no other is left")
    else:
        draft.actions.append(Reject(waiter, _why_no_worker(draft, waiter)))


def _why_no_worker(draft: Draft, waiter: Waiter) -> HostlerError:
    for group in waiter.groups:
        error = group.start_error or draft.pinned_memory_error(group)
        if error:
            return error
    message = f"{waiter.groups[0].variant.model} has no worker left to try."
    return HostlerError(503, "no_worker", message, Culprit.NOBODY, Retry.ELSEWHERE, retry_after=1)


def _reason(waiter: Waiter, group: WorkerGroup, workers: int, spilled: bool) -> str:
    """Says why a waiter goes to a tier that begins with this group and has so many workers."""
    if waiter.ticket.avoided_workers:
        return "an earlier worker failed"
    if spilled:
        return "the preferred variant was full"
    if workers > 1:
        return "the least loaded worker"
    if len(waiter.groups) == 1:
        return "the only worker for this request"
    if _preference(waiter, group) > min(_preference(waiter, other) for other in waiter.groups):
        return "the preferred variant was not running"
    return "the fastest measured variant" if _goes_by_speed(group) else "the preferred variant"
