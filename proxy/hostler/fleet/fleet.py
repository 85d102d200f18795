"""The fleet, which is the one owner of the workers' state.

Every event is handled in the same way: it changes the state, and then the scheduler's plan is made and carried out.
Nothing awaits in between, so a plan is never carried out on a state other than the one that it was made for.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Protocol

from hostler_backends.engines.adapter import Program
from hostler_backends.engines.peer import Peer

from ..background import Background
from ..caches import PromptCache, SavedCaches
from ..config import Settings
from ..errors import unavailable
from ..upstream.activity import OpenRequest
from ..upstream.connection import Stuck
from ..upstream.feed import Report
from ..upstream.upstream import Upstream
from ..variants import AnyVariant, Variant
from .actions import Admit, Drain, Pause, Predict, Regret, Reject, Start, Stop, Wake
from .draft import Snapshot, reserved_bytes
from .explanations import Swap, explain_swap
from .failures import STRIKES, count_strike, end_of, record_fault
from .lease import Lease
from .peers import Peers
from .process_supervisor import ProcessSupervisor
from .queue import Queue
from .room import surplus
from .roster import Roster
from .scheduler import plan
from .server_supervisor import ServerSupervisor
from .states import SERVING, End, State, Worker, WorkerGroup
from .supervisor import Fault, Supervisor
from .tickets import Grant, Prediction, Ticket, Waiter
from .watchdog import Watchdog

log = logging.getLogger("hostler")

_SWAPS_KEPT = 10


class Observer(Protocol):
    """Who is told what happens to the workers that Hostler starts."""

    def worker_started(self, worker: Worker) -> None: ...
    def worker_loaded(self, worker: Worker, seconds: float) -> None: ...
    def worker_evicted(self, worker: Worker) -> None: ...
    def worker_ended(self, worker: Worker, end: End) -> None: ...


class Fleet:
    def __init__(self, observer: Observer, settings: Settings, budget_bytes: int) -> None:
        self._observer = observer
        self._roster = Roster()
        self._queue = Queue()
        self._peers = Peers(self._roster.workers)
        self._supervisors: dict[Worker, Supervisor] = {}
        self._watchdogs: dict[Worker, Watchdog] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._wake_at = math.inf
        self.workers = self._roster.workers
        self.speeds = self._roster.speeds
        self.waiters = self._queue.waiters
        self.groups_of = self._roster.groups_of
        self.saved_caches = SavedCaches()
        self.swaps: deque[Swap] = deque(maxlen=_SWAPS_KEPT)
        # Each event counts as a change, and sets `changed`, for those who tell others how the fleet is.
        self.changes = 0
        self.changed = asyncio.Event()
        self.configure(settings, budget_bytes)

    @property
    def reserved_bytes(self) -> int:
        return reserved_bytes(self._roster.active)

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.waiters, self._roster.active, self.budget_bytes, self._settings.swap_after)

    @property
    def busy(self) -> bool:
        return bool(self.waiters) or any(worker.in_flight for worker in self.workers.values())

    @property
    def crashed_variants(self) -> set[tuple[str, str]]:
        """The model and format of each variant that has lost a worker, and has not been unloaded or removed since."""
        return {(group.variant.model, group.variant.format) for group in self._roster.groups.values() if group.failures}

    def redact(self, text: str) -> str:
        return self._settings.redact(text)

    def running(self, variants: Sequence[AnyVariant]) -> list[Worker]:
        """Returns the processes of these variants that take requests."""
        groups = self._roster.groups_of(variants)
        return [worker for group in groups for worker in group.workers if worker.state is State.READY and worker.pid]

    # Following the config and the catalog

    def configure(self, settings: Settings, budget_bytes: int) -> None:
        """Takes new settings, which have their full effect with the next `sync`."""
        self._settings = settings
        self.budget_bytes = budget_bytes
        self.background_wait = settings.background_wait
        self.saved_caches.set_limit(settings.saved_caches)

    def sync(self, variants: Iterable[AnyVariant], end: End = End.RECONFIGURED) -> None:
        """Adopts a catalog's variants. The workers of those that changed or went finish their requests and stop."""
        is_up: dict[Variant, bool] = {}
        for variant in variants:
            if isinstance(variant, Variant):
                is_up[variant] = True
            elif variant.planned and not variant.planned.managed:
                # A server that is down keeps its worker, so that the status and the metrics show it as down.
                is_up[variant.planned] = False
        left_over = self._roster.adopt(is_up)
        for worker in left_over:
            self._roster.drain(worker, end)
        for worker in surplus(self._roster.active, self.budget_bytes):
            self._roster.drain(worker, end)
        for worker in left_over:
            # A server holds no memory here, so its worker goes at once, and its successor can have its id.
            if not worker.variant.managed:
                self._stop(worker)
        for variant, group in self._roster.groups.items():
            if not variant.managed:
                self._follow_server(group, is_up[variant])
        self._replan()

    def _follow_server(self, group: WorkerGroup, is_up: bool) -> None:
        worker = group.workers[0] if group.workers else self._add_worker(group, State.DOWN)
        if is_up and isinstance(group.variant.adapter, Peer):
            self._peers.update(worker)
        elif not is_up or worker.state is State.DOWN:
            worker.strikes = 0
            worker.become(State.READY if is_up else State.DOWN)

    # Loading and unloading

    async def load(self, ticket: Ticket) -> Worker:
        """Returns a ready worker for the ticket. Unless one is running, it waits its turn as a request does."""
        running = self.running(ticket.variants)
        if running:
            worker = running[0]
        else:
            grant = await self.acquire(ticket)
            self.release(grant, succeeded=None)
            worker = grant.worker
        worker.last_used = time.monotonic()
        if ticket.background is None:
            worker.interactive_at = worker.last_used
        if ticket.sets_keep_alive:
            worker.keep_alive = ticket.keep_alive
        self._replan()
        return worker

    async def unload(self, variants: Sequence[AnyVariant]) -> list[Worker]:
        """Stops the variants' processes. It returns them when their requests have finished and they have exited."""
        workers = []
        for group in self._roster.groups_of(variants):
            if group.variant.managed:
                group.wanted = 0
                group.failures = 0
                workers += group.workers
        for worker in workers:
            self._roster.drain(worker, End.UNLOADED)
        supervisors = [self._supervisors[worker] for worker in workers]
        self._replan()
        for supervisor in supervisors:
            await supervisor.wait_until_ended()
        return workers

    async def close(self) -> None:
        """Stops every worker, busy or not."""
        self.sync([], End.SHUTDOWN)
        supervisors = dict(self._supervisors)
        for worker in supervisors:
            self._stop(worker)
        for supervisor in supervisors.values():
            await supervisor.wait_until_ended()
        await self.saved_caches.settle()

    # Leases

    def lease(self, ticket: Ticket) -> Lease:
        return Lease(self, ticket)

    async def acquire(self, ticket: Ticket) -> Grant:
        waiter = Waiter(ticket, self._roster.groups_of(ticket.variants))
        if not waiter.groups:
            raise unavailable("shutting_down", "Hostler is shutting down.")
        outcome = self._queue.join(waiter)
        self._replan()
        # A retry was let in once already, so it is not turned away now.
        if not outcome.done() and not (ticket.avoided_workers or ticket.was_paused):
            self._queue.reject_if_full(waiter, self._settings.max_queue)
        try:
            return outcome.result() if outcome.done() else await asyncio.shield(outcome)
        except asyncio.CancelledError:
            if not outcome.done():
                self._queue.withdraw(waiter)
                self._replan()
            elif outcome.exception() is None:
                # It was admitted in the same instant.
                self.release(outcome.result(), succeeded=None)
            raise

    def release(self, grant: Grant, succeeded: bool | None) -> None:
        """Ends a request on a worker. `succeeded` is None if the request says nothing about the worker."""
        worker = grant.worker
        worker.grants.remove(grant)
        worker.in_flight -= 1
        worker.exclusive = False
        worker.last_used = time.monotonic()
        if grant.background is None:
            worker.interactive_at = worker.last_used
        elif not grant.background.is_outside_pool:
            worker.group.background_ran_at = worker.last_used
        if succeeded:
            worker.strikes = 0
            worker.trial_at = 0
        elif succeeded is False:
            count_strike(worker, worker.last_used)
        if worker.state in SERVING and succeeded is False:
            self._check(worker)
        elif worker.state in SERVING:
            self._serve(worker)
        self._replan()

    # The supervisors' reports. `Reports` in supervisor.py says what each means.

    def connected(self, worker: Worker, upstream: Upstream, pid: int | None = None) -> None:
        worker.upstream = upstream
        worker.pid = pid

    def equipped(self, worker: Worker, concurrency: int, cache: PromptCache) -> None:
        worker.reported_concurrency = concurrency
        worker.cache = cache
        worker.group.last_cache = cache

    def became_ready(self, worker: Worker) -> None:
        if worker.state is not State.STARTING:
            return
        now = time.monotonic()
        log.info("%s is ready after %.1f s", worker.id, now - worker.started_at, extra=worker.log_fields)
        self._observer.worker_loaded(worker, now - worker.started_at)
        worker.become(State.READY)
        worker.ready_at = now
        worker.last_used = now
        group = worker.group
        group.start_error = None
        group.lost_loads = 0
        group.forgone_seconds = 0
        group.speed.note_load(now - worker.started_at)
        # From now on it is replaced if it crashes.
        group.wanted = max(group.wanted, sum(1 for other in group.workers if other.ready_at is not None))
        self._replan()

    def missed_probe(self, worker: Worker) -> None:
        if worker.state in SERVING:
            self._check(worker)
            self._replan()

    def checked(self, worker: Worker, works: bool) -> None:
        if worker.state is not State.CHECKING:
            return
        if works:
            self._serve(worker)
        else:
            self._condemn(worker, End.UNHEALTHY)
        self._replan()

    def ending(self, worker: Worker) -> None:
        worker.become(State.STOPPING)

    def ended(self, worker: Worker, fault: Fault | None = None, last_output: Sequence[str] = ()) -> None:
        del self._supervisors[worker]
        del self._watchdogs[worker]
        self._roster.remove(worker)
        if worker.variant.managed:
            end = end_of(worker, fault)
            self._observer.worker_ended(worker, end)
            if fault:
                record_fault(worker, end, fault, [self.redact(line) for line in last_output], time.monotonic())
            else:
                log.info("%s has stopped (%s)", worker.id, end, extra=worker.log_fields)
        self._roster.deactivate_if_empty(worker.group)
        self._replan()

    # The watchdogs' and the inventory's reports

    def hung(self, worker: Worker) -> None:
        """Fails the requests of a worker that has hung, so that they go on elsewhere."""
        stall = _stall_words(worker)
        log.warning("%s %s", worker.id, stall, extra=worker.log_fields)
        if not worker.variant.managed:
            # A server can't be restarted. The first of its requests to fail now takes it out of rotation.
            worker.strikes = max(worker.strikes, STRIKES - 1)
        elif worker.state is not State.STOPPING:
            # It is killed at once, or a request that had only been waiting to restore its cache would wait anew.
            self._condemn(worker, End.HUNG)
            self._stop(worker)
        worker.upstream.client.give_up(stall)

    def stuck(self, worker: Worker, request: OpenRequest) -> None:
        """Fails one request that has gone silent, so that it is resumed or tried again. The others go on."""
        if request.connection:
            stall = f"{_stall_words(worker)} on one request"
            log.warning("%s %s", worker.id, stall, extra=worker.log_fields)
            request.connection.fail(Stuck(stall))

    def server_did_not_list(self, workers: Sequence[Worker], seconds: float) -> None:
        """Takes a busy server that gave no model list out of rotation for so long, if it shows no progress either."""
        if not all(self._watchdogs[worker].is_silent for worker in workers if worker.in_flight):
            return
        for worker in workers:
            if worker.state is State.READY:
                log.warning("%s has gone silent, and is out of rotation", worker.id, extra=worker.log_fields)
            if worker.state in SERVING:
                worker.strikes = max(worker.strikes, STRIKES)
                worker.trial_at = time.monotonic() + seconds
                worker.become(State.FAILING)
        self._replan()

    def heard_of_peer(self, machine: str, news: Report | str) -> None:
        """Takes another Hostler's report, or the words for why there is none."""
        self._peers.take(machine, news)
        # This counts as no change, or two Hostlers that follow each other would set off each other's reports for ever.
        self._plan_and_act()

    # Carrying plans out

    def _replan(self) -> None:
        self.changes += 1
        self.changed.set()
        self._plan_and_act()

    def _plan_and_act(self) -> None:
        now = time.monotonic()
        for action in plan(self.snapshot, now):
            match action:
                case Admit(waiter, grant, is_turn):
                    self._admit(waiter, grant, is_turn, now)
                case Pause(Grant(background=Background() as background)):
                    background.ask_to_pause()
                case Reject(waiter, error):
                    self._queue.reject(waiter, error)
                case Predict(waiter, group, estimate):
                    waiter.prediction = Prediction(group, estimate)
                case Regret(group, seconds):
                    group.forgone_seconds += seconds
                case Start(group):
                    self._start(group)
                case Drain(worker, for_group):
                    self._evict(worker, for_group)
                case Stop(worker):
                    self._stop(worker)
                case Wake(at):
                    self._wake_by(at, now)

    def _admit(self, waiter: Waiter, grant: Grant, is_turn: bool, now: float) -> None:
        if grant.background and is_turn:
            grant.background.begin_turn()
        worker = grant.worker
        worker.grants.append(grant)
        worker.in_flight += 1
        worker.exclusive = waiter.ticket.alone
        if waiter.ticket.sets_keep_alive:
            worker.keep_alive = waiter.ticket.keep_alive
        worker.last_used = now
        self._watchdogs[worker].watch()
        self._queue.admit(waiter, grant)

    def _evict(self, worker: Worker, for_group: WorkerGroup) -> None:
        swap = explain_swap(worker, for_group, self.snapshot)
        log.info("%s", swap.text, extra=worker.log_fields)
        self.swaps.append(swap)
        self._observer.worker_evicted(worker)
        self._roster.drain(worker, End.EVICTED)

    def _wake_by(self, at: float, now: float) -> None:
        """Makes sure of a plan at that time or sooner. A plan that comes too soon only asks again."""
        if at >= self._wake_at:
            return
        if self._timer:
            self._timer.cancel()
        self._wake_at = at
        # The loop's timers may fire up to a millisecond early.
        self._timer = asyncio.get_running_loop().call_later(at - now + 0.001, self._wake)

    def _wake(self) -> None:
        self._timer = None
        self._wake_at = math.inf
        self._replan()

    def _start(self, group: WorkerGroup) -> None:
        worker = self._add_worker(group, State.STARTING)
        variant = group.variant
        log.info("%s is starting: %s on %s", worker.id, variant.origin, variant.adapter.name, extra=worker.log_fields)
        self._observer.worker_started(worker)

    def _add_worker(self, group: WorkerGroup, state: State) -> Worker:
        worker = self._roster.add(group, state)
        supervisor = self._supervisor_for(worker)
        self._supervisors[worker] = supervisor
        self._watchdogs[worker] = Watchdog(worker, supervisor, self)
        supervisor.start()
        return worker

    def _supervisor_for(self, worker: Worker) -> Supervisor:
        variant = worker.variant
        if variant.server:
            return ServerSupervisor(worker, variant.server, self)
        assert isinstance(variant.adapter, Program)
        return ProcessSupervisor(worker, variant.adapter, self, self.saved_caches, self._settings.keys)

    def _stop(self, worker: Worker) -> None:
        # Only a worker that has been idle for too long is stopped without having been drained.
        self._roster.drain(worker, End.IDLE)
        worker.become(State.STOPPING)
        self._supervisors[worker].stop()

    def _check(self, worker: Worker) -> None:
        worker.become(State.CHECKING)
        self._supervisors[worker].check()

    def _condemn(self, worker: Worker, end: End) -> None:
        """Has a worker stopped as soon as its requests have ended. That counts as a crash, so it is replaced."""
        worker.end = end
        worker.become(State.DRAINING)

    def _serve(self, worker: Worker) -> None:
        """Puts a worker in rotation, or takes it out if it has too many strikes."""
        if worker.strikes < STRIKES:
            worker.become(State.READY)
            return
        if worker.strikes == STRIKES and worker.state is not State.FAILING:
            log.warning("%s failed %d requests in a row, and is out of rotation until a trial", worker.id, STRIKES)
        worker.become(State.FAILING)


def _stall_words(worker: Worker) -> str:
    stall = "was out of reach" if worker.absence else "showed no progress"
    return f"{stall} for its `stall_timeout` of {worker.variant.settings.stall_timeout:g} s"
