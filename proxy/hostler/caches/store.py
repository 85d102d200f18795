"""Saved KV caches on the disk. Any method may block, and none raises for a file that is gone or damaged."""

import os
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path
from zlib import crc32

import msgspec

from hostler_backends.models.source import cache_home

from .trail import Trail

_VERSION = 1
_MAX_FILES = 256
_KEPT_FREE = 2 * 2**30
_ABANDONED_SECONDS = 600


class Entry(msgspec.Struct, frozen=True):
    """The note beside a cache. It is written last, so a cache without one is unfinished."""

    version: int
    name: str
    trail: Trail
    tokens: int
    checksum: int


class Store:
    def __init__(self, limit: int = 0) -> None:
        self.folder = cache_home() / "hostler" / "caches"
        self.limit = limit

    def file(self, name: str) -> Path:
        return self.folder / f"{name}.kv"

    def files(self) -> list[tuple[Path, os.stat_result]]:
        """Least recently used first."""
        found = []
        with suppress(OSError):
            for file in self.folder.glob("*.kv"):
                with suppress(OSError):
                    found.append((file, file.stat()))
        return sorted(found, key=lambda each: each[1].st_mtime_ns)

    def entries(self, key: str) -> list[Entry]:
        found = []
        for file, _ in self.files():
            if file.name.startswith(f"{key}-"):
                with suppress(OSError, msgspec.DecodeError):
                    entry = msgspec.json.decode(file.with_suffix(".json").read_bytes(), type=Entry)
                    sound = len(entry.trail.ends) == len(entry.trail.sums) and entry.name == file.stem
                    found += [entry] if entry.version == _VERSION and sound else []
        return found

    def reserve(self, key: str, size: int) -> str:
        """The name of a new, empty and private file. Raises OSError where there is no room for that many bytes."""
        if size > self.limit:
            raise OSError("it is larger than `saved_caches`")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.chmod(0o700)
        if shutil.disk_usage(self.folder).free - size < _KEPT_FREE:
            raise OSError(f"under {_KEPT_FREE >> 30} GiB of the disk would be left")
        self.file(name := f"{key}-{uuid.uuid4().hex}").touch(0o600, exist_ok=False)
        return name

    def commit(self, name: str, trail: Trail, tokens: int, used: float) -> None:
        """The checksum also covers a crash before the data reached the disk, so nothing waits for an fsync."""
        note = self.file(name).with_suffix(".json")
        for earlier in self.entries(name.partition("-")[0]):
            if trail.follows(earlier.trail):
                self.remove(earlier.name)
        try:
            entry = Entry(_VERSION, name, trail, tokens, _checksum(self.file(name)))
            os.utime(self.file(name), (used, used))
            note.touch(0o600)
            note.write_bytes(msgspec.json.encode(entry))
        except OSError:
            self.remove(name)
        self.trim()

    def is_sound(self, entry: Entry) -> bool:
        """Asking counts as a use."""
        with suppress(OSError):
            if _checksum(self.file(entry.name)) == entry.checksum:
                os.utime(self.file(entry.name))
                return True
        return False

    def remove(self, name: str) -> None:
        for file in (self.file(name).with_suffix(".json"), self.file(name)):
            with suppress(OSError):
                file.unlink()

    def trim(self) -> None:
        files = self.files() if self.limit else []  # turning them off deletes nothing
        excess, surplus = sum(stat.st_size for _, stat in files) - self.limit, len(files) - _MAX_FILES
        for file, stat in files:
            noted = os.path.exists(file.with_suffix(".json"))  # noqa: PTH110 - Path's can raise
            abandoned = not noted and time.time() - stat.st_ctime > _ABANDONED_SECONDS
            if excess > 0 or surplus > 0 or abandoned:
                self.remove(file.stem)
                excess, surplus = excess - stat.st_size, surplus - 1


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as opened:
        while data := opened.read(2**20):
            checksum = crc32(data, checksum)
    return checksum
