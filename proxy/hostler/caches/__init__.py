"""Which worker has read which conversation, and keeping conversations on the disk."""

from .fingerprint import PromptFingerprint
from .misses import CacheReport, Conversations, Miss
from .prompt_cache import PromptCache, SlotUse
from .saved import SavedCaches
from .saver import SlotSaver
from .store import Store

__all__ = [
    "CacheReport",
    "Conversations",
    "Miss",
    "PromptCache",
    "PromptFingerprint",
    "SavedCaches",
    "SlotSaver",
    "SlotUse",
    "Store",
]
