"""Which worker has read which conversation, and keeping conversations on the disk when a worker stops."""

from .fingerprint import PromptFingerprint
from .prompt_cache import PromptCache
from .saved import SavedCaches
from .saver import SlotSaver
from .store import Store

__all__ = ["PromptCache", "PromptFingerprint", "SavedCaches", "SlotSaver", "Store"]
