"""The one decision function. It does no I/O and changes nothing; the fleet runs it after every event."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby

from hostler_backends.models.memory import size_words

from ..errors import Culprit, HostlerError, Retry, unavailable
from ..upstream.activity import BYTES_PER_TOKEN
from .actions import Action, Drain, Grant, Reject, Stop, Wake
from .room import Room, Wish, pinned_bytes, reserved_bytes
from .states import LEAVING, SERVING, Pool, State, Waiter, Worker


@dataclass(slots=True)
class Snapshot:
    waiters: Sequence[Waiter]  # in order of arrival
    pools: Collection[Pool]  # those that have a process, or want one
    budget: int
    swap_after: float


_LONGEST_WAIT_AFTER_CRASH = 2  # one request that crashes workers must not cost the others a long backoff

_USUAL_PREFILL = 0.002  # seconds a token, until it has been measured
_OUTDATED = HostlerError(503, "no_worker", "The model changed. Try again.", Culprit.NOBODY, Retry.AFRESH, retry_after=1)

_RUNNING, _STARTING, _COLD, _BACKING_OFF = range(4)
_SOON_READY = (State.STARTING, State.CHECKING)
_WORKING = (State.READY, *_SOON_READY)
_MAY_LEAVE = (State.CHECKING, *LEAVING)


def plan(snapshot: Snapshot, now: float) -> list[Action]:
    planner = _Planner(snapshot, now)
    for waiter in snapshot.waiters:
        planner.place(waiter)
    for pool in snapshot.pools:
        planner.tend(pool)
    planner.find_room()
    return planner.actions if planner.wake_at == math.inf else [*planner.actions, Wake(planner.wake_at)]


def _rank(pool: Pool, waiter: Waiter) -> tuple[float, int]:
    """Under `prefer: fastest`, measured variants come first. Prefill counts only if it is known for all of them."""
    if not (pool.variant.by_speed and pool.speed.decode):
        return math.inf, pool.variant.rank
    return pool.speed.seconds(all(each.speed.prefill for each in waiter.pools if each.speed.decode)), 0


def _reason(waiter: Waiter, pool: Pool, workers: int, spilled: bool) -> str:
    if waiter.ticket.tried:
        return "an earlier worker failed"
    if spilled:
        return "the preferred variant was full"
    if workers > 1:
        return "the least loaded worker"
    if len(waiter.pools) == 1:
        return "the only worker for this request"
    if _rank(pool, waiter) > min(_rank(other, waiter) for other in waiter.pools):
        return "the preferred variant was not running"
    return "the fastest measured variant" if pool.variant.by_speed and pool.speed.decode else "the preferred variant"


def _reading_time(pool: Pool, size: int) -> float:
    return size / BYTES_PER_TOKEN * (pool.speed.prefill or _USUAL_PREFILL)


class _Planner:
    """Keeps count of what the plan has given away so far."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self.snapshot, self.now = snapshot, now
        self.actions: list[Action] = []
        self.wake_at = math.inf
        self._granted: dict[Worker, int] = {}
        self._held: set[Worker] = set()  # for a request that needs one to itself
        self._wishes: list[Wish] = []
        self._wished: dict[Pool, int] = {}
        self._promised: dict[Pool, int] = {}  # slots on workers that are not ready yet
        self._full: set[tuple[Pool, ...]] = set()

    def place(self, waiter: Waiter) -> None:
        if any(pool.retired for pool in waiter.pools):
            return self.actions.append(Reject(waiter, _OUTDATED))
        if waiter.pools in self._full and not waiter.ticket.tried:
            return None
        if self._go_home(waiter):
            return None
        ranked = [(self._standing(pool, waiter), _rank(pool, waiter), pool) for pool in waiter.pools]
        ranked = sorted((entry for entry in ranked if entry[0] is not None), key=lambda entry: entry[:2])
        if not ranked:
            return self._last_resort(waiter)
        for position, ((standing, _), entries) in enumerate(groupby(ranked, key=lambda entry: entry[:2])):
            pools = [pool for _, _, pool in entries]
            workers = [worker for pool in pools for worker in pool.workers if self._in_rotation(worker)]
            if self._grant(waiter, workers, _reason(waiter, pools[0], len(workers), spilled=position > 0)):
                return None
            # A full variant spills onto what is there already, but never loads the model a second way.
            if (position == 0 or standing in (_RUNNING, _STARTING)) and any(
                self._promise(pool, waiter) for pool in pools
            ):
                return None
        if not waiter.ticket.tried:
            self._full.add(waiter.pools)
        return None

    def tend(self, pool: Pool) -> None:
        settings = pool.variant.settings
        for worker in pool.workers:
            if self._load(worker):
                continue
            may_idle_out = worker.state in SERVING and not settings.pinned
            if worker.state is State.DRAINING or (may_idle_out and self._due(worker.idle_until)):
                self.actions.append(Stop(worker))
        # Only a pinned variant's first worker may push others out when no request waits for it.
        since = pool.yielded_at if settings.pinned else math.inf
        while self._size(pool) < pool.wanted and self._wish(pool, since, pool.start_at):
            pass

    def find_room(self) -> None:
        """It comes last, so that a worker with requests waiting is not taken for idle."""
        if not self._wishes:
            return
        stopped = {action.worker for action in self.actions if isinstance(action, Stop)}
        room = Room(self.snapshot.pools, stopped, self.snapshot.budget, self.snapshot.swap_after, self._due)
        for action in room.allot(self._wishes, self._busy):
            self.actions.append(action)
            if isinstance(action, Drain) and not self._load(action.worker):
                self.actions.append(Stop(action.worker))

    def _go_home(self, waiter: Waiter) -> bool:
        """To the worker that holds its conversation. It waits there as long as a prefill elsewhere would take."""
        trail, tried = waiter.ticket.trail, waiter.ticket.tried
        if trail is None:
            return False
        workers = [w for pool in waiter.pools for w in pool.workers if w.state is State.READY and w not in tried]
        home = max(workers, key=lambda worker: worker.slots.holds(trail), default=None)
        if home is None or not (held := home.slots.holds(trail)):
            return False
        if self._grant(waiter, [home], "it holds this conversation"):
            return True
        others = [w for w in workers if w is not home and self._load(w) < (w.parallel or math.inf)]
        costs = (_reading_time(worker.pool, held - worker.slots.shared(trail)) for worker in others)
        return not self._due(waiter.ticket.arrived + min(costs, default=_reading_time(home.pool, held)))

    def _busy(self, worker: Worker) -> bool:
        return self._load(worker) > 0 or worker.pool in self._promised

    def _standing(self, pool: Pool, waiter: Waiter) -> int | None:
        """How soon a pool could serve this waiter; None for not at all."""
        untried = [worker for worker in pool.workers if worker not in waiter.ticket.tried]
        if any(worker.state is State.CHECKING or self._in_rotation(worker) for worker in untried):
            return _RUNNING if pool.managed else _COLD  # an attached server gets no bonus for being up
        if any(worker.state is State.STARTING for worker in untried):
            return _STARTING
        # A start that failed while this request waited is not tried again for it.
        wont_start = pool.start_error and (self.now < pool.start_at or pool.failed_at >= waiter.ticket.arrived)
        staying = sum(worker.state not in _MAY_LEAVE for worker in pool.workers)
        if not pool.managed or wont_start or staying >= pool.variant.settings.replicas or self._pinned_out(pool):
            return None
        return _COLD if self.now >= pool.start_at else _BACKING_OFF

    def _pinned_out(self, pool: Pool) -> HostlerError | None:
        """Why a variant can't start even if every worker that may be evicted is."""
        needs, budget = pool.variant.footprint.of(1), self.snapshot.budget
        others = [other for other in self.snapshot.pools if other is not pool and other.variant.settings.pinned]
        if needs + (held := pinned_bytes(others)) <= budget:
            return None
        names = ", ".join(dict.fromkeys(other.variant.model for other in others if other.workers))
        numbers = f"needs {size_words(needs)}, and pinned models hold {size_words(held)} of {size_words(budget)}"
        fix = f"Unload or unpin {names}, lower a `context`, or raise `memory`."
        return unavailable("memory_pinned", f"{pool.variant.model} {numbers}. {fix}", retry_after=60)

    def _in_rotation(self, worker: Worker) -> bool:
        on_trial = worker.state is State.FAILING and self.now >= worker.trial_at and not self._load(worker)
        return worker.state is State.READY or on_trial

    def _last_resort(self, waiter: Waiter) -> None:
        """A failing worker is better than none: the requests that it failed may have been at fault."""
        pools = waiter.pools
        failing = [
            w for pool in pools for w in pool.workers if w.state is State.FAILING and w not in waiter.ticket.tried
        ]
        if failing:
            self._grant(waiter, failing, "it is failing, but no other is left")
            return
        error = next(filter(None, (pool.start_error or self._pinned_out(pool) for pool in pools)), None)
        message = f"{waiter.pools[0].variant.model} has no worker left to try."
        nobody = HostlerError(503, "no_worker", message, Culprit.NOBODY, Retry.ELSEWHERE, retry_after=1)
        self.actions.append(Reject(waiter, error or nobody))

    def _grant(self, waiter: Waiter, workers: list[Worker], reason: str) -> bool:
        ticket = waiter.ticket
        workers = [w for w in workers if w not in ticket.tried and w not in self._held and not w.exclusive]
        roomy = [w for w in workers if self._load(w) < (1 if ticket.alone else w.parallel or math.inf)]
        best = min(
            roomy or workers,
            key=lambda w: (self._load(w), w.slots.held if ticket.trail else 0, w.last_used),
            default=None,
        )
        if best and ticket.alone:
            self._held.add(best)  # later requests must not keep it from emptying
        if not (best and roomy):
            return False
        self._granted[best] = self._granted.get(best, 0) + 1
        self.actions.append(Grant(waiter, best, reason))
        return True

    def _promise(self, pool: Pool, waiter: Waiter) -> bool:
        """Reserves a slot on a worker that will soon be ready, and wishes for one if need be."""
        parallel = pool.variant.parallel or 0
        coming = sum(parallel - worker.in_flight for worker in pool.workers if worker.state in _SOON_READY)
        promised = self._promised.get(pool, 0)
        since = max(waiter.ticket.arrived, pool.yielded_at)  # or the requests left over from a drain would undo it
        start_at = pool.start_at if pool.start_error else min(pool.start_at, pool.failed_at + _LONGEST_WAIT_AFTER_CRASH)
        if promised >= coming + parallel * self._wished.get(pool, 0) and not self._wish(pool, since, start_at):
            return False
        self._promised[pool] = promised + 1
        return True

    def _wish(self, pool: Pool, since: float, start_at: float) -> bool:
        if not pool.managed or self._size(pool) >= pool.variant.settings.replicas or not self._due(start_at):
            return False
        if pool in self._wished or any(worker.state in _WORKING for worker in pool.workers):
            since = math.inf  # a further replica takes only memory that is free
            if pool.variant.footprint.each > self.snapshot.budget - reserved_bytes(self.snapshot.pools):
                return False
        elif self._pinned_out(pool):
            return False
        self._wished[pool] = self._wished.get(pool, 0) + 1
        self._wishes.append(Wish(pool, since))
        return True

    def _size(self, pool: Pool) -> int:
        return len(pool.workers) + self._wished.get(pool, 0)

    def _load(self, worker: Worker) -> int:
        return worker.in_flight + self._granted.get(worker, 0)

    def _due(self, moment: float) -> bool:
        """Whether the moment has come. If not, the plan asks to be made again then."""
        if moment > self.now:
            self.wake_at = min(self.wake_at, moment)
        return moment <= self.now
