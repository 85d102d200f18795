"""Keeps a running Hostler's history. One thread does all the I/O, and whatever goes wrong there costs only history."""

import asyncio
import logging
import math
import sqlite3
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec

from ..records import RequestRecord, as_json
from .store import MAX_BYTES, HistoryError, Query, Record, Store, history_file

log = logging.getLogger("hostler")

_Result = TypeVar("_Result")

_RECENT = 200
_MAX_UNWRITTEN = 10_000
_WRITE_SECONDS = 1  # Rows are written together, because a transaction costs far more than a row.
_IDLE_TRIM_SECONDS = 3600
_MAX_BYTES_IN_MEMORY = 2 * 2**20
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_FAILURES = (sqlite3.Error, OSError, HistoryError, msgspec.DecodeError, OverflowError)


class History:
    """Listens for records. With a `max_age` of 0, it keeps a few in memory and none on the disk."""

    def __init__(self, max_age: float) -> None:
        self.max_age = max_age
        self.problem: str | None = None
        self.dropped = 0
        self._earlier: list[Record] = []  # The latest from before this run.
        self._recent: deque[RequestRecord] = deque(maxlen=_RECENT)
        self._unwritten: list[RequestRecord] = []
        self._has_unwritten = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "history")
        # Only that thread uses these.
        self._store: Store | None = None
        self._opened: tuple[Path | None, int] | None = None  # The file and its inode.

    def add(self, record: RequestRecord) -> None:
        if not record.is_listed:
            return
        self._recent.append(record)
        if len(self._unwritten) < _MAX_UNWRITTEN:
            self._unwritten.append(record)
            self._has_unwritten.set()
        else:
            self.dropped += 1

    def recent(self) -> list[Record]:
        """Returns the latest records without a look at the disk, oldest first."""
        return [*self._earlier, *map(as_json, self._recent)][-_RECENT:]

    async def page(self, query: Query) -> tuple[list[Record], int | None]:
        await self._write()
        return await self._in_thread(lambda store: store.page(query)) or ([], None)

    async def run(self) -> None:
        """Writes and trims until it is cancelled."""
        earlier = await self._in_thread(lambda store: store.page(Query({}, limit=_RECENT))[0])
        self._earlier = earlier or []
        while True:
            while await self._in_thread(self._trim):
                await self._write()
            try:
                async with asyncio.timeout(_IDLE_TRIM_SECONDS):
                    await self._has_unwritten.wait()
            except TimeoutError:
                continue
            await asyncio.sleep(_WRITE_SECONDS)
            await self._write()

    async def close(self) -> None:
        await self._write()
        await self._loop.run_in_executor(self._thread, self._close_store)

    async def _write(self) -> None:
        records = self._unwritten
        self._unwritten = []
        self._has_unwritten.clear()
        if not records:
            return

        def write(store: Store) -> bool:
            store.add([as_json(record) for record in records])
            return True

        if await asyncio.shield(self._in_thread(write)):
            if self.problem:
                log.info("the history is being written again")
            self.problem = None
        else:
            self.dropped += len(records)

    async def _in_thread(self, work: Callable[[Store], _Result]) -> _Result | None:
        """Returns what the work returns, or None if it failed."""
        try:
            return await self._loop.run_in_executor(self._thread, self._with_store, work)
        except _FAILURES as error:
            problem = f"The history in {history_file()} can't be used: {error}. Requests are served all the same."
            if problem != self.problem:
                log.warning("%s", problem)
            self.problem = problem
            return None

    # The rest runs in the thread.

    def _trim(self, store: Store) -> bool:
        return store.trim(self.max_age, MAX_BYTES) if self.max_age else store.trim(math.inf, _MAX_BYTES_IN_MEMORY)

    def _with_store(self, work: Callable[[Store], _Result]) -> _Result:
        try:
            return work(self._current_store())
        except sqlite3.DatabaseError as error:
            if not getattr(error, "sqlite_errorname", "").startswith(_DAMAGE):
                raise
        self._set_damaged_file_aside()
        return work(self._current_store())

    def _current_store(self) -> Store:
        """Opens the store anew if a reload has turned it on or off, or if its file has been deleted or replaced."""
        file = history_file() if self.max_age else None
        if self._store is None or self._opened != (file, _inode(file)):
            self._close_store()
            self._store = Store(file)
            self._opened = (file, _inode(file))
        return self._store

    def _close_store(self) -> None:
        store = self._store
        self._store = None
        if store:
            store.close()

    def _set_damaged_file_aside(self) -> None:
        self._close_store()
        file = history_file()
        file.replace(f"{file}.damaged")
        for suffix in ("-wal", "-shm"):
            Path(f"{file}{suffix}").unlink(missing_ok=True)
        notice = f"{file} was damaged. It is now {file.name}.damaged, and a new history has begun"
        self._loop.call_soon_threadsafe(log.warning, "%s", notice)


def _inode(file: Path | None) -> int:
    return file.stat().st_ino if file and file.exists() else 0
