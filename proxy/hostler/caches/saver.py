"""Moves one worker's conversations to the disk and back. Whatever goes wrong costs only a cold prefill."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from hostler_backends.engines.engine import Engine

from ..upstream.activity import Errand
from ..upstream.connection import Broken
from ..upstream.exchange import Upstream
from .slots import Slot, Slots
from .store import Entry, Store
from .trail import Trail

log = logging.getLogger("hostler")

_SAVE_SECONDS = 5  # for all of a worker's slots, the most recently used first
_RESTORE_SECONDS = 30
_FEWEST_TOKENS = 16
_LEAST_GAIN = 48  # bytes of the prompt
_LEAST_GAIN_BY_COPY = 2048

_commits: set[asyncio.Task[None]] = set()  # they outlast their workers, so that a swap doesn't wait for them


async def settle() -> None:
    if _commits:
        await asyncio.wait(_commits)


class Saver:
    """The worker sees a cache only through a link in its own folder, `scratch`."""

    def __init__(self, store: Store, engine: Engine, upstream: Upstream, slots: Slots, scratch: Path, key: str) -> None:
        self._store, self._engine, self._upstream, self._slots = store, engine, upstream, slots
        self._scratch, self._key = scratch, key

    async def warm(self, slot: Slot, trail: Trail) -> None:
        """Gives the slot the longest prefix of this prompt that is on the disk, or in an idle slot."""
        if not self._store.limit or trail.follows(slot.trail):
            return
        has = self._slots.shared(trail) if self._engine.pools_prefixes else trail.shared(slot.trail)
        errand = Errand(False, awaited=False)  # so that the time is no silence
        self._upstream.activity.errands.add(errand)
        try:
            donor = max(
                (each for each in self._slots.all if not each.busy),
                key=lambda each: trail.shared(each.trail),
                default=slot,
            )
            if trail.shared(donor.trail) - has >= _LEAST_GAIN_BY_COPY:
                await self.save([donor])
            await settle()
            entries = await asyncio.to_thread(self._store.entries, self._key)
            # A huge file is not worth reading for the sake of its first few tokens.
            useful = [
                each for each in entries if trail.shared(each.trail) - has >= max(_LEAST_GAIN, each.trail.size / 20)
            ]
            if best := max(useful, key=lambda each: (trail.shared(each.trail), -each.trail.size), default=None):
                await self._restore(slot, best)
        finally:
            self._upstream.activity.errands.remove(errand)

    async def save(self, slots: list[Slot]) -> None:
        worthy = [slot for slot in slots if slot.unsaved and not slot.busy and slot.tokens >= _FEWEST_TOKENS]
        try:
            async with asyncio.timeout(_SAVE_SECONDS):
                for slot in sorted(worthy if self._store.limit else (), key=lambda slot: -slot.used):
                    try:
                        await self._save(slot)
                    except (OSError, Broken) as error:
                        log.warning("%s could not save a conversation: %s", self._upstream.name, error)
        except TimeoutError:
            log.warning("%s could not save all its conversations in %d s", self._upstream.name, _SAVE_SECONDS)

    async def _save(self, slot: Slot) -> None:
        trail, tokens, slot.unsaved = slot.trail, slot.tokens, False
        name = await asyncio.to_thread(self._store.reserve, self._key, self._engine.saved_bytes(tokens))
        kept = False
        try:
            kept = bool((await self._ask(slot, "save", name)).get("n_saved"))  # it may have dropped it for room
        finally:
            _commits.add(task := asyncio.create_task(asyncio.to_thread(self._commit, name, trail, tokens, kept)))
            task.add_done_callback(_commits.discard)

    def _commit(self, name: str, trail: Trail, tokens: int, kept: bool) -> None:
        if not kept:
            return self._store.remove(name)
        for earlier in self._store.entries(self._key):
            if trail.follows(earlier.trail):
                self._store.remove(earlier.name)
        self._store.commit(name, trail, tokens)
        return None

    async def _restore(self, slot: Slot, entry: Entry) -> None:
        with suppress(OSError, Broken, TimeoutError):
            async with asyncio.timeout(_RESTORE_SECONDS):
                if await asyncio.to_thread(self._store.is_sound, entry):
                    await self._ask(slot, "restore", entry.name)
                    return
        log.warning("%s could not restore a saved conversation, and reads it afresh", self._upstream.name)
        await asyncio.to_thread(self._store.remove, entry.name)

    async def _ask(self, slot: Slot, action: str, name: str) -> dict[str, object]:
        link = self._scratch / f"{slot.number}-{name}.safetensors"  # mlx-lm goes by the suffix
        link.symlink_to(self._store.file(name))
        try:
            return await self._upstream.client.ask(f"/slots/{slot.number}?action={action}", {"filename": link.name})
        finally:
            link.unlink(missing_ok=True)
