"""Decides when one engine's conversations go to the disk and come back. Its callers hold the prompt cache's lock.

A conversation is saved:

- before another one overwrites it, or needs its room in the KV pool;
- before its worker stops;
- in an idle moment, once reading its unsaved part again would take much longer than writing all of it;
- when a new conversation begins as it does, since the disk is the way to copy from one slot to another;
- before the checkpoint after its system prompt is pushed out, unless a saved cache has that checkpoint.

Two of these are only precautions: saving in an idle moment, and saving a conversation that has never returned for
another turn, as it may never do. They are left out while they would pass an hourly allowance of bytes.
"""

import asyncio
import logging
import time
from operator import attrgetter

from hostler_backends.engines.cache_layout import Rewind
from hostler_backends.protocol.request import Request

from .estimator import TokenEstimator
from .fingerprint import PromptFingerprint
from .saver import SlotSaver
from .slots import Slot, SlotTable
from .store import Entry

log = logging.getLogger("hostler")

_STOP_SECONDS = 5  # For saving all the slots before a stop.
_LEAST_TOKENS_TO_SAVE = 16
_LEAST_TOKENS_OF_PRECAUTION = 128
_LEAST_IDLE_SECONDS = 1
# An idle save must spare this many times its own duration in prefill, and the worker must have been idle for as long.
_IDLE_SAVE_MARGIN = 2
# A first turn that was overwritten is seldom wanted again, so it makes way on the disk as if it were this much older.
_FIRST_TURN_AGE = 24 * 3600
_LEAST_GAIN_TO_RESTORE = 48  # In bytes of the prompt that needn't be read.
_LEAST_GAIN_TO_COPY = 1024  # It is larger, because a copy from another slot costs a save as well.
# The least part of a saved prompt that must be of use. A huge file is not worth reading for its first few tokens.
_LEAST_SHARE_TO_RESTORE = 0.05
_REPLY_STEP = 256  # Room in the pool is made for this many tokens of a reply at a time.


class SlotMover:
    def __init__(self, slots: SlotTable, saver: SlotSaver, estimator: TokenEstimator) -> None:
        self._slots = slots
        self._saver = saver
        self._layout = saver.layout
        self._estimator = estimator
        self._pool_tokens = saver.layout.pool_tokens
        self.reply_step = max(min(_REPLY_STEP, self._pool_tokens // 16), 1)

    # Around a request

    async def prepare(self, slot: Slot, prompt: PromptFingerprint, request: Request) -> Entry | None:
        """Readies a slot for a prompt, and returns the saved cache that it was filled from, if any."""
        # Even where the slot has an earlier turn, the disk may have a much later one.
        entry = await self._find_saved_prefix(slot, prompt)
        continues = entry is None and prompt.continues(slot.fingerprint)
        is_earlier_turn = entry is not None and prompt.continues(entry.fingerprint)
        known = slot if continues else entry if is_earlier_turn else None
        tokens = await self._tokens_of(prompt, request, slot, known)
        if tokens >= self._pool_tokens:
            # The engine will refuse it, so nothing has to make way.
            return None
        if not continues:
            await self._save_before_loss(slot)
        elif await self._would_lose_opening(slot, prompt):
            await self.save(slot)
        await self.make_room(slot, max(tokens, entry.tokens if entry else 0))
        return entry if entry and await self._restore(slot, entry) else None

    async def make_room(self, slot: Slot, tokens: int) -> None:
        """Saves and erases idle slots, the cheapest first, until `slot` has room for so many tokens and for its reply.

        Left to itself, an engine would drop them unsaved, and llama-server would refuse a restore.
        """
        while not self._has_room(slot, tokens):
            victims = [each for each in self._slots.idle() if each.tokens]
            if not victims:
                return
            self._slots.note_eviction()
            await self._evict(min(victims, key=attrgetter("worth")))

    async def clear_idle_slots(self) -> None:
        """Moves every idle conversation to the disk, if saving is on."""
        for slot in self._slots.idle():
            if slot.tokens and self._saver.is_on:
                await self._evict(slot)

    def _has_room(self, slot: Slot, tokens: int) -> bool:
        return self._slots.tokens - slot.tokens + tokens + self.reply_step <= self._pool_tokens

    async def _tokens_of(
        self, prompt: PromptFingerprint, request: Request, slot: Slot, known: Slot | Entry | None
    ) -> int:
        """Estimates a prompt's tokens. Where another conversation may depend on the number, the engine counts them."""
        added = self._estimator.tokens_after(prompt, known)
        estimate = (known.tokens if known else 0) + added
        surely_fits = self._has_room(slot, estimate + added)
        affects_others = self._slots.tokens > slot.tokens or known is not slot
        counted = None
        if affects_others and not surely_fits:
            counted = await self._saver.count_tokens(request)
        # Only a count can show that a prompt is too long. An estimate may be far too high, as it is for small images.
        return counted or min(estimate, self._pool_tokens - 1)

    async def _evict(self, slot: Slot) -> None:
        await self._save_before_loss(slot)
        self._slots.empty(slot)
        await self._saver.erase(slot.number)

    # Restoring

    async def _find_saved_prefix(self, slot: Slot, prompt: PromptFingerprint) -> Entry | None:
        """Returns the saved cache that holds the most of the prompt, if restoring it spares enough prefill."""
        if not self._saver.is_on:
            return None
        layout = self._layout
        related = self._slots.related(prompt)
        sources = related if layout.shares_prefixes else [slot]
        at_hand = max((prompt.reusable_bytes(each.fingerprint, layout.rewind) for each in sources), default=0)

        def gain(held: Slot | Entry) -> int:
            return prompt.reusable_bytes(held.fingerprint, layout.rewind_after_restore) - at_hand

        def is_worthwhile(held: Slot | Entry) -> bool:
            least_gain = max(_LEAST_GAIN_TO_RESTORE, held.fingerprint.size * _LEAST_SHARE_TO_RESTORE)
            return gain(held) >= least_gain and held.tokens < self._pool_tokens

        entries = await self._saver.related(prompt)
        donor = max((each for each in related if not each.busy), key=gain, default=None)
        if donor and is_worthwhile(donor) and gain(donor) >= max([0, *map(gain, entries)]) + _LEAST_GAIN_TO_COPY:
            await self.save(donor)
            entries = await self._saver.related(prompt)
        # Among equals, the smallest file is the quickest to read.
        for entry in sorted(filter(is_worthwhile, entries), key=lambda each: (-gain(each), each.tokens)):
            if await self._saver.is_intact(entry):
                return entry
        return None

    async def _restore(self, slot: Slot, entry: Entry) -> bool:
        # Even a restore that fails may have emptied the engine's slot.
        self._slots.empty(slot)
        if not await self._saver.restore(slot.number, entry):
            return False
        self._slots.set_prompt(slot, entry.fingerprint, entry.prompt_tokens)
        self._slots.set_tokens(slot, entry.tokens)
        self._slots.touch(slot)
        slot.saved_as = entry.name
        return True

    # Saving

    async def save(self, slot: Slot, is_precaution: bool = False, extra_age: float = 0) -> None:
        """Saves a slot, unless the disk has it already. One that fails is not tried again until it changes."""
        if not self._saver.is_on or slot.tokens < _LEAST_TOKENS_TO_SAVE:
            return
        if slot.saved_as and not await self._saver.exists(slot.saved_as):
            slot.unsaved_tokens = slot.tokens
        if not slot.unsaved_tokens:
            return
        is_opening = await self._lacks_opening(slot)
        age = time.monotonic() - slot.last_used + extra_age
        slot.saved_as = await self._saver.save(slot, is_opening, is_precaution, age)
        slot.unsaved_tokens = 0

    async def save_all(self, lock: asyncio.Lock) -> None:
        """Saves the idle slots, the most costly to lose first. Waiting for the lock counts towards its time limit."""
        try:
            async with asyncio.timeout(_STOP_SECONDS), lock:
                for slot in sorted(self._slots.idle(), key=attrgetter("unsaved_tokens"), reverse=True):
                    await self.save(slot)
        except TimeoutError:
            log.warning("%s could not save all its conversations in %d s", self._saver.worker_name, _STOP_SECONDS)

    def most_at_risk(self) -> Slot | None:
        """Returns the idle slot that a crash would cost the most, of those that are worth saving for that."""
        saver = self._saver
        at_risk = [
            slot
            for slot in self._slots.idle()
            if slot.unsaved_tokens >= _LEAST_TOKENS_OF_PRECAUTION
            and saver.prefill_seconds(slot.unsaved_tokens) >= _IDLE_SAVE_MARGIN * saver.write_seconds(slot.tokens)
        ]
        return max(at_risk, key=attrgetter("unsaved_tokens"), default=None) if saver.is_on else None

    def is_idle_save_due(self, slot: Slot, idle_seconds: float) -> bool:
        # An engine can't be stopped in a save. The longer it has been idle, the less likely a request is during one.
        least_seconds = max(_LEAST_IDLE_SECONDS, _IDLE_SAVE_MARGIN * self._saver.write_seconds(slot.tokens))
        return idle_seconds >= least_seconds and self._saver.allows_precaution

    async def _save_before_loss(self, slot: Slot) -> None:
        if slot.has_returned:
            await self.save(slot)
        elif not self._saver.allows_precaution:
            return
        elif slot.fingerprint.has_reply:
            # A client that changes its system prompt with each turn sends only such prompts, and none of them returns.
            await self.save(slot, is_precaution=True)
        elif slot.tokens >= _LEAST_TOKENS_OF_PRECAUTION:
            await self.save(slot, is_precaution=True, extra_age=_FIRST_TURN_AGE)

    async def _would_lose_opening(self, slot: Slot, prompt: PromptFingerprint) -> bool:
        """Says whether the prompt will push out the only checkpoint that a new session could start from."""
        keeps_one_user_message = self._layout.rewind_after_restore is Rewind.TO_LAST_USER_MESSAGE
        is_next_user_turn = prompt.last_user_start > slot.fingerprint.last_user_start
        return keeps_one_user_message and is_next_user_turn and await self._lacks_opening(slot)

    async def _lacks_opening(self, slot: Slot) -> bool:
        """Says whether a slot is in its first user's turn, after a long system prompt that no opening has yet."""
        held = slot.fingerprint
        if not (self._saver.is_on and held.is_first_user_turn and held.last_user_start >= _LEAST_GAIN_TO_COPY):
            return False
        openings = [entry for entry in await self._saver.related(held) if entry.is_opening]
        return all(held.shared_bytes(entry.fingerprint) < held.last_user_start for entry in openings)
