"""Reloads the config on SIGHUP, and when its file changes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from hostler_backends.models.info import ModelError

from .. import descriptors
from ..config import ConfigError, Settings

log = logging.getLogger("hostler")

_POLL_SECONDS = 0.4


class Reloader:
    """Watches the config file, and hands each new version's settings to the server.

    It polls the file's bytes, which works however they were saved: in place, by a rename, or behind a symlink. Create
    it before the config is first loaded, so that no change can fall between the two.
    """

    load: Callable[[], Settings]
    """Loads and checks the settings. It must be set before `run` is called."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.problem: str | None = None  # why the file's current content was not adopted
        self._requested = asyncio.Event()
        self._is_postponed = False  # A requested reload waits for a free descriptor.
        self._last_tried = self._read()

    def ask(self) -> None:
        """Requests a reload now, whether or not the file has changed."""
        self._requested.set()

    async def run(self, adopt: Callable[[Settings], Awaitable[None]], redact: Callable[[str], str]) -> None:
        """Watches the file until it is cancelled, and calls `adopt` with the settings of each reload.

        `redact` hides the keys that are in use, which a mistake in the file may have put where an error quotes them.
        """
        self._redact = redact
        previous = self._last_tried
        while True:
            requested = await self._wait_for_next_poll()
            content = await asyncio.to_thread(self._read)
            if descriptors.are_exhausted():
                # The file can't be read now, and would pass for a missing one.
                self._is_postponed = self._is_postponed or requested
                continue
            requested = requested or self._is_postponed
            self._is_postponed = False
            # A save may be half done, so a change counts only once two polls in a row have read the same bytes.
            has_changed = content != self._last_tried and content == previous
            previous = content
            if requested or has_changed:
                self._last_tried = content
                await self._reload(adopt, content, requested)

    async def _wait_for_next_poll(self) -> bool:
        """Waits for the polling interval, or less if a reload is requested. Returns whether one was."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                await self._requested.wait()
        requested = self._requested.is_set()
        self._requested.clear()
        return requested

    async def _reload(self, adopt: Callable[[Settings], Awaitable[None]], content: bytes, requested: bool) -> None:
        """Loads and adopts the settings. If that fails, the old ones stay and `problem` says why."""
        try:
            self._check_not_empty(content, requested)
            settings = await asyncio.to_thread(self.load)
            await adopt(settings)
        except (ConfigError, ModelError) as error:
            self.problem = self._redact(str(error))
            log.error("the config was not reloaded, and the old one stays: %s", self.problem)
        except Exception:
            self.problem = "Hostler hit a bug; its log has more."
            log.exception("the config was not reloaded")
        else:
            self.problem = None
            log.info("the config was reloaded")

    def _check_not_empty(self, content: bytes, requested: bool) -> None:
        """Refuses an empty config, which would drop every API key, unless it exists and a reload was requested."""
        if content.strip():
            return
        if requested and self.file.is_file():
            return
        raise ConfigError(f"{self.file}: is empty, missing or unreadable. To use an empty one, send SIGHUP.")

    def _read(self) -> bytes:
        """Returns the file's bytes, or none if it can't be read. A pipe is left alone, as it can be read only once."""
        with suppress(OSError):
            if self.file.is_file():
                return self.file.read_bytes()
        return b""
