"""Moves one worker's conversations to the disk and back. Whatever goes wrong costs only a cold prefill."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from hostler_backends.engines.engine import Engine

from ..upstream.activity import BYTES_PER_TOKEN, OpenRequest
from ..upstream.connection import Broken, Declined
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

_commits: dict[asyncio.Task[None], str] = {}  # by key. They outlast their workers, so that a swap needn't wait


async def settle(key: str | None = None) -> None:
    if pending := [task for task, own in _commits.items() if key in (None, own)]:
        await asyncio.wait(pending, timeout=_RESTORE_SECONDS)


class Saver:
    """The worker sees a cache only through a link in its own folder, `scratch`."""

    def __init__(self, store: Store, engine: Engine, upstream: Upstream, slots: Slots, scratch: Path, key: str) -> None:
        self._store, self._engine, self._upstream, self._slots = store, engine, upstream, slots
        self._scratch, self._key = scratch, key

    async def warm(self, slot: Slot, trail: Trail) -> None:
        """Gives the slot the longest prefix of this prompt that is on the disk, or in an idle slot."""
        if not self._saves:
            return
        errand = OpenRequest(False, awaited=False)  # so that the time is no silence
        self._upstream.activity.open_requests.add(errand)
        try:
            continues = trail.follows(slot.trail)
            entry = None if continues else await self._best_entry(slot, trail)
            known = entry or (slot if continues else Slot(0))
            await self._make_room(slot, known.tokens + max(trail.size - known.trail.size, 0) * self._tokens_a_byte)
            if entry:
                await self._restore(slot, entry)
        finally:
            self._upstream.activity.open_requests.remove(errand)

    async def save(self, slots: list[Slot]) -> None:
        try:
            async with asyncio.timeout(_SAVE_SECONDS):
                for slot in sorted(slots if self._saves else (), key=lambda slot: -slot.used):
                    if slot.unsaved and not slot.busy and slot.tokens >= _FEWEST_TOKENS:
                        await self._save(slot)
        except TimeoutError:
            log.warning("%s could not save all its conversations in %d s", self._upstream.name, _SAVE_SECONDS)

    @property
    def _saves(self) -> bool:
        return self._store.limit > 0 and self._engine.cache_layout(1).can_save

    @property
    def _tokens_a_byte(self) -> float:
        counted = [slot for slot in self._slots.idle if slot.tokens and slot.trail.size]
        return (
            sum(slot.tokens for slot in counted) / sum(slot.trail.size for slot in counted)
            if counted
            else 1 / BYTES_PER_TOKEN
        )

    async def _best_entry(self, slot: Slot, trail: Trail) -> Entry | None:
        has = self._slots.shared(trail) if self._engine.cache_layout(1).shares_prefixes else trail.shared(slot.trail)
        donor = max(self._slots.idle, key=lambda each: trail.shared(each.trail), default=slot)
        if trail.shared(donor.trail) - has >= _LEAST_GAIN_BY_COPY:
            await self.save([donor])
        await settle(self._key)
        entries = await asyncio.to_thread(self._store.entries, self._key)
        # A huge file is not worth reading for the sake of its first few tokens.
        useful = [each for each in entries if trail.shared(each.trail) - has >= max(_LEAST_GAIN, each.trail.size / 20)]
        return max(useful, key=lambda each: (trail.shared(each.trail), -each.trail.size), default=None)

    async def _make_room(self, slot: Slot, tokens: float) -> None:
        """In its one pool, llama-server would drop an idle slot unsaved for a prompt, and refuse a restore."""
        for other in (
            () if self._engine.cache_layout(1).shares_prefixes else sorted(self._slots.idle, key=lambda each: each.used)
        ):
            if tokens + sum(each.tokens for each in self._slots.all if each is not slot) <= self._engine.context:
                return
            await self.save([other])
            if other.tokens and not other.busy:
                other.trail, other.tokens, other.unsaved = Trail(), 0, False
                with suppress(Broken, TimeoutError):
                    async with asyncio.timeout(_SAVE_SECONDS):
                        await self._upstream.client.ask(f"/slots/{other.number}?action=erase", {})

    async def _save(self, slot: Slot) -> None:
        slot.busy, slot.unsaved, name, kept = True, False, None, False
        try:
            name = await asyncio.to_thread(self._store.reserve, self._key, self._engine.saved_bytes(slot.tokens))
            kept = bool((await self._ask(slot, "save", name)).get("n_saved"))  # it may have dropped it for room
        except (OSError, Broken) as error:
            log.warning("%s could not save a conversation: %s", self._upstream.name, error)
        finally:
            slot.busy = False
            if name:
                used = time.time() - (time.monotonic() - slot.used)
                commit = partial(self._store.commit, name, slot.trail, slot.tokens, used)
                task = asyncio.create_task(asyncio.to_thread(commit if kept else partial(self._store.remove, name)))
                _commits[task] = self._key
                task.add_done_callback(_commits.pop)

    async def _restore(self, slot: Slot, entry: Entry) -> None:
        """A file is deleted if it is damaged, or if it may be what broke the worker."""
        spoilt = True
        try:
            async with asyncio.timeout(_RESTORE_SECONDS):
                if await asyncio.to_thread(self._store.is_sound, entry):
                    await self._ask(slot, "restore", entry.name)
                    return
        except (Declined, OSError):  # which covers the timeout
            spoilt = False
        except Broken:
            pass
        log.warning("%s could not restore a saved conversation, and reads it afresh", self._upstream.name)
        if spoilt:
            await asyncio.to_thread(self._store.remove, entry.name)

    async def _ask(self, slot: Slot, action: str, name: str) -> dict[str, object]:
        link = self._scratch / f"{slot.number}-{name}.safetensors"  # mlx-lm goes by the suffix
        link.symlink_to(self._store.file(name))
        try:
            return await self._upstream.client.ask(f"/slots/{slot.number}?action={action}", {"filename": link.name})
        finally:
            link.unlink(missing_ok=True)
