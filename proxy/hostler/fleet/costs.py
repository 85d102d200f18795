"""Predicts how long things take, from measured speeds. It only reads the fleet's state."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

from ..speeds import USUAL_DECODE, USUAL_PREFILL, USUAL_REPLY_TOKENS, Speed
from ..upstream.activity import BYTES_PER_TOKEN
from .draft import Snapshot, reserved_bytes
from .states import LEAVING, Worker, WorkerGroup
from .tickets import Ticket

_UNMEASURED_LOAD_BYTES_PER_SECOND = 2**30
_LONGEST_TURN = 600  # `swap_after` may be never, and a prediction must be finite to be written as JSON.
# A variant that has never been measured is taken to beat the best that has. So it is tried, and then it is known.
_OPTIMISM = 0.5
_OPTIMISM_OF_PREFILL = 0.9  # Some servers never say how much they read, so this one may stay unmeasured.


class Work:
    """What one request asks of a worker, and how long each of its variants would take for that."""

    def __init__(self, ticket: Ticket, groups: Sequence[WorkerGroup]) -> None:
        self._prompt_bytes = ticket.fingerprint.size if ticket.fingerprint else ticket.size
        speeds = [group.speed for group in groups]
        usual_tokens = next((speed.reply_tokens for speed in speeds if speed.reply_tokens), USUAL_REPLY_TOKENS)
        self._reply_tokens = usual_tokens if ticket.token_limit is None else min(ticket.token_limit, usual_tokens)
        self._prefill_guess = _least(speed.prefill for speed in speeds) * _OPTIMISM_OF_PREFILL or USUAL_PREFILL
        self._decode_guess = _least(speed.decode for speed in speeds) * _OPTIMISM or USUAL_DECODE

    def seconds(self, speed: Speed, cached_bytes: int, neighbours: int) -> tuple[float, float]:
        """Returns the seconds of prefill and of decoding, on a machine that runs so many other requests."""
        slowdown = speed.slowdown_beside(neighbours)
        prefill_tokens = max(self._prompt_bytes - cached_bytes, 0) / BYTES_PER_TOKEN
        prefill = prefill_tokens * (speed.prefill or self._prefill_guess) * slowdown
        return prefill, self._reply_tokens * (speed.decode or self._decode_guess) * slowdown


def _least(figures: Iterable[float]) -> float:
    return min(filter(None, figures), default=0)


def turn_seconds(speed: Speed, slots: int) -> float:
    """Returns how long a usual request holds one slot of a full worker."""
    tokens = speed.reply_tokens or USUAL_REPLY_TOKENS
    return tokens * (speed.decode or USUAL_DECODE) * speed.slowdown_beside(slots - 1)


def remaining_seconds(worker: Worker, now: float) -> list[float]:
    """Predicts the time left of each request on a worker. One that is overdue will take as long again."""
    remaining = [abs(grant.expected_end - now) for grant in worker.grants]
    # Those that this plan has yet to hear of are taken to be half done.
    return remaining or [turn_seconds(worker.group.speed, worker.in_flight) / 2] * worker.in_flight


def load_seconds(group: WorkerGroup) -> float:
    """Predicts a load. Until one has been measured, an engine's goes by its weights, and a command's counts as none."""
    info = group.variant.info
    return group.speed.load or (info.weights_bytes / _UNMEASURED_LOAD_BYTES_PER_SECOND if info else 0)


def eviction_seconds(snapshot: Snapshot, group: WorkerGroup, now: float) -> tuple[float, float]:
    """Predicts the wait for the memory of a group's first worker, and the time to load again what that would evict."""
    shortfall = group.variant.footprint.of(1) - (snapshot.budget - reserved_bytes(snapshot.groups))
    others = [worker for other in snapshot.groups if not other.variant.settings.pinned for worker in other.workers]
    # This is the order in which room.py evicts.
    others.sort(key=attrgetter("last_used"))
    others.sort(key=lambda worker: (worker.state not in LEAVING, worker.in_flight > 0))
    wait = 0.0
    reload = 0.0
    for victim in others:
        if shortfall <= 0:
            break
        if not victim.variant.footprint.of(1):
            continue
        shortfall -= victim.variant.footprint.of(1)
        last_reply = max(remaining_seconds(victim, now), default=0)
        if victim.state in LEAVING:
            wait = max(wait, last_reply)
        else:
            wait = max(wait, last_reply, min(snapshot.swap_after, _LONGEST_TURN) if victim.in_flight else 0)
            reload += load_seconds(victim.group)
    return wait, reload
