"""Which worker has read which conversation, and keeping that on the disk when the worker goes."""

from .saver import Saver, settle
from .slots import Slot, Slots
from .store import Store
from .trail import Trail

__all__ = ["Saver", "Slot", "Slots", "Store", "Trail", "settle"]
