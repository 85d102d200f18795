"""The history of requests, in SQLite. It holds nothing of a prompt or a reply."""

from .keeper import History
from .store import HistoryError, Query, Store, history_file

__all__ = ["History", "HistoryError", "Query", "Store", "history_file"]
