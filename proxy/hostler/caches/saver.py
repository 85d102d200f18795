"""Moves the KV cache of one engine's slots to the disk and back. Whatever goes wrong costs only a cold prefill."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hostler_backends.engines.cache_layout import CacheLayout
from hostler_backends.engines.engine import Engine
from hostler_backends.protocol.engine_api import EngineApi
from hostler_backends.protocol.request import Request

from ..speeds import USUAL_PREFILL
from ..upstream.activity import OpenRequest
from ..upstream.connection import Broken, Declined, Exhausted, Stalled
from ..upstream.upstream import Upstream
from .fingerprint import PromptFingerprint
from .saved import SavedCaches
from .slots import Slot
from .store import VERSION, Entry

log = logging.getLogger("hostler")

# A save, a restore or an erase may take this long, plus the time for its bytes on the slowest disk that is of use.
_BASE_SECONDS = 5
_SLOWEST_BYTES_PER_SECOND = 50 * 10**6
_USUAL_BYTES_PER_SECOND = 500 * 10**6
_LEAST_BYTES_TO_MEASURE = 16 * 2**20  # Fewer would mostly measure the request's fixed costs.


class SlotSaver:
    """Saves, restores and erases the slots of one running engine, by their numbers. It doesn't decide when."""

    def __init__(
        self, saved: SavedCaches, engine: Engine, layout: CacheLayout, upstream: Upstream, folder: Path, key: str
    ) -> None:
        """`folder` is the worker's own, where its socket is. `key` is the engine's `cache_key`."""
        self.layout = layout
        self.worker_name = upstream.name
        self._saved = saved
        self._engine = engine
        self._api = EngineApi(upstream.client.ask)
        self._upstream = upstream
        self._activity = upstream.activity
        self._bytes_per_second: float = _USUAL_BYTES_PER_SECOND
        self._folder = folder
        self._key = key

    @property
    def is_on(self) -> bool:
        """Whether the engine can save, and the config allows it. A reload may change the second."""
        return self.layout.can_save and self._saved.limit > 0

    @property
    def allows_precaution(self) -> bool:
        return self._saved.allows_precaution

    def write_seconds(self, tokens: int) -> float:
        """Predicts how long saving a slot with so many tokens takes, from the last large save."""
        return self._engine.saved_bytes(tokens) / self._bytes_per_second

    def prefill_seconds(self, tokens: int) -> float:
        return tokens * (self._activity.speed.prefill or USUAL_PREFILL)

    async def count_tokens(self, request: Request) -> int | None:
        return await self._upstream.count_tokens(request, self.layout.pool_tokens)

    def known_entries(self, prompt: PromptFingerprint) -> list[Entry]:
        """Does as `related` does, but never waits for the disk."""
        return self._saved.known(self._key, prompt) if self.is_on else []

    async def related(self, prompt: PromptFingerprint) -> list[Entry]:
        """Lists the saved caches that this engine can restore, and that share any of the prompt's start."""
        return await self._saved.related(self._key, prompt)

    async def save(self, slot: Slot, is_opening: bool, is_precaution: bool, age: float) -> str | None:
        """Returns the saved cache's name once the engine has written it, or None if it wasn't written.

        `age` is the seconds since the cache counts as last used.
        """
        name = None
        try:
            async with asyncio.timeout(self._time_limit(slot.tokens)):
                name = await self._saved.reserve(self._key, self._engine.saved_bytes(slot.tokens))
                with self._watched(slot.tokens):
                    size = await self._write(slot.number, name)
            if size:
                self._saved.count_write(size, is_precaution)
                entry = Entry(VERSION, name, slot.fingerprint, slot.prompt_tokens, slot.tokens, is_opening)
                await self._saved.add(entry, used=time.time() - age)
                name = None
                return entry.name
        except (OSError, Broken) as error:
            log.warning("%s could not save a conversation: %s", self.worker_name, str(error) or "it took too long")
        finally:
            if name:
                self._saved.discard(name)
        return None

    async def exists(self, name: str) -> bool:
        """Says whether a saved cache is still there. The cap or `hostler caches --clear` may have deleted it."""
        return await asyncio.to_thread(os.path.exists, self._saved.file(name))

    async def _write(self, slot: int, name: str) -> int:
        """Has the engine write a slot, and returns the file's size. It is 0 if the engine had emptied the slot."""
        began = time.monotonic()
        with self._linked(slot, name) as filename:
            if not await self._api.save_slot(slot, filename):
                return 0
        seconds = time.monotonic() - began
        size = (await asyncio.to_thread(self._saved.file(name).stat)).st_size
        if size >= _LEAST_BYTES_TO_MEASURE:
            self._bytes_per_second = size / seconds
        return size

    async def is_intact(self, entry: Entry) -> bool:
        """Checks a saved cache, and deletes it if it is damaged."""
        try:
            async with asyncio.timeout(self._time_limit(entry.tokens)):
                if await self._saved.is_intact(entry):
                    return True
        except TimeoutError:
            log.warning("%s could not read a saved conversation in time", self.worker_name)
            return False
        self._saved.discard(entry.name)
        log.warning("%s found a saved conversation damaged or gone", self.worker_name)
        return False

    async def restore(self, slot: int, entry: Entry) -> bool:
        """Fills a slot from a saved cache, and says whether it could. A file that broke the worker is deleted."""
        try:
            async with asyncio.timeout(self._time_limit(entry.tokens)):
                with self._watched(entry.tokens), self._linked(slot, entry.name) as filename:
                    await self._api.restore_slot(slot, filename)
            return True
        except (Declined, Stalled, Exhausted, TimeoutError, OSError):
            # The engine had no room for it or had hung, or the disk is slow or failing. The file may do another time.
            pass
        except Broken:
            self._saved.discard(entry.name)
        log.warning("%s could not restore a saved conversation, and reads it afresh", self.worker_name)
        return False

    async def erase(self, slot: int) -> None:
        with suppress(Broken, TimeoutError), self._watched(0):
            async with asyncio.timeout(_BASE_SECONDS):
                await self._api.erase_slot(slot)

    @contextmanager
    def _watched(self, tokens: int) -> Iterator[None]:
        """Has the watchdog judge the engine's work on a slot with so many tokens, as it judges a request."""
        task = OpenRequest(own_seconds=self._time_limit(tokens))
        with self._activity.opened(task):
            yield
            self._activity.note_progress(task)

    def _time_limit(self, tokens: int) -> float:
        return _BASE_SECONDS + self._engine.saved_bytes(tokens) / _SLOWEST_BYTES_PER_SECOND

    @contextmanager
    def _linked(self, slot: int, name: str) -> Iterator[str]:
        """Links a saved cache into the worker's folder, the only one that it is let use, and gives the link's name."""
        # mlx-lm chooses the file's format by this suffix.
        link = self._folder / f"{slot}-{name}.safetensors"
        link.symlink_to(self._saved.file(name))
        try:
            yield link.name
        finally:
            link.unlink(missing_ok=True)
