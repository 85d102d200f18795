"""How a running engine keeps conversations in its KV cache.

Full attention keeps something for every token, so its cache can be cut back to any of them. A recurrent state or a
sliding window can't be rewound. For such a model an engine keeps checkpoints, which are earlier copies of just those
layers, and it can go back only to one of them.
"""

from dataclasses import dataclass
from enum import IntEnum

CHECKPOINTS = 3  # For each slot. One can take hundreds of megabytes, so there are few.


class Rewind(IntEnum):
    """How far back a conversation can be cut. Each level includes those before it."""

    NEVER = 0  # It can only be extended.
    TO_END_OF_PROMPT = 1
    TO_LAST_USER_MESSAGE = 2
    TO_SYSTEM_PROMPT = 3
    ANYWHERE = 4


@dataclass(frozen=True)
class CacheLayout:
    slots: int  # How many conversations it keeps.
    can_save: bool  # It can write a slot to a file, read it back, and erase a slot.
    pool_tokens: int = 0  # The size of the KV pool that all slots share.
    shares_prefixes: bool = False  # A request can reuse the start of any slot's conversation, not only of its own.
    rewind: Rewind = Rewind.ANYWHERE
    fails_when_full: bool = False  # If its requests overfill the pool, it fails them all, and makes none wait.
    saves_checkpoints: bool = True

    @property
    def rewind_after_restore(self) -> Rewind:
        if self.saves_checkpoints or self.rewind is Rewind.ANYWHERE:
            return self.rewind
        return Rewind.NEVER
