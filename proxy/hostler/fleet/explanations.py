"""Says in one line why a worker is swapped out, and what a request waits for. It only reads the fleet's state."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from hostler_backends.models.memory import size_words

from .draft import Snapshot, reserved_bytes
from .states import LEAVING, State, Worker, WorkerGroup


class Swap(NamedTuple):
    time: float  # As Unix time.
    text: str


def explain_swap(evicted: Worker, for_group: WorkerGroup, snapshot: Snapshot) -> Swap:
    variant = for_group.variant
    needed = size_words(variant.footprint.of(1))
    free = size_words(max(snapshot.budget - reserved_bytes(snapshot.groups), 0))
    if not evicted.grants:
        why = "it was idle"
    elif all(grant.background for grant in evicted.grants):
        why = "it had only background work"
    else:
        why = "its turn was over"
    text = f"{evicted.id} makes room for {variant.model}, which needs {needed} with {free} free: {why}."
    return Swap(time.time(), text)


def explain_wait(groups: Sequence[WorkerGroup], snapshot: Snapshot, names_others: bool) -> str:
    """Completes "it waits for ...", for a request that could run in these groups. It may name other models."""
    workers = [worker for group in groups for worker in group.workers]
    if loading := [worker for worker in workers if worker.state is State.STARTING]:
        return f"{loading[0].id} to load"
    if serving := [worker for worker in workers if worker.state not in (State.DOWN, *LEAVING)]:
        return f"a slot on {' or '.join(worker.id for worker in serving)}"
    if any(group.backoff_until > time.monotonic() for group in groups):
        return "a restart after a crash"
    holders = [worker.id for group in snapshot.groups if group.variant.footprint.of(1) for worker in group.workers]
    needed = size_words(min(group.variant.footprint.of(1) for group in groups))
    if not holders:
        return "a worker"
    return f"{needed} of memory, which is held by {', '.join(holders) if names_others else 'other models'}"
