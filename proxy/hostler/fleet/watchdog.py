"""Judges a busy worker by its progress."""

import asyncio
from collections.abc import Callable

from hostler_backends.family import cpu_seconds

from . import health
from .states import Worker

# A process that waits for a GPU uses little CPU, but an idle one uses less: about 0.02% of a core.
_LEAST_SHARE = 0.001
_LEAST_SECONDS = 0.015  # Linux counts in hundredths


class Watchdog:
    """It adds up its own ticks and never reads a clock, so that time asleep is no silence."""

    def __init__(self, worker: Worker, on_hang: Callable[[Worker], None]) -> None:
        self._worker, self._on_hang = worker, on_hang
        self._task: asyncio.Task[None] | None = None
        self._progress = -1
        self._cpu = 0.0
        self._silent = self._idle = self._excused = 0.0  # they last through gaps, as when clients give up and resend

    @property
    def is_silent(self) -> bool:
        return self._silent >= self._worker.variant.settings.probe_timeout

    def watch(self) -> None:
        """Until the worker has no requests."""
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        worker = self._worker
        while worker.in_flight:
            tick = min(worker.variant.settings.stall_timeout / 8, 1)
            await asyncio.sleep(tick)
            if worker.in_flight and await self._hangs(tick):
                self._silent = self._idle = self._excused = 0
                self._on_hang(worker)

    async def _hangs(self, tick: float) -> bool:
        activity, patience = self._worker.upstream.activity, self._worker.variant.settings.stall_timeout
        if activity.progress != self._progress or not all(errand.awaited for errand in activity.open_requests):
            self._progress = activity.progress
            self._silent = self._idle = self._excused = 0
            return False
        self._silent += tick
        self._excused = max(self._excused, activity.expected_silence)  # an engine finishes a cancelled prompt's slice
        self._idle = 0 if await self._works(patience) else self._idle + tick
        if activity.progress != self._progress:
            return False
        return self._idle >= patience or self._silent >= patience + self._excused

    async def _works(self, patience: float) -> bool:
        """Whether a silent worker is doing anything at all. Of a server, only an answer can show it."""
        worker = self._worker
        if worker.pid is None:
            if self._silent < patience:
                return False
            wait = min(worker.variant.settings.probe_timeout, patience)
            self._idle += wait  # or each unanswered probe would count as one tick
            return await health.answers(worker.upstream, wait)
        cpu = await asyncio.to_thread(cpu_seconds, worker.pid)
        if abs(cpu - self._cpu) < max(patience * _LEAST_SHARE, _LEAST_SECONDS):
            return False
        self._cpu = cpu
        return True
