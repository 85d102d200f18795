"""The one memory budget for all workers."""

import psutil

from .config import Percent


def budget_bytes(setting: int | Percent | None) -> int:
    if isinstance(setting, int):
        return setting
    return int(psutil.virtual_memory().total * (setting.value if setting else 75) / 100)
