"""One worker's prompt cache: which conversation is in each of its slots, and which slot a request gets.

The KV cache itself is in the worker. This is Hostler's record of it, and the only code that changes that record.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from ..errors import HostlerError
from ..upstream.activity import BYTES_PER_TOKEN
from .fingerprint import PromptFingerprint
from .saver import SlotSaver
from .store import Entry

log = logging.getLogger("hostler")

_SLOTS_OF_OTHER_SERVERS = 32  # How many conversations are remembered for a command or an attached server.
_SAVE_SECONDS = 5  # For all the slots of one save together.
_LEAST_TOKENS_TO_SAVE = 16
_LEAST_BYTES_TO_RETURN = 512  # A shorter prompt that is only repeated may as well spread the load.
_LEAST_GAIN_TO_RESTORE = 48  # In bytes of the prompt that needn't be read.
_LEAST_GAIN_TO_COPY = 2048  # It is larger, because a copy from another slot costs a save as well.
_LEAST_SHARE_TO_RESTORE = 0.05  # A huge file is not worth reading for the sake of its first few tokens.


@dataclass(eq=False, slots=True)
class _Slot:
    number: int
    fingerprint: PromptFingerprint = field(default_factory=PromptFingerprint)  # Of the last prompt that it read.
    tokens: int = 0
    busy: bool = False  # A request is using it, or it is being saved.
    needs_saving: bool = False
    last_used: float = 0


@dataclass(slots=True)
class SlotUse:
    """One request's use of a slot."""

    number: int | None = None  # The slot that the engine is to use. It is None where the worker chooses.
    tokens: int | None = None  # The request sets this at its end, to the tokens of its prompt and reply.


class PromptCache:
    """The conversations that one worker holds.

    The scheduler asks `match`, a request runs inside `use`, and the supervisor calls `save_all` before a stop. An
    engine's cache has a saver, and its slots are the engine's own. For any other server they are only a memory of what
    it was sent last.
    """

    def __init__(self, saver: SlotSaver | None = None) -> None:
        self._saver = saver
        count = saver.layout.slots if saver else _SLOTS_OF_OTHER_SERVERS
        self._slots = [_Slot(number) for number in range(count)]

    @property
    def conversations(self) -> int:
        """How many conversations it holds."""
        return sum(1 for slot in self._slots if slot.fingerprint.checksums)

    def match(self, prompt: PromptFingerprint) -> int:
        """Returns how many bytes of the prompt an idle slot holds from an earlier turn of the same conversation.

        A start that is only shared, such as a system prompt, gives 0. So such requests are spread over the workers.
        """
        slot = self._slot_of_conversation(prompt)
        if slot is None:
            return 0
        is_short_repeat = prompt.size <= slot.fingerprint.size and prompt.size < _LEAST_BYTES_TO_RETURN
        return 0 if is_short_repeat else prompt.shared_bytes(slot.fingerprint)

    def shared_bytes(self, prompt: PromptFingerprint) -> int:
        """Returns the longest start of the prompt that any slot holds, from whichever conversation."""
        sharing = prompt.sharing(self._slots, least_bytes=1)
        return max((prompt.shared_bytes(slot.fingerprint) for slot in sharing), default=0)

    @asynccontextmanager
    async def use(self, prompt: PromptFingerprint | None, may_save: bool = True) -> AsyncIterator[SlotUse]:
        """Holds a slot for one request, with as much of its prompt in it as can be had without reading it again.

        A request without a fingerprint, or one that finds every slot busy, runs without being recorded.
        """
        slot = self._choose_slot(prompt) if prompt else None
        if prompt is None or slot is None:
            yield SlotUse()
            return
        slot.busy = True
        slot.last_used = time.monotonic()
        use = SlotUse(slot.number if self._saver else None)
        holds_prompt = False
        try:
            if self._saver and self._saver.is_on:
                await self._prepare(self._saver, slot, prompt)
            slot.tokens = round(prompt.size / BYTES_PER_TOKEN)
            # The slot keeps the prompt even if the client leaves, because the worker has read some or all of it.
            holds_prompt = True
            yield use
        except HostlerError:
            holds_prompt = False
            raise
        finally:
            slot.busy = False
            if holds_prompt:
                slot.fingerprint = prompt
                slot.needs_saving = may_save
            if use.tokens is not None:
                slot.tokens = use.tokens

    async def save_all(self) -> None:
        """Saves the conversations that have changed, the most recently used first, for as long as there is time."""
        if self._saver and self._saver.is_on:
            await self._save(self._saver, sorted(self._slots, key=_last_used, reverse=True))

    # Choosing a slot

    def _idle_slots(self) -> list[_Slot]:
        return [slot for slot in self._slots if not slot.busy]

    def _slot_of_conversation(self, prompt: PromptFingerprint) -> _Slot | None:
        idle = [slot for slot in prompt.continuing(self._slots) if not slot.busy]
        return _sharing_most(prompt, idle)

    def _choose_slot(self, prompt: PromptFingerprint) -> _Slot | None:
        """Chooses the idle slot where the prompt overwrites the least.

        That is its conversation's own, or else an empty one, or else the least recently used of those that are mostly
        the start of this prompt, or else the least recently used of all.
        """
        own = self._slot_of_conversation(prompt)
        if own:
            return own
        idle = sorted(self._idle_slots(), key=_last_used)
        for slot in idle:
            if not slot.fingerprint.checksums:
                return slot
        for slot in prompt.sharing(idle, least_bytes=1):
            if prompt.shared_bytes(slot.fingerprint) > slot.fingerprint.size / 2:
                return slot
        return idle[0] if idle else None

    # Filling a slot, and saving slots

    async def _prepare(self, saver: SlotSaver, slot: _Slot, prompt: PromptFingerprint) -> None:
        """Makes room for the prompt in the KV pool, and restores the longest start of it that has been saved."""
        with saver.excusing_silence():
            if prompt.continuing([slot]):
                await self._make_room(saver, slot, prompt, counted=slot)
                return
            entry = await self._find_saved_start(saver, slot, prompt)
            await self._make_room(saver, slot, prompt, counted=entry)
            if entry:
                await saver.restore(slot.number, entry)

    async def _find_saved_start(self, saver: SlotSaver, slot: _Slot, prompt: PromptFingerprint) -> Entry | None:
        """Returns the saved cache that holds the most of the prompt, if that is enough more than the slot has."""
        at_hand = prompt.shared_bytes(slot.fingerprint)
        if saver.layout.shares_prefixes:
            at_hand = self.shared_bytes(prompt)
        # The disk is also the way to copy a long system prompt from another slot.
        donors = prompt.sharing(self._slots, at_hand + _LEAST_GAIN_TO_COPY)
        donor = _sharing_most(prompt, [each for each in donors if not each.busy])
        if donor:
            await self._save(saver, [donor])
        worthwhile = []
        for entry in prompt.sharing(await saver.entries(), at_hand + _LEAST_GAIN_TO_RESTORE):
            gain = prompt.shared_bytes(entry.fingerprint) - at_hand
            if gain >= entry.fingerprint.size * _LEAST_SHARE_TO_RESTORE:
                worthwhile.append(entry)
        # Among equals, the smallest file is the quickest to read.
        worthwhile.sort(key=lambda entry: entry.fingerprint.size)
        return max(worthwhile, key=lambda entry: prompt.shared_bytes(entry.fingerprint), default=None)

    async def _make_room(
        self, saver: SlotSaver, slot: _Slot, prompt: PromptFingerprint, counted: _Slot | Entry | None
    ) -> None:
        """Saves and erases idle slots, the least recently used first, until the prompt fits in the KV pool.

        Left to itself, llama-server would drop them unsaved to make room for a prompt, and would refuse a restore.
        `counted` is the start of the prompt whose tokens are known.
        """
        pool_tokens = saver.layout.pool_tokens
        if pool_tokens is None:
            return
        needed = self._estimate_tokens(prompt, counted)

        def fits() -> bool:
            return needed + sum([each.tokens for each in self._slots]) - slot.tokens <= pool_tokens

        if fits():
            return
        for victim in sorted(self._idle_slots(), key=_last_used):
            await self._save(saver, [victim])
            # A request may have taken it during the save.
            if victim.tokens and not victim.busy:
                victim.fingerprint = PromptFingerprint()
                victim.tokens = 0
                victim.needs_saving = False
                await saver.erase(victim.number)
            if fits():
                return

    def _estimate_tokens(self, prompt: PromptFingerprint, counted: _Slot | Entry | None) -> float:
        """Estimates a prompt's tokens. What is not counted is taken to be as dense as the idle conversations are."""
        tokens = 0
        size = 0
        for slot in self._slots:
            if slot.tokens and not slot.busy:
                tokens += slot.tokens
                size += slot.fingerprint.size
        tokens_per_byte = tokens / size if size else 1 / BYTES_PER_TOKEN
        if counted is None:
            return prompt.size * tokens_per_byte
        return counted.tokens + max(prompt.size - counted.fingerprint.size, 0) * tokens_per_byte

    async def _save(self, saver: SlotSaver, slots: list[_Slot]) -> None:
        try:
            async with asyncio.timeout(_SAVE_SECONDS):
                for slot in slots:
                    if slot.needs_saving and not slot.busy and slot.tokens >= _LEAST_TOKENS_TO_SAVE:
                        await self._save_one(saver, slot)
        except TimeoutError:
            log.warning("%s could not save all its conversations in %d s", saver.worker_name, _SAVE_SECONDS)

    async def _save_one(self, saver: SlotSaver, slot: _Slot) -> None:
        slot.busy = True
        slot.needs_saving = False
        try:
            await saver.save(slot.number, slot.fingerprint, slot.tokens, idle_seconds=time.monotonic() - slot.last_used)
        finally:
            slot.busy = False


def _last_used(slot: _Slot) -> float:
    return slot.last_used


def _sharing_most(prompt: PromptFingerprint, slots: list[_Slot]) -> _Slot | None:
    if len(slots) < 2:
        return slots[0] if slots else None
    return max(slots, key=lambda slot: prompt.shared_bytes(slot.fingerprint))
