"""The table of one worker's slots, which only its PromptCache uses.

It is indexed, so that finding a slot costs the same however many there are.
"""

import time
from collections import OrderedDict
from dataclasses import dataclass, field

from .fingerprint import PromptFingerprint


@dataclass(eq=False, slots=True)
class Slot:
    """The place for one conversation in a worker's KV cache."""

    number: int
    fingerprint: PromptFingerprint = field(default_factory=PromptFingerprint)  # Of the last prompt that it read.
    tokens: int = 0
    busy: bool = False  # A request is using it, or it is being saved.
    needs_saving: bool = False
    last_used: float = 0


class SlotTable:
    """All of a worker's slots. A slot's fingerprint, tokens and last use are changed only through this."""

    def __init__(self, count: int) -> None:
        self.tokens = 0  # In all the slots together.
        # This is an ordered set: the empty slots come first, and then the others from the least recently used.
        self._by_age = OrderedDict.fromkeys(Slot(number) for number in range(count))
        self._by_first_block: dict[int | None, list[Slot]] = {}

    @property
    def conversations(self) -> int:
        return sum(map(len, self._by_first_block.values()))

    def oldest_first(self) -> list[Slot]:
        return list(self._by_age)

    def oldest_idle(self) -> Slot | None:
        """Returns an empty idle slot if there is one, and otherwise the least recently used."""
        for slot in self._by_age:
            if not slot.busy:
                return slot
        return None

    def related(self, prompt: PromptFingerprint) -> list[Slot]:
        """Returns the slots that share any of a prompt's start."""
        return self._by_first_block.get(prompt.first_block, [])

    def touch(self, slot: Slot) -> None:
        slot.last_used = time.monotonic()
        self._by_age.move_to_end(slot)

    def set_tokens(self, slot: Slot, tokens: int) -> None:
        self.tokens += tokens - slot.tokens
        slot.tokens = tokens

    def set_prompt(self, slot: Slot, prompt: PromptFingerprint) -> None:
        old_block = slot.fingerprint.first_block
        if old_block is not None:
            self._by_first_block[old_block].remove(slot)
            if not self._by_first_block[old_block]:
                del self._by_first_block[old_block]
        slot.fingerprint = prompt
        if prompt.first_block is None:
            self._by_age.move_to_end(slot, last=False)
        else:
            self._by_first_block.setdefault(prompt.first_block, []).append(slot)

    def empty(self, slot: Slot) -> None:
        self.set_prompt(slot, PromptFingerprint())
        self.set_tokens(slot, 0)
        slot.needs_saving = False
