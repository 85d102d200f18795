"""Reads the config again on SIGHUP, and when its file changes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from hostler_backends.models.info import ModelError

from ..config import ConfigError, Settings

log = logging.getLogger("hostler")

_LOOK_SECONDS = 0.4


class Reloader:
    """It compares the file's bytes, which works however they were saved: in place, by a rename, behind a symlink."""

    load: Callable[[], Settings]

    def __init__(self, file: Path) -> None:
        """Make it before the first load, so that no change falls between the two."""
        self.file = file
        self.problem: str | None = None  # with the file as it is now
        self._asked = asyncio.Event()
        self._seen = self._read()

    def ask(self) -> None:
        self._asked.set()

    async def run(self, adopt: Callable[[Settings], Awaitable[None]]) -> None:
        last = self._seen
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    await self._asked.wait()
            asked = self._asked.is_set()
            self._asked.clear()
            previous, last = last, await asyncio.to_thread(self._read)
            if asked or (last == previous and last != self._seen):  # else a save may be half done
                self._seen = last
                await self._reload(adopt, asked)

    async def _reload(self, adopt: Callable[[Settings], Awaitable[None]], asked: bool) -> None:
        try:
            if not self._seen.strip() and not (asked and self.file.is_file()):  # it would drop every key
                raise ConfigError(f"{self.file}: is empty, missing or unreadable. To use an empty one, send SIGHUP.")
            await adopt(await asyncio.to_thread(self.load))
        except (ConfigError, ModelError) as error:
            self.problem = str(error)
            log.error("the config was not reloaded, and the old one stays: %s", error)
        except Exception:
            self.problem = "Hostler hit a bug; its log has more."
            log.exception("the config was not reloaded")
        else:
            self.problem = None
            log.info("the config was reloaded")

    def _read(self) -> bytes:
        with suppress(OSError):
            if self.file.is_file():  # a pipe can be read only once
                return self.file.read_bytes()
        return b""
