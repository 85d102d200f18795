"""The scheduler: one pure function from the fleet's state to what should happen next.

The fleet calls `plan` after every event, and carries the actions out. A plan has three steps.

1. Place each waiting request, in order of priority (priority.py) and then of arrival (placement.py):
   - Each place where it could run has one cost, which is when it would finish there (options.py): the wait for a slot
     or for memory, a load and what that would evict, the prefill that isn't cached there, and decoding. It goes to the
     cheapest, and waits if that is one that it must wait for.
   - A new conversation keeps to what is preferred, unless it would have to wait there. On one machine that is a running
     variant before one that is starting or cold, and among those the first in `prefer` or the fastest. Among machines
     it is the one with the first variant in the model's `prefer` list, if the model has such a list.
   - If a variant's workers are full, another is asked for, up to its `replicas`. A model is never loaded a second way
     on one machine for overflow.
   - An interactive request that finds a worker full has one background request there paused, if one can be resumed.
   - If a model's background work has not run for `background_wait`, its oldest request is *starved*. That one goes
     first, may evict as an interactive one does, and then has a turn in which it is not paused.
   - A failing worker gets one trial request when its backoff is over, and any request that no other worker is left
     for. A request that nothing could serve is rejected.
2. Tend each variant's workers. Those that have drained or been idle for too long stop, and workers are asked for
   where fewer run than are wanted: preloads, and restarts after a crash. An evicted one's background requests pause.
3. Find memory for the workers that were asked for (room.py):
   - The one that has waited longest goes first. Later ones pass it only with memory that it doesn't need.
   - Idle workers are evicted for it, the least recently used first. Busy ones are too, once it has waited for
     `swap_after` and they have had a turn as long. Pinned and loading workers never are.
   - To an interactive request, a worker that has only background work is not busy. A background request evicts no
     worker that is in interactive use.
   - A further replica, or a worker that no request waits for, takes only memory that is free. A pinned variant's
     first worker is the exception.

Wherever a rule says "not yet", the plan ends with the time at which it should be made again.
"""

import math

from .actions import Action, Drain, Stop, Wake
from .draft import Draft, Priority, Snapshot
from .placement import place
from .priority import in_order_of_priority
from .room import Room
from .states import SERVING, End, State, Worker, WorkerGroup


def plan(snapshot: Snapshot, now: float) -> list[Action]:
    draft = Draft(snapshot, now)
    for waiter in in_order_of_priority(draft):
        place(draft, waiter)
    for group in snapshot.groups:
        _tend(draft, group)
    # This comes last, so that a worker that requests are waiting for is not taken for an idle one.
    if draft.start_requests:
        _find_room(draft)
    if draft.wake_at != math.inf:
        draft.actions.append(Wake(draft.wake_at))
    return draft.actions


def _tend(draft: Draft, group: WorkerGroup) -> None:
    for worker in group.workers:
        if draft.load(worker) == 0 and _should_stop(draft, worker):
            draft.actions.append(Stop(worker))
        elif worker.end is End.EVICTED:
            # One that leaves for another reason may have no successor that could resume its replies.
            _pause_if_in_the_way(draft, worker)
    waiting_since = group.drained_at if group.variant.settings.pinned else None
    for _ in range(group.wanted - draft.planned_size(group)):
        if not draft.request_start(group, waiting_since, not_before=group.backoff_until):
            break


def _should_stop(draft: Draft, worker: Worker) -> bool:
    """Says whether a worker that has no requests should stop now."""
    if worker.state is State.DRAINING:
        return True
    may_expire = worker.state in SERVING and not worker.variant.settings.pinned
    return may_expire and draft.is_due(worker.idle_until)


def _find_room(draft: Draft) -> None:
    for action in Room(draft).allot():
        draft.actions.append(action)
        if isinstance(action, Drain) and draft.load(action.worker) == 0:
            draft.actions.append(Stop(action.worker))
        elif isinstance(action, Drain):
            _pause_if_in_the_way(draft, action.worker)


def _pause_if_in_the_way(draft: Draft, evicted: Worker) -> None:
    """Pauses an evicted worker's background requests, if an interactive one waits for its memory or its model."""
    needs_memory = any(request.priority is not Priority.BACKGROUND for request in draft.start_requests)
    if needs_memory or draft.has_interactive_waiter(evicted.group):
        draft.pause(draft.pausable(evicted))
