"""The watchdog, which finds out that a worker has hung, or that one of its requests has.

Silence alone is no hang, because a long prompt is read in silence.

- A worker has hung if none of its requests has shown progress for its `stall_timeout`, and either it has done no work
  at all in that time, or it has also been silent for longer than its open requests should take.
- A request is stuck if it has been silent for as long, while the worker goes on with others. Time that it spends in the
  worker's own queue, or behind another's prefill, doesn't count.

The watchdog counts ticks, so time for which Hostler itself was stopped is ignored.
"""

import asyncio
import time
from dataclasses import dataclass
from typing import Protocol

from ..upstream.activity import Activity, OpenRequest
from .states import Worker
from .supervisor import Supervisor

_TICKS_PER_TIMEOUT = 8
_LONGEST_TICK = 1


class Verdicts(Protocol):
    """What a watchdog can tell the fleet."""

    def hung(self, worker: Worker) -> None: ...

    def stuck(self, worker: Worker, request: OpenRequest) -> None: ...


@dataclass
class _Silence:
    """How long one request has shown nothing."""

    progress: int  # The request's, when the silence began.
    seconds: float = 0
    unexcused_seconds: float = 0


class RequestJudge:
    """Finds the stuck requests of one worker. It does no I/O."""

    def __init__(self) -> None:
        self._silences: dict[OpenRequest, _Silence] = {}

    def silent_requests(self) -> list[OpenRequest]:
        return [request for request, silence in self._silences.items() if silence.seconds]

    def tick(self, activity: Activity, seconds: float, timeout: float) -> list[OpenRequest]:
        """Counts so many seconds as having passed, and returns the requests that have been silent for too long."""
        silences = {}
        for request in activity.open_requests:
            silence = self._silences.get(request)
            if silence and silence.progress == request.progress and request.awaited:
                silence.seconds += seconds
            else:
                silence = _Silence(request.progress)
            silences[request] = silence
        self._silences = silences

        # A save or a restore holds the others up as a prefill does.
        reading = {
            request
            for request, silence in silences.items()
            if (request.unread_tokens or request.own_seconds) and silence.seconds <= activity.expected_silence(request)
        }
        is_decoding = any(not silence.seconds and request not in reading for request, silence in silences.items())
        overdue = []
        for request in self.silent_requests():
            # Requests that decode take their steps together, so none of them waits while another has a token.
            may_wait_for_reading = request.unread_tokens or not is_decoding
            is_another_reading = any(other is not request for other in reading)
            if activity.may_be_queued(request) or (may_wait_for_reading and is_another_reading):
                continue
            silences[request].unexcused_seconds += seconds
            if silences[request].unexcused_seconds >= max(timeout, activity.expected_silence(request)):
                overdue.append(request)
        return overdue


class Watchdog:
    """Watches one worker."""

    def __init__(self, worker: Worker, supervisor: Supervisor, fleet: Verdicts) -> None:
        self._worker = worker
        self._supervisor = supervisor
        self._fleet = fleet
        self._judge = RequestJudge()
        self._task: asyncio.Task[None] | None = None
        self._last_progress = -1
        self._reset()

    def _reset(self) -> None:
        # Only progress resets these, and an idle moment doesn't. Otherwise clients that give up and send their
        # requests again would hide a hang for ever.
        self._silent_seconds = 0.0
        self._workless_seconds = 0.0
        self._excused_seconds = 0.0

    @property
    def is_silent(self) -> bool:
        """Whether the worker has shown no progress for its `probe_timeout`, which is too short to call a hang."""
        return self._silent_seconds >= self._worker.variant.settings.probe_timeout

    def watch(self) -> None:
        """Watches the worker until it has no requests."""
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        worker = self._worker
        ticked_at = time.monotonic()
        while worker.in_flight:
            tick = min(worker.variant.settings.stall_timeout / _TICKS_PER_TIMEOUT, _LONGEST_TICK)
            # Looking at the worker takes time too, which must not make the ticks drift.
            ticked_at = max(ticked_at + tick, time.monotonic() + tick / 2)
            await asyncio.sleep(ticked_at - time.monotonic())
            if worker.in_flight:
                await self._tick(tick)
        self._judge = RequestJudge()

    async def _tick(self, tick: float) -> None:
        upstream = self._worker.upstream
        activity = upstream.activity
        # The last progress came up to one tick before it was seen.
        timeout = self._worker.variant.settings.stall_timeout - tick
        overdue = self._judge.tick(activity, tick, timeout)
        if any(request.may_write_silently for request in self._judge.silent_requests()):
            upstream.look_at_slots()
        if activity.progress != self._last_progress:
            self._last_progress = activity.progress
            self._reset()
            for request in overdue:
                self._fleet.stuck(self._worker, request)
        elif _owes_progress(activity) and await self._has_hung(tick, timeout):
            self._reset()
            self._fleet.hung(self._worker)

    async def _has_hung(self, tick: float, timeout: float) -> bool:
        activity = self._worker.upstream.activity
        self._silent_seconds += tick
        # The excuse never shrinks, because an engine goes on with the current step of a prompt that was cancelled.
        self._excused_seconds = max(self._excused_seconds, activity.expected_silence_of_all)
        waited = await self._supervisor.time_without_work(self._silent_seconds)
        if waited is None:
            self._workless_seconds = 0
        else:
            self._workless_seconds += tick + waited
        if activity.progress != self._last_progress:
            return False
        return self._workless_seconds >= timeout or self._silent_seconds >= max(timeout, self._excused_seconds)


def _owes_progress(activity: Activity) -> bool:
    """Says whether Hostler is waiting for the worker, and the worker can't be waiting for Hostler."""
    awaited = [request for request in activity.open_requests if request.awaited]
    if len(awaited) < len(activity.open_requests):
        # A reply that isn't being read keeps its place, and requests that have yet to begin may be queued behind it.
        return any(request.progress for request in awaited)
    return bool(awaited)
