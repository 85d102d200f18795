"""What failures cost a worker or its variant: strikes, backoffs, and giving up on restarts."""

import math
from collections.abc import Sequence

from ..errors import HostlerError, unavailable
from .states import Worker

STRIKES = 3  # The failed requests in a row that take a worker out of rotation.
_STABLE_SECONDS = 60  # When a worker that lasted this long fails, its variant's earlier failures are forgotten.
_MAX_RESTARTS = 6  # After these, only a request starts a variant again, unless it is pinned.


def backoff(failures: int) -> float:
    """Returns the seconds to wait after so many failures in a row: none after one, then 1, doubling up to 30."""
    if failures <= 1:
        return 0
    doublings = min(failures - 2, 5)
    return min(2.0**doublings, 30)


def count_strike(worker: Worker, now: float) -> None:
    """Counts a failed request. The strike that takes the worker out of rotation puts its trial 1 s away."""
    worker.strikes += 1
    worker.trial_at = max(worker.trial_at, now + backoff(worker.strikes - STRIKES + 2))


def count_crash(worker: Worker, now: float) -> None:
    """Counts a worker that has ended through a fault against its variant, and sets the backoff before a restart."""
    group = worker.group
    was_stable = worker.ready_at is not None and now - worker.ready_at > _STABLE_SECONDS
    group.failures = 1 if was_stable else group.failures + 1
    group.failed_at = now
    if worker.ready_at is None:
        # A start that failed would fail again at once, so even the first one is followed by a wait.
        group.backoff_until = now + backoff(group.failures + 1)
    else:
        group.backoff_until = now + backoff(group.failures)
    if group.failures > _MAX_RESTARTS and not group.variant.settings.pinned:
        group.wanted = min(group.wanted, len(group.workers))


def start_error(worker: Worker, fault: str, last_output: Sequence[str], now: float) -> HostlerError:
    """Returns the error for a worker that never got ready. Only such a worker's output is sure to hold no prompt."""
    message = f"{worker.id} can't start: it {fault}."
    if last_output:
        message = "\n".join([f"{message} Its last output:", *last_output])
    return unavailable("worker_start_failed", message, retry_after=math.ceil(worker.group.backoff_until - now))
