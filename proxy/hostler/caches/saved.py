"""The saved caches as the event loop uses them. The store's disk work runs in threads, and its notes stay in memory."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .fingerprint import PromptFingerprint
from .store import Entry, Store, key_of

_SETTLE_SECONDS = 30

_Index = dict[int | None, list[Entry]]
"""The notes of one cache key, by the first block of their fingerprints."""


class SavedCaches:
    """The saved caches of all of one Hostler's workers."""

    def __init__(self) -> None:
        self._store = Store()
        # Each change has its cache key. They outlast their workers, so that a swap needn't wait for a checksum.
        self._pending_changes: dict[asyncio.Task[None], str] = {}
        self._entries: dict[str, asyncio.Task[_Index]] = {}  # By cache key.

    @property
    def limit(self) -> int:
        """The most bytes that they may take. With 0, none is saved or restored."""
        return self._store.limit

    def set_limit(self, limit: int) -> None:
        self._store.limit = limit

    def file(self, name: str) -> Path:
        return self._store.file(name)

    async def related(self, key: str, prompt: PromptFingerprint) -> list[Entry]:
        """Lists the caches of one key that share any of a prompt's start. It reads the disk only after a change."""
        if self._pending_changes:
            await self.settle(key)
        if key not in self._entries:
            self._entries[key] = asyncio.create_task(asyncio.to_thread(self._read_index, key))
        reading = self._entries[key]
        index = reading.result() if reading.done() else await asyncio.shield(reading)
        return index.get(prompt.first_block, [])

    def _read_index(self, key: str) -> _Index:
        index: _Index = {}
        for entry in self._store.entries(key):
            index.setdefault(entry.fingerprint.first_block, []).append(entry)
        return index

    def forget_entries(self) -> None:
        """Has the disk read again. A new worker calls this, because another program may have changed the folder."""
        self._entries.clear()

    async def reserve(self, key: str, size: int) -> str:
        return await asyncio.to_thread(self._store.reserve, key, size)

    async def is_intact(self, entry: Entry) -> bool:
        return await asyncio.to_thread(self._store.is_intact, entry)

    def commit(self, name: str, fingerprint: PromptFingerprint, tokens: int, used: float) -> None:
        """Finishes a cache that an engine has written, in the background."""
        self._change(name, partial(self._store.commit, name, fingerprint, tokens, used))

    def discard(self, name: str) -> None:
        """Deletes a cache, in the background."""
        self._change(name, partial(self._store.remove, name))

    async def trim(self) -> None:
        await asyncio.to_thread(self._store.trim)
        self.forget_entries()

    async def settle(self, key: str | None = None) -> None:
        """Waits for the background changes to the caches of one key, or to all."""
        pending = [task for task, changed_key in self._pending_changes.items() if key in (None, changed_key)]
        if pending:
            await asyncio.wait(pending, timeout=_SETTLE_SECONDS)

    def _change(self, name: str, work: Callable[[], None]) -> None:
        task = asyncio.create_task(asyncio.to_thread(work))
        self._pending_changes[task] = key_of(name)
        task.add_done_callback(self._changed)

    def _changed(self, task: asyncio.Task[None]) -> None:
        del self._pending_changes[task]
        # A commit also trims the store, which may delete caches of any key.
        self.forget_entries()
