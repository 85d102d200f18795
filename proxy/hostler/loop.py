"""The event loop, whose timers stand still while the machine sleeps.

Hostler measures every duration with `time.monotonic`, which stops during sleep on both Linux and macOS. uvloop's timers
use libuv's clock, which on macOS runs on. So when a Mac woke, every timeout would expire at once, and a worker that had
slept just as long would be taken for hung. This loop puts the timers on `time.monotonic` too, and with them
`asyncio.timeout`, `asyncio.wait` and `asyncio.sleep`. No other code has to allow for sleep.
"""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import TypeVarTuple, cast

import uvloop

_RESOLUTION_SECONDS = 0.001  # libuv counts in milliseconds, so its timers may fire this much early.

_Args = TypeVarTuple("_Args")


class AwakeLoop(uvloop.Loop):
    """uvloop's event loop, on a clock that counts only the time for which the machine is awake."""

    def time(self) -> float:
        return time.monotonic()

    def call_later(
        self, delay: float, callback: Callable[[*_Args], object], *args: *_Args, context: Context | None = None
    ) -> asyncio.TimerHandle:
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(
        self, when: float, callback: Callable[[*_Args], object], *args: *_Args, context: Context | None = None
    ) -> asyncio.TimerHandle:
        # Like uvloop's own handles, it has a TimerHandle's methods without being one.
        return cast(asyncio.TimerHandle, _Timer(self, when, partial(callback, *args), context))


class _Timer:
    """A call that is due at a time on the loop's clock. If libuv's timer fires sooner, it waits for the rest."""

    __slots__ = ("_handle", "_loop", "_when")

    def __init__(self, loop: AwakeLoop, when: float, call: Callable[[], object], context: Context | None) -> None:
        self._loop = loop
        self._when = when
        self._wait(call, context)

    def when(self) -> float:
        return self._when

    def cancel(self) -> None:
        self._handle.cancel()

    def cancelled(self) -> bool:
        return self._handle.cancelled()

    def _wait(self, call: Callable[[], object], context: Context | None) -> None:
        # Only uvloop's handle holds the call, and lets go of it when it ends. So a spent timer keeps no request alive.
        seconds = self._when - self._loop.time()
        self._handle = uvloop.Loop.call_later(self._loop, seconds, self._fire, call, context, context=context)

    def _fire(self, call: Callable[[], object], context: Context | None) -> None:
        if self._when - self._loop.time() > _RESOLUTION_SECONDS:
            self._wait(call, context)
        else:
            call()
