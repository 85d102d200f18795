"""What failures cost a worker or its variant: strikes, backoffs, and giving up on restarts."""

import logging
import math
from collections.abc import Sequence

from ..errors import HostlerError, unavailable
from .states import End, Worker
from .supervisor import Fault

log = logging.getLogger("hostler")

STRIKES = 3  # The failed requests in a row that take a worker out of rotation.
_STABLE_SECONDS = 60  # When a worker that lasted this long fails, its variant's earlier failures are forgotten.
_FURTHER_LOADS_OF_PROVEN = 4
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


def _count_crash(worker: Worker, now: float) -> None:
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


def end_of(worker: Worker, fault: Fault | None) -> End:
    """Says why a worker has ended. A fault outweighs what the fleet had in mind for it."""
    if fault is None or (worker.faulty and not fault.died):
        assert worker.end is not None
        return worker.end
    return End.START_FAILED if worker.ready_at is None else End.CRASHED


def record_fault(worker: Worker, end: End, fault: Fault, last_output: Sequence[str], now: float) -> None:
    """Logs how a worker failed, and decides when its variant may be started again."""
    group = worker.group
    was_let_go = worker.end is not None and not worker.faulty
    if was_let_go or worker.ready_at is not None:
        log.warning("%s %s (%s)", worker.id, fault.text, end, extra=worker.log_fields)
        if not was_let_go:
            _count_crash(worker, now)
    elif fault.may_be_chance and not group.start_error and group.lost_loads < _further_loads(worker, fault):
        group.lost_loads += 1
        log.warning("%s %s while it loaded, and gets another try", worker.id, fault.text, extra=worker.log_fields)
    else:
        _count_crash(worker, now)
        group.start_error = _start_error(worker, fault, last_output, now)
        log.error("%s", group.start_error, extra=worker.log_fields)


def _further_loads(worker: Worker, fault: Fault) -> int:
    """A variant that has loaded before, and has not now given up by itself, is very likely to load again."""
    return _FURTHER_LOADS_OF_PROVEN if worker.group.speed.load and not fault.gave_up else 1


def _start_error(worker: Worker, fault: Fault, last_output: Sequence[str], now: float) -> HostlerError:
    """Returns the error for a worker that never got ready. Only such a worker's output is sure to hold no prompt."""
    retry_after = max(math.ceil(worker.group.backoff_until - now), 1)
    if fault.lacks_file:
        message = f"{worker.variant.model} can't be served now: {worker.id} {fault.text}."
        return unavailable("model_unavailable", message, retry_after)
    message = f"{worker.id} can't start: it {fault.text}."
    if last_output:
        message = "\n".join([f"{message} Its last output:", *last_output])
    return unavailable("worker_start_failed", message, retry_after)
