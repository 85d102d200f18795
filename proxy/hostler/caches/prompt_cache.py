"""One worker's prompt cache: which conversation is in each of its slots, and which slot a request gets.

The KV cache itself is in the worker. This is Hostler's record of it, and the only code that changes that record.
Hostler has no tokenizer, so it compares prompts by the bytes of their common prefix, and estimates tokens from bytes.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from ..errors import HostlerError
from ..upstream.activity import BYTES_PER_TOKEN
from .fingerprint import PromptFingerprint
from .saver import SlotSaver
from .slots import Slot, SlotTable
from .store import Entry

log = logging.getLogger("hostler")

_SLOTS_OF_OTHER_SERVERS = 32  # How many conversations are remembered for a command or an attached server.
_SAVE_SECONDS = 5  # For all the slots of one save together.
_LEAST_TOKENS_TO_SAVE = 16
# A repeated prompt that is shorter than this is cheap to read again, so it may go to any worker.
_LEAST_REPEAT_BYTES = 512
_LEAST_GAIN_TO_RESTORE = 48  # In bytes of the prompt that needn't be read.
_LEAST_GAIN_TO_COPY = 2048  # It is larger, because a copy from another slot costs a save as well.
# The least part of a saved prompt that must be of use. A huge file is not worth reading for its first few tokens.
_LEAST_SHARE_TO_RESTORE = 0.05


@dataclass(slots=True)
class SlotUse:
    """One request's use of a slot."""

    number: int | None = None  # The slot that the engine is to use. It is None where the worker chooses.
    # The request sets the rest.
    answered: bool = False  # The worker has begun to reply, so it has read the prompt.
    tokens: int | None = None  # Those of its prompt and its reply together, at its end.
    reply_tokens: int = 0


class PromptCache:
    """The conversations that one worker holds.

    The scheduler asks `match`, a request runs inside `use`, and the supervisor calls `save_all` before a stop. An
    engine's cache has a saver, and its slots are the engine's own. For any other server they are only a memory of what
    it was sent last.
    """

    def __init__(self, saver: SlotSaver | None = None) -> None:
        self._saver = saver
        self._slots = SlotTable(saver.layout.slots if saver else _SLOTS_OF_OTHER_SERVERS)
        # The sums over all finished requests, which show how many tokens this model makes of a prompt's bytes.
        self._counted_tokens = 0
        self._counted_bytes = 0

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

    def shared_bytes(self, prompt: PromptFingerprint) -> int:
        """Returns the longest prefix of the prompt that any slot holds, from whichever conversation."""
        slot = _sharing_most(prompt, self._slots.related(prompt))
        return prompt.shared_bytes(slot.fingerprint) if slot else 0

    @asynccontextmanager
    async def use(self, prompt: PromptFingerprint | None, may_save: bool = True) -> AsyncIterator[SlotUse]:
        """Holds a slot for one request, with as much of its prompt in it as can be had without reading it again.

        A request without a fingerprint, or one that finds every slot busy, runs without being recorded. If `may_save`
        is false, what it leaves in the slot is never written to the disk.
        """
        slot = self._choose_slot(prompt) if prompt else None
        if prompt is None or slot is None:
            if not may_save:
                # The engine will choose a slot, and a later save of that slot would write this conversation.
                await self.save_all()
            yield SlotUse()
            return
        slot.busy = True
        self._slots.touch(slot)
        use = SlotUse(slot.number if self._saver else None)
        try:
            if self._saver and self._saver.is_on:
                await self._prepare(self._saver, slot, prompt)
        except BaseException:
            slot.busy = False
            raise
        tokens_before = slot.tokens
        if not may_save:
            slot.needs_saving = False
        self._slots.set_tokens(slot, round(self._estimate_tokens(prompt, known=None)))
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
                # This holds even if the client left, because the worker has read some or all of the prompt.
                self._slots.set_prompt(slot, prompt)
                slot.needs_saving = may_save
        if use.tokens is not None:
            self._count(slot, use.tokens, use.reply_tokens)

    async def save_all(self) -> None:
        """Saves the conversations that have changed, the most recently used first, for as long as there is time."""
        if self._saver and self._saver.is_on:
            await self._save(self._saver, reversed(self._slots.oldest_first()))

    def _count(self, slot: Slot, tokens: int, reply_tokens: int) -> None:
        self._slots.set_tokens(slot, tokens)
        if tokens > reply_tokens:
            self._counted_tokens += tokens - reply_tokens
            self._counted_bytes += slot.fingerprint.size

    # Choosing a slot

    def _idle_related(self, prompt: PromptFingerprint) -> list[Slot]:
        return [slot for slot in self._slots.related(prompt) if not slot.busy]

    def _slot_of_conversation(self, prompt: PromptFingerprint) -> Slot | None:
        earlier_turns = [slot for slot in self._idle_related(prompt) if prompt.continues(slot.fingerprint)]
        return _sharing_most(prompt, earlier_turns)

    def _choose_slot(self, prompt: PromptFingerprint) -> Slot | None:
        """Chooses the idle slot where the prompt overwrites the least.

        That is its conversation's own, or else an empty one, or else the least recently used of those that are mostly
        a prefix of this prompt, or else the least recently used of all.
        """
        own = self._slot_of_conversation(prompt)
        if own:
            return own
        oldest = self._slots.oldest_idle()  # This is an empty slot if there is one.
        if oldest is None or oldest.fingerprint.size == 0:
            return oldest
        for slot in sorted(self._idle_related(prompt), key=lambda each: each.last_used):
            if prompt.shared_bytes(slot.fingerprint) > slot.fingerprint.size / 2:
                return slot
        return oldest

    # Filling a slot, and saving slots

    async def _prepare(self, saver: SlotSaver, slot: Slot, prompt: PromptFingerprint) -> None:
        """Makes room for the prompt in the KV pool, and restores the longest prefix of it that has been saved."""
        with saver.pausing_watchdog():
            if prompt.continues(slot.fingerprint):
                await self._make_room(saver, slot, self._estimate_tokens(prompt, known=slot))
                return
            entry = await self._find_saved_prefix(saver, slot, prompt)
            await self._make_room(saver, slot, self._estimate_tokens(prompt, known=entry))
            if entry:
                await self._restore(saver, slot, entry)

    async def _restore(self, saver: SlotSaver, slot: Slot, entry: Entry) -> None:
        # Even a restore that fails may have emptied the engine's slot.
        self._slots.empty(slot)
        if await saver.restore(slot.number, entry):
            self._slots.set_prompt(slot, entry.fingerprint)
            self._slots.set_tokens(slot, entry.tokens)
        self._slots.touch(slot)

    async def _find_saved_prefix(self, saver: SlotSaver, slot: Slot, prompt: PromptFingerprint) -> Entry | None:
        """Returns the saved cache that holds the most of the prompt, if restoring it spares enough prefill."""
        at_hand = prompt.shared_bytes(slot.fingerprint)
        if saver.layout.shares_prefixes:
            at_hand = self.shared_bytes(prompt)
        # The disk is also the way to copy a long system prompt from another slot.
        donor = _sharing_most(prompt, self._idle_related(prompt))
        if donor and prompt.shared_bytes(donor.fingerprint) - at_hand >= _LEAST_GAIN_TO_COPY:
            await self._save(saver, [donor])
        best = None
        best_gain = 0
        # Among equals, the smallest file is the quickest to read.
        for entry in sorted(await saver.related(prompt), key=lambda each: each.fingerprint.size):
            gain = prompt.shared_bytes(entry.fingerprint) - at_hand
            is_worthwhile = gain >= max(_LEAST_GAIN_TO_RESTORE, entry.fingerprint.size * _LEAST_SHARE_TO_RESTORE)
            if is_worthwhile and gain > best_gain:
                best = entry
                best_gain = gain
        return best

    def _estimate_tokens(self, prompt: PromptFingerprint, known: Slot | Entry | None) -> float:
        """Estimates a prompt's tokens. `known` holds a prefix of it, whose tokens the engine has counted."""
        tokens_per_byte = self._counted_tokens / self._counted_bytes if self._counted_bytes else 1 / BYTES_PER_TOKEN
        if known is None:
            return prompt.size * tokens_per_byte
        return known.tokens + max(prompt.size - known.fingerprint.size, 0) * tokens_per_byte

    async def _make_room(self, saver: SlotSaver, slot: Slot, tokens: float) -> None:
        """Saves and erases idle slots, the least recently used first, until `slot` can have so many tokens in the pool.

        Left to itself, llama-server would drop them unsaved to make room for a prompt, and would refuse a restore.
        """
        if self._has_room(saver, slot, tokens):
            return
        for victim in self._slots.oldest_first():
            await self._save(saver, [victim])
            # A request may have taken it during the save.
            if victim.tokens and not victim.busy:
                await self._erase(saver, victim)
            if self._has_room(saver, slot, tokens):
                return

    async def _erase(self, saver: SlotSaver, slot: Slot) -> None:
        self._slots.empty(slot)
        # A request that took the slot now could have its own prompt erased.
        slot.busy = True
        try:
            await saver.erase(slot.number)
        finally:
            slot.busy = False

    def _has_room(self, saver: SlotSaver, slot: Slot, tokens: float) -> bool:
        pool_tokens = saver.layout.pool_tokens
        return pool_tokens is None or self._slots.tokens - slot.tokens + tokens <= pool_tokens

    async def _save(self, saver: SlotSaver, slots: Iterable[Slot]) -> None:
        """Saves those of the slots that are idle and worth it."""
        try:
            async with asyncio.timeout(_SAVE_SECONDS):
                for slot in slots:
                    if slot.needs_saving and not slot.busy and slot.tokens >= _LEAST_TOKENS_TO_SAVE:
                        await self._save_one(saver, slot)
        except TimeoutError:
            log.warning("%s could not save all its conversations in %d s", saver.worker_name, _SAVE_SECONDS)

    async def _save_one(self, saver: SlotSaver, slot: Slot) -> None:
        slot.busy = True
        slot.needs_saving = False
        try:
            await saver.save(slot.number, slot.fingerprint, slot.tokens, idle_seconds=time.monotonic() - slot.last_used)
        finally:
            slot.busy = False


def _sharing_most(prompt: PromptFingerprint, slots: list[Slot]) -> Slot | None:
    return max(slots, key=lambda slot: prompt.shared_bytes(slot.fingerprint), default=None)
