"""Admits requests to a worker's KV pool by their tokens, because llama-server fails them all if they overfill it.

Most requests can be resumed or begun again after that, so they need room only for their prompts and the start of their
replies. A *fragile* one can't. Beside one, every request needs room for the longest reply that it may have. A request
always fits in an empty pool. Later requests that fit may pass one that waits, but only for a while.

A background request waits behind the interactive ones, and is paused if one of them needs its room.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from hostler_backends.protocol.request import Request

from ..background import Background

_USUAL_REPLY_TOKENS = 256
_PASSING_SECONDS = 10
_LOOK_AGAIN_SECONDS = 0.25
_DRAFT_TOKENS = 64  # A draft takes room before it is accepted.
_TEMPLATE_TOKENS = 512  # What a template may add to a prompt, beyond one token for each of its bytes.

CountTokens = Callable[[Request], Awaitable[int | None]]


@dataclass(eq=False, slots=True)
class Claim:
    """One request's share of the pool."""

    request: Request
    is_fragile: bool
    prompt_bytes: int
    estimated_tokens: int  # Of its prompt.
    background: Background | None = None
    counted_tokens: int | None = None
    was_counted: bool = False  # The engine has been asked, though it may not have known.

    def tokens(self, at_worst: bool, pool_tokens: int) -> int:
        reply = self.request.token_limit or pool_tokens
        if at_worst:
            prompt = self.counted_tokens or self.prompt_bytes + _TEMPLATE_TOKENS
            return prompt + (reply + _DRAFT_TOKENS) * self.request.choice_count
        reply = min(reply, _USUAL_REPLY_TOKENS, pool_tokens // 16)
        return (self.counted_tokens or self.estimated_tokens) + reply * self.request.choice_count


class Admission:
    def __init__(self, pool_tokens: int, count_tokens: CountTokens) -> None:
        self._pool_tokens = pool_tokens
        self._count_tokens = count_tokens
        self._admitted: list[Claim] = []
        self._waiting: dict[Claim, float] = {}  # Each with the time at which it came, in that order.
        self._has_changed = asyncio.Event()

    async def enter(self, claim: Claim) -> None:
        """Waits until the pool has room for the claim."""
        with claim.background.waiting_for_pool() if claim.background else nullcontext():
            await self._wait_for_room(claim)
        if not self._is_too_long(claim):
            self._admitted.append(claim)

    async def _wait_for_room(self, claim: Claim) -> None:
        self._waiting[claim] = time.monotonic()
        try:
            while not (self._is_too_long(claim) or (self._may_go_next(claim) and self._fits(claim))):
                # The engine is asked to count only here, where an estimate would make a request wait.
                uncounted = next((each for each in (claim, *self._admitted) if not each.was_counted), None)
                if uncounted:
                    uncounted.counted_tokens = await self._count_tokens(uncounted.request)
                    uncounted.was_counted = True
                else:
                    await self._wait_for_change(claim)
        finally:
            del self._waiting[claim]
            self._wake_waiting()

    def leave(self, claim: Claim) -> None:
        if claim in self._admitted:
            self._admitted.remove(claim)
        self._wake_waiting()

    def _wake_waiting(self) -> None:
        self._has_changed.set()
        self._has_changed.clear()

    async def _wait_for_change(self, claim: Claim) -> None:
        now = time.monotonic()
        if claim.background and now >= self._waiting[claim] + claim.background.patience:
            claim.background.hold_turn()
        in_background = [each.background for each in self._admitted if each.background]
        if claim.background or not in_background:
            await self._has_changed.wait()
            return
        # One is paused at a time, the oldest first. No event says when one can be, so this looks again soon.
        pausable = [each for each in in_background if each.may_be_paused(now)]
        if pausable and not any(each.is_asked for each in pausable):
            pausable[0].ask_to_pause()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_AGAIN_SECONDS):
                await self._has_changed.wait()

    def _may_go_next(self, claim: Claim) -> bool:
        now = time.monotonic()
        urgent = [each for each in self._waiting if not each.background or now < each.background.turn_ends_at]
        if urgent and claim not in urgent:
            return False
        first = next(iter(urgent or self._waiting))
        return first is claim or now < self._waiting[first] + _PASSING_SECONDS

    def _is_too_long(self, claim: Claim) -> bool:
        """The engine refuses such a prompt at once, and takes no room for it."""
        return (claim.counted_tokens or 0) >= self._pool_tokens

    def _fits(self, claim: Claim) -> bool:
        if not self._admitted:
            return True
        claims = [claim, *self._admitted]
        at_worst = any(each.is_fragile for each in claims)
        return sum(each.tokens(at_worst, self._pool_tokens) for each in claims) <= self._pool_tokens
