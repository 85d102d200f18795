"""The table of one worker's slots, which only this package uses.

It also says which conversation is to go first. That is the one that is cheapest to read again, but a long one must not
stay for ever. So a slot's worth is its tokens on top of a floor, as that stood when the slot was last used, and each
eviction raises the floor to the least worth that there is. This is the GreedyDual rule of web caches.
"""

import time
from dataclasses import dataclass, field
from operator import attrgetter

from .fingerprint import PromptFingerprint

_EMPTY = -1  # The worth of an empty slot, which is under any floor.


@dataclass(eq=False, slots=True)
class Slot:
    """The place for one conversation in a worker's KV cache."""

    number: int
    fingerprint: PromptFingerprint = field(default_factory=PromptFingerprint)  # Of the last prompt that it read.
    prompt_tokens: int = 0  # Those of that prompt.
    tokens: int = 0  # Those of that prompt and its reply.
    unsaved_tokens: int = 0  # What losing it would cost, given what is on the disk. It is 0 if it may not be saved.
    saved_as: str | None = None  # The name of the saved cache that it was last written to or filled from.
    has_returned: bool = False  # Its last prompt went on from an earlier turn that was kept, so more turns are likely.
    busy: bool = False  # A request is using it.
    last_used: float = 0
    worth: int = _EMPTY

    def keep_off_disk(self) -> None:
        """Keeps what it holds now from being saved."""
        self.unsaved_tokens = 0
        self.saved_as = None


class SlotTable:
    """All of a worker's slots. A slot's fingerprint, tokens, last use and worth are changed only through this."""

    def __init__(self, count: int) -> None:
        self.tokens = 0  # In all the slots together.
        self._slots = [Slot(number) for number in range(count)]
        self._by_first_block: dict[int | None, list[Slot]] = {}
        self._floor = 0

    @property
    def conversations(self) -> int:
        return sum(map(len, self._by_first_block.values()))

    def idle(self) -> list[Slot]:
        return [slot for slot in self._slots if not slot.busy]

    def related(self, prompt: PromptFingerprint) -> list[Slot]:
        """Returns the slots that share any of a prompt's start."""
        return self._by_first_block.get(prompt.first_block, [])

    def cheapest(self) -> Slot | None:
        """Returns an empty idle slot if there is one, and otherwise the idle slot that is worth the least."""
        return min(self.idle(), key=attrgetter("worth"), default=None)

    def note_eviction(self) -> None:
        """Ages every conversation. It is called before one of them is overwritten or erased."""
        self._floor = max(self._floor, min((slot.worth for slot in self.idle() if slot.tokens), default=0))

    def touch(self, slot: Slot) -> None:
        slot.last_used = time.monotonic()
        slot.worth = self._floor + slot.tokens

    def set_tokens(self, slot: Slot, tokens: int) -> None:
        self.tokens += tokens - slot.tokens
        slot.tokens = tokens

    def set_prompt(self, slot: Slot, prompt: PromptFingerprint, prompt_tokens: int) -> None:
        old_block = slot.fingerprint.first_block
        if old_block is not None:
            self._by_first_block[old_block].remove(slot)
            if not self._by_first_block[old_block]:
                del self._by_first_block[old_block]
        slot.fingerprint = prompt
        slot.prompt_tokens = prompt_tokens
        if prompt.first_block is not None:
            self._by_first_block.setdefault(prompt.first_block, []).append(slot)

    def empty(self, slot: Slot) -> None:
        self.set_prompt(slot, PromptFingerprint(), prompt_tokens=0)
        self.set_tokens(slot, 0)
        slot.keep_off_disk()
        slot.has_returned = False
        slot.worth = _EMPTY
