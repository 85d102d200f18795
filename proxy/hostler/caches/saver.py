"""Moves the KV cache of one engine's slots to the disk and back. Whatever goes wrong costs only a cold prefill."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hostler_backends.engines.engine import CacheLayout, Engine
from hostler_backends.protocol.engine_api import EngineApi

from ..upstream.activity import OpenRequest
from ..upstream.connection import Broken, Declined
from ..upstream.exchange import Upstream
from .fingerprint import PromptFingerprint
from .saved import SavedCaches
from .store import Entry

log = logging.getLogger("hostler")

_RESTORE_SECONDS = 30
_ERASE_SECONDS = 5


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
        self._activity = upstream.activity
        self._folder = folder
        self._key = key

    @property
    def is_on(self) -> bool:
        """Whether the engine can save, and the config allows it. A reload may change the second."""
        return self.layout.can_save and self._saved.limit > 0

    @contextmanager
    def pausing_watchdog(self) -> Iterator[None]:
        """Keeps the watchdog from taking the time in this block for a hang."""
        marker = OpenRequest(awaited=False)
        self._activity.open_requests.add(marker)
        try:
            yield
        finally:
            self._activity.open_requests.remove(marker)

    async def related(self, prompt: PromptFingerprint) -> list[Entry]:
        """Lists the saved caches that this engine can restore, and that share any of the prompt's start."""
        return await self._saved.related(self._key, prompt)

    async def save(self, slot: int, fingerprint: PromptFingerprint, tokens: int, idle_seconds: float) -> None:
        """Returns once the engine has written the file. The store finishes it in the background."""
        name = None
        is_written = False
        try:
            name = await self._saved.reserve(self._key, self._engine.saved_bytes(tokens))
            with self._linked(slot, name) as filename:
                # The engine may have emptied the slot by itself, to make room.
                is_written = await self._api.save_slot(slot, filename)
        except (OSError, Broken) as error:
            log.warning("%s could not save a conversation: %s", self.worker_name, error)
        finally:
            if name and is_written:
                self._saved.commit(name, fingerprint, tokens, used=time.time() - idle_seconds)
            elif name:
                self._saved.discard(name)

    async def restore(self, slot: int, entry: Entry) -> bool:
        """Fills a slot from a saved cache, and says whether it could.

        The file is deleted if it is damaged or may have broken the worker.
        """
        try:
            async with asyncio.timeout(_RESTORE_SECONDS):
                if await self._saved.is_intact(entry):
                    with self._linked(slot, entry.name) as filename:
                        await self._api.restore_slot(slot, filename)
                    return True
            self._saved.discard(entry.name)
        except (Declined, TimeoutError, OSError):
            # The engine had no room for it, or the disk is slow or failing. The file may do another time.
            pass
        except Broken:
            self._saved.discard(entry.name)
        log.warning("%s could not restore a saved conversation, and reads it afresh", self.worker_name)
        return False

    async def erase(self, slot: int) -> None:
        with suppress(Broken, TimeoutError):
            async with asyncio.timeout(_ERASE_SECONDS):
                await self._api.erase_slot(slot)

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
