"""One worker's prompt cache: which conversation is in each of its slots, and which slot a request gets.

The KV cache itself is in the worker. This is Hostler's record of it. Hostler has no tokenizer, so it compares prompts
by the bytes of their common prefix, and estimates tokens from bytes.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from math import inf

from hostler_backends.engines.cache_layout import CacheLayout
from hostler_backends.protocol.request import Json, Request
from hostler_backends.protocol.usage import cached_tokens, token_count

from ..background import Background
from ..errors import HostlerError
from .admission import Admission, Claim
from .estimator import TokenEstimator
from .fingerprint import PromptFingerprint
from .mover import SlotMover
from .saver import SlotSaver
from .slots import Slot, SlotTable
from .store import Entry

_OTHER_SERVERS = CacheLayout(slots=32, can_save=False)  # What is assumed of a command or an attached server.
# A repeated prompt that is shorter than this is cheap to read again, so it may go to any worker.
_LEAST_REPEAT_BYTES = 512
_IDLE_POLL_SECONDS = 0.5


@dataclass(slots=True)
class SlotUse:
    """One request's use of a slot."""

    slot: Slot | None = None
    number: int | None = None  # The slot that the engine is to use. It is None where the worker chooses.
    held_bytes: int = 0  # The start of the prompt that the worker had as the request began.
    restored: Entry | None = None  # The saved cache that it got that from.
    # The chunks of reply that the KV pool has room for. The request counts it down, and calls `grow` at 0.
    reply_room: float = inf
    # The request sets the rest.
    answered: bool = False  # The worker has begun to reply, so it has read the prompt.
    usage: Json | None = None  # That of the whole reply, at its end.
    leaves: PromptFingerprint | None = None  # What the slot is to be known by afterwards, if not by the prompt.
    is_paused: bool = False  # It will be back for the slot's contents.


class PromptCache:
    """The conversations that one worker holds.

    The scheduler asks `match`, and a request runs inside `use`. The supervisor runs `save_when_idle`, and calls
    `save_all` before a stop. An engine's cache has a saver, and its slots are the engine's own. For any other server
    they are only a memory of what it was sent last.
    """

    def __init__(self, saver: SlotSaver | None = None) -> None:
        self._saver = saver
        self.is_engine = saver is not None
        self.layout = saver.layout if saver else _OTHER_SERVERS
        self._slots = SlotTable(self.layout.slots)
        self._estimator = TokenEstimator()
        self._mover = SlotMover(self._slots, saver, self._estimator) if saver and self.layout.can_save else None
        self._admission = None
        if saver and self.layout.fails_when_full:
            self._admission = Admission(self.layout.pool_tokens, saver.count_tokens)
        # Slots are chosen, saved, restored and erased under this. An engine does one of those at a time anyway.
        self._lock = asyncio.Lock()
        self._requests = 0
        self._idle_since = 0.0
        self._has_changed = asyncio.Event()

    @property
    def conversations(self) -> int:
        """How many conversations it holds."""
        return self._slots.conversations

    def match(self, prompt: PromptFingerprint) -> int:
        """Returns how many bytes of the prompt an idle slot holds from an earlier turn of the same conversation.

        A prefix that is only shared, such as a system prompt, gives 0. So such requests are spread over the workers.
        """
        slot = self._slot_of_conversation(prompt)
        if slot is None:
            return 0
        is_short_repeat = prompt.size <= slot.fingerprint.size and prompt.size < _LEAST_REPEAT_BYTES
        return 0 if is_short_repeat else prompt.shared_bytes(slot.fingerprint)

    def saved_match(self, prompt: PromptFingerprint) -> int:
        """Does as `match` does for the saved caches that the worker could restore."""
        entries = self._saver.known_entries(prompt) if self._saver else ()
        earlier_turns = [each.fingerprint for each in entries if prompt.continues(each.fingerprint)]
        return max(map(prompt.shared_bytes, earlier_turns), default=0)

    def shared_bytes(self, prompt: PromptFingerprint) -> int:
        """Returns the longest prefix of the prompt that any slot holds, from whichever conversation."""
        return max((prompt.shared_bytes(slot.fingerprint) for slot in self._slots.related(prompt)), default=0)

    async def admit(
        self, prompt: PromptFingerprint | None, request: Request, is_fragile: bool, background: Background | None = None
    ) -> Claim | None:
        """Waits until the KV pool has room for a request beside those that run. Give the claim to `release` after."""
        if self._admission is None:
            return None
        size = prompt.size if prompt else request.size
        claim = Claim(request, is_fragile, size, self._estimator.tokens_in(size), background)
        await self._admission.enter(claim)
        return claim

    def release(self, claim: Claim | None) -> None:
        if self._admission and claim:
            self._admission.leave(claim)

    @asynccontextmanager
    async def use(
        self, prompt: PromptFingerprint | None, request: Request, may_save: bool = True
    ) -> AsyncIterator[SlotUse]:
        """Holds a slot for one request, with as much of its prompt in it as can be had without reading it again.

        A request without a fingerprint, or one that finds every slot busy, runs without being recorded. If `may_save`
        is false, what it leaves in the slot is never written to the disk.
        """
        self._requests += 1
        try:
            async with self._lock:
                use = await self._begin(prompt, request)
            if prompt is None or use.slot is None:
                yield use
                return
            slot = use.slot
            tokens_before = slot.tokens
            if not may_save:
                slot.keep_off_disk()
            known = slot if prompt.continues(slot.fingerprint) else None
            self._slots.set_tokens(slot, (known.tokens if known else 0) + self._estimator.tokens_after(prompt, known))
            was_refused = False
            try:
                yield use
            except HostlerError:
                was_refused = not use.answered
                raise
            finally:
                slot.busy = False
                if was_refused:
                    # The worker still has what it had.
                    self._slots.set_tokens(slot, tokens_before)
                else:
                    # This holds even if the client left, because the worker may have read some or all of the prompt.
                    self._record(slot, use.leaves or prompt, use, may_save)
        finally:
            self._requests -= 1
            self._idle_since = time.monotonic()

    async def grow(self, use: SlotUse) -> None:
        """Makes room in the KV pool for more of a running request's reply."""
        assert self._mover is not None
        assert use.slot is not None
        self._slots.set_tokens(use.slot, use.slot.tokens + self._mover.reply_step)
        use.reply_room = self._mover.reply_step
        async with self._lock:
            await self._mover.make_room(use.slot, use.slot.tokens)

    async def save_all(self) -> None:
        """Saves the conversations that have changed, for as long as there is time."""
        if self._mover:
            await self._mover.save_all(self._lock)

    async def save_when_idle(self) -> None:
        """Saves long conversations while the worker has no request, so that a crash loses little. It never returns."""
        while True:
            await self._has_changed.wait()
            await asyncio.sleep(_IDLE_POLL_SECONDS)
            slot = self._mover.most_at_risk() if self._mover else None
            if self._mover is None or slot is None:
                self._has_changed.clear()
            elif not self._requests and self._mover.is_idle_save_due(slot, time.monotonic() - self._idle_since):
                async with self._lock:
                    await self._mover.save(slot, is_precaution=True)

    # One request

    async def _begin(self, prompt: PromptFingerprint | None, request: Request) -> SlotUse:
        slot = self._choose_slot(prompt) if prompt else None
        if prompt is None or slot is None:
            if self._mover and not self.layout.shares_prefixes:
                # The engine will choose a slot itself, and Hostler couldn't tell which conversation that replaced.
                await self._mover.clear_idle_slots()
            return SlotUse()
        use = SlotUse(slot, slot.number if self.is_engine else None)
        slot.busy = True
        try:
            if self._mover:
                use.restored = await self._mover.prepare(slot, prompt, request)
                use.reply_room = self._mover.reply_step
        except BaseException:
            slot.busy = False
            raise
        shares_prefixes = self.layout.shares_prefixes
        use.held_bytes = self.shared_bytes(prompt) if shares_prefixes else prompt.shared_bytes(slot.fingerprint)
        return use

    def _record(self, slot: Slot, prompt: PromptFingerprint, use: SlotUse, may_save: bool) -> None:
        """Notes what a request has left in its slot."""
        tokens = token_count(use.usage, "total_tokens") or slot.tokens
        prompt_tokens = token_count(use.usage, "prompt_tokens")
        if prompt_tokens:
            self._estimator.learn(prompt, prompt_tokens)
        continues = prompt.continues(slot.fingerprint)
        is_extended = continues or use.restored is not None
        if may_save and use.answered:
            added_tokens = max(tokens - cached_tokens(use.usage), 1)
            slot.unsaved_tokens = min(slot.unsaved_tokens + added_tokens, tokens) if is_extended else tokens
        elif not is_extended:
            # Without an answer, the worker may still hold what it had before, which may have asked not to be saved.
            slot.keep_off_disk()
        slot.has_returned = use.is_paused or (continues and prompt.has_reply)
        self._slots.set_prompt(slot, prompt, prompt_tokens or tokens)
        self._slots.set_tokens(slot, tokens)
        self._slots.touch(slot)
        self._has_changed.set()

    def _idle_related(self, prompt: PromptFingerprint) -> list[Slot]:
        return [slot for slot in self._slots.related(prompt) if not slot.busy]

    def _slot_of_conversation(self, prompt: PromptFingerprint) -> Slot | None:
        earlier_turns = [slot for slot in self._idle_related(prompt) if prompt.continues(slot.fingerprint)]
        return max(earlier_turns, key=lambda slot: prompt.shared_bytes(slot.fingerprint), default=None)

    def _choose_slot(self, prompt: PromptFingerprint) -> Slot | None:
        """Chooses the idle slot where the prompt destroys the least.

        That is its conversation's own, or else an empty one, or else the one that is worth the least. What the prompt
        itself begins with isn't destroyed, and so doesn't count towards a slot's worth.
        """
        own = self._slot_of_conversation(prompt)
        if own:
            return own
        cheapest = self._slots.cheapest()
        if cheapest is None or cheapest.fingerprint.size == 0:
            return cheapest
        self._slots.note_eviction()

        def loss(slot: Slot) -> float:
            kept_share = prompt.reusable_bytes(slot.fingerprint, self.layout.rewind) / slot.fingerprint.size
            return slot.worth - slot.prompt_tokens * kept_share

        return min([cheapest, *self._idle_related(prompt)], key=loss)
