"""The conversations that one worker holds."""

import time
from dataclasses import dataclass, field

from .trail import Trail

_WORTH_A_RETURN = 512  # bytes. A shorter prompt that is merely repeated may as well spread the load


@dataclass(eq=False, slots=True)
class Slot:
    number: int
    trail: Trail = field(default_factory=Trail)
    tokens: int = 0
    busy: bool = False
    unsaved: bool = False
    used: float = 0


class Slots:
    """On llama-server each is one of its own slots. Elsewhere they are a bounded memory of what was sent."""

    def __init__(self, count: int) -> None:
        self.all = [Slot(number) for number in range(count)]

    @property
    def held(self) -> int:
        return sum(bool(slot.trail.ends) for slot in self.all)

    @property
    def idle(self) -> list[Slot]:
        return [slot for slot in self.all if not slot.busy]

    def shared(self, trail: Trail) -> int:
        return max(trail.shared(slot.trail) for slot in self.all)

    def holds(self, trail: Trail) -> int:
        """How many bytes of this very conversation. A system prompt that others have too makes no home."""
        slot = self._own(trail)
        worthwhile = slot and (trail.size > slot.trail.size or trail.size >= _WORTH_A_RETURN)
        return trail.shared(slot.trail) if slot and worthwhile else 0

    def take(self, trail: Trail) -> Slot | None:
        """Its conversation's own, else an empty one, else one that it mostly shares, else the least recently used."""

        def preference(slot: Slot) -> tuple[bool, bool, float]:
            mostly_shared = 2 * trail.shared(slot.trail) > slot.trail.size
            return bool(slot.trail.ends), not mostly_shared, slot.used

        slot = self._own(trail) or min(self.idle, key=preference, default=None)
        if slot:
            slot.busy, slot.used = True, time.monotonic()
        return slot

    def _own(self, trail: Trail) -> Slot | None:
        own = (slot for slot in self.idle if trail.follows(slot.trail))
        return max(own, key=lambda slot: trail.shared(slot.trail), default=None)
