"""The saved caches as the event loop uses them. The store's disk work runs in threads, and its notes stay in memory."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from .fingerprint import PromptFingerprint
from .store import Entry, Store, key_of

PRECAUTION_BYTES_PER_HOUR = 16 * 2**30
_PRECAUTION_SAVINGS_SECONDS = 15 * 60  # An unused allowance adds up for this long.
_SETTLE_SECONDS = 30

_Index = dict[int | None, list[Entry]]
"""The notes of one cache key, by the first block of their fingerprints."""


class SavedCaches:
    """The saved caches of all of one Hostler's workers.

    A cache can be restored as soon as its engine has written it. Its checksum and its note follow in the background.
    """

    def __init__(self) -> None:
        self.written_bytes = 0
        self._store = Store()
        self._indexes: dict[str, asyncio.Task[_Index]] = {}  # By cache key.
        # One thread makes the changes, so that they happen in order. They outlast their workers.
        self._changer = ThreadPoolExecutor(1, "saved-caches")
        self._changes: set[asyncio.Future[list[str]]] = set()
        self._unfinished: dict[str, Entry] = {}  # By name.
        self._next_precaution_at = -float("inf")

    @property
    def limit(self) -> int:
        """The most bytes that they may take. With 0, none is saved or restored."""
        return self._store.limit

    def set_limit(self, limit: int) -> None:
        self._store.limit = limit

    def file(self, name: str) -> Path:
        return self._store.file(name)

    # The allowance for saves that may never be of use, which spares the disk

    @property
    def allows_precaution(self) -> bool:
        return time.monotonic() >= self._next_precaution_at

    def count_write(self, size: int, is_precaution: bool) -> None:
        self.written_bytes += size
        if is_precaution:
            start = max(self._next_precaution_at, time.monotonic() - _PRECAUTION_SAVINGS_SECONDS)
            self._next_precaution_at = start + size / PRECAUTION_BYTES_PER_HOUR * 3600

    # Reading

    async def related(self, key: str, prompt: PromptFingerprint) -> list[Entry]:
        """Lists the caches of one key that share any of a prompt's start."""
        return (await self._index(key)).get(prompt.first_block, [])

    def known(self, key: str, prompt: PromptFingerprint) -> list[Entry]:
        """Does the same if the key's notes have been read already, and otherwise lists none."""
        reading = self._indexes.get(key)
        return reading.result().get(prompt.first_block, []) if reading and reading.done() else []

    def forget_entries(self, key: str) -> None:
        """Has a key's notes read again. A new worker calls this, since another program may have changed them."""
        self._indexes.pop(key, None)

    async def is_intact(self, entry: Entry) -> bool:
        return entry.name in self._unfinished or await asyncio.to_thread(self._store.is_intact, entry.name)

    async def _index(self, key: str) -> _Index:
        if key not in self._indexes:
            self._indexes[key] = asyncio.create_task(self._read_index(key))
        reading = self._indexes[key]
        return reading.result() if reading.done() else await asyncio.shield(reading)

    async def _read_index(self, key: str) -> _Index:
        entries = {name: entry for name, entry in self._unfinished.items() if key_of(name) == key}
        entries |= {entry.name: entry for entry in await asyncio.to_thread(self._store.entries, key)}
        index: _Index = {}
        for entry in entries.values():
            index.setdefault(entry.fingerprint.first_block, []).append(entry)
        return index

    # Changing

    async def reserve(self, key: str, size: int) -> str:
        return await asyncio.to_thread(self._store.reserve, key, size)

    async def add(self, entry: Entry, used: float) -> None:
        """Takes a cache that an engine has written. It replaces its conversation's earlier ones, but for an opening."""
        index = await self._index(key_of(entry.name))
        related = index.setdefault(entry.fingerprint.first_block, [])
        replaced = [
            each.name for each in related if entry.fingerprint.continues(each.fingerprint) and not each.is_opening
        ]
        related.append(entry)
        self._unlist(replaced)
        self._unfinished[entry.name] = entry
        change = self._change(partial(self._store.commit, entry, replaced, used))
        change.add_done_callback(lambda _: self._unfinished.pop(entry.name))

    def discard(self, name: str) -> None:
        self._unlist([name])
        self._change(partial(self._store.remove, [name]))

    async def trim(self) -> None:
        await self._change(self._store.trim)

    async def settle(self) -> None:
        """Waits for the changes that are under way."""
        if self._changes:
            await asyncio.wait(self._changes, timeout=_SETTLE_SECONDS)

    def _change(self, work: Callable[[], list[str]]) -> asyncio.Future[list[str]]:
        """Starts a change of the store, which returns the names of the caches that it has deleted."""
        change = asyncio.get_running_loop().run_in_executor(self._changer, work)
        self._changes.add(change)
        change.add_done_callback(self._changed)
        return change

    def _changed(self, change: asyncio.Future[list[str]]) -> None:
        self._changes.remove(change)
        if not change.cancelled():
            self._unlist(change.result())

    def _unlist(self, names: list[str]) -> None:
        for key in set(map(key_of, names)):
            reading = self._indexes.get(key)
            # An index that is still being read may keep such a name. It goes when the cache is found to be missing.
            if reading and reading.done():
                index = reading.result()
                for block, entries in list(index.items()):
                    index[block] = [entry for entry in entries if entry.name not in names]
                    if not index[block]:
                        del index[block]
