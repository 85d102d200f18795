"""A background request's side of making way for interactive ones. fleet/scheduler.py says when it has to."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

_Result = TypeVar("_Result")

_TURN_SECONDS = 10


class Paused(Exception):
    """Ends a try that has made way. The request waits again, and then goes on from where it was."""


class Background:
    """The switch by which one background request is paused. It lasts for all of the request's tries."""

    def __init__(self, patience: float) -> None:
        self.patience = patience  # After waiting this long in vain, it gets a turn.
        self.turn_ends_at = 0.0
        self.is_asked = False  # It has been asked to pause, and has yet to.
        self.is_outside_pool = False  # Its latest try has a slot, but has not had room in the worker's KV pool.
        self.loses_nothing: Callable[[], bool] | None = None  # Whether the running try could be taken up again.
        self._wait: asyncio.Timeout | None = None

    def may_be_paused(self, now: float) -> bool:
        return now >= self.turn_ends_at and self.loses_nothing is not None and self.loses_nothing()

    @contextmanager
    def running(self, loses_nothing: Callable[[], bool]) -> Iterator[None]:
        """Surrounds a try that can be paused whenever `loses_nothing()`."""
        self.loses_nothing = loses_nothing
        self.is_outside_pool = False
        try:
            yield
        finally:
            self.loses_nothing = None
            self.is_asked = False

    def begin_turn(self) -> None:
        """Keeps it from being paused for a while, so that a request that has waited long gets something done."""
        self.turn_ends_at = time.monotonic() + _TURN_SECONDS
        self.is_asked = False

    def hold_turn(self) -> None:
        """Gives it a turn whose time doesn't run until `begin_turn`."""
        self.turn_ends_at = math.inf
        self.is_asked = False

    @contextmanager
    def waiting_for_pool(self) -> Iterator[None]:
        """Surrounds the wait for room in a KV pool. A turn that was spent there would get nothing done."""
        self.is_outside_pool = True
        if time.monotonic() < self.turn_ends_at:
            self.hold_turn()
        try:
            yield
            self.is_outside_pool = False
        finally:
            if self.turn_ends_at == math.inf:
                self.begin_turn()

    def ask_to_pause(self) -> None:
        self.is_asked = True
        if self._wait and not self._wait.expired():
            self._wait.reschedule(0)

    def pause_if_asked(self) -> None:
        """Raises Paused if that was asked for and still loses nothing."""
        was_asked = self.is_asked
        self.is_asked = False
        if was_asked and self.may_be_paused(time.monotonic()):
            raise Paused

    async def unless_paused(self, step: Callable[[], Awaitable[_Result]]) -> _Result:
        """Waits for a step that may be cancelled without loss. A pause ends the wait at once."""
        self.pause_if_asked()
        wait = asyncio.timeout(None)
        try:
            async with wait:
                self._wait = wait
                return await step()
        except TimeoutError:
            if wait.expired():
                raise Paused from None
            raise
        finally:
            self._wait = None
