"""The watchdog, which finds out that a worker with requests has hung.

Silence alone is no hang, because a long prompt is read in silence. A worker has hung if it has shown no progress and
either has done no work at all for its `stall_timeout`, or has been silent for that long beyond the time that its open
requests should take.
"""

import asyncio
from collections.abc import Callable

from .states import Worker
from .supervisor import Supervisor

_TICKS_PER_TIMEOUT = 8
_LONGEST_TICK = 1


class Watchdog:
    """Watches one worker. It adds up its ticks and reads no clock, so time that the machine sleeps is ignored."""

    def __init__(self, worker: Worker, supervisor: Supervisor, on_hang: Callable[[Worker], None]) -> None:
        self._worker = worker
        self._supervisor = supervisor
        self._on_hang = on_hang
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
        while worker.in_flight:
            tick = min(worker.variant.settings.stall_timeout / _TICKS_PER_TIMEOUT, _LONGEST_TICK)
            await asyncio.sleep(tick)
            if worker.in_flight and await self._has_hung(tick):
                self._reset()
                self._on_hang(worker)

    async def _has_hung(self, tick: float) -> bool:
        activity = self._worker.upstream.activity
        # A worker whose reply Hostler isn't reading may be silent only because it is being held back.
        is_held_back = not all(request.awaited for request in activity.open_requests)
        if activity.progress != self._last_progress or is_held_back:
            self._last_progress = activity.progress
            self._reset()
            return False
        self._silent_seconds += tick
        # The excuse never shrinks, because an engine goes on with the current step of a prompt that was cancelled.
        self._excused_seconds = max(self._excused_seconds, activity.expected_silence)
        waited = await self._supervisor.time_without_work(self._silent_seconds)
        if waited is None:
            self._workless_seconds = 0
        else:
            self._workless_seconds += tick + waited
        if activity.progress != self._last_progress:
            return False
        timeout = self._worker.variant.settings.stall_timeout
        return self._workless_seconds >= timeout or self._silent_seconds >= timeout + self._excused_seconds
