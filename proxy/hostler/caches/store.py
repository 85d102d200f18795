"""The folder of saved KV caches.

Each cache is two files: `KEY-ID.kv`, which an engine writes, and the note `KEY-ID.json`, which says what it holds. The
note is written last, so a cache without one is unfinished. A file's modification time is when it was last used.
"""

import os
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path
from zlib import crc32

import msgspec

from hostler_backends.models.source import cache_home

from .fingerprint import PromptFingerprint

_VERSION = 2  # A cache of another version is ignored, and goes when it is the least recently used.
_MAX_FILES = 256
_KEPT_FREE = 2 * 2**30
_ABANDONED_SECONDS = 600  # An unfinished cache of this age was left by a Hostler that died.


class Entry(msgspec.Struct, frozen=True):
    """The note beside a saved cache."""

    version: int
    name: str
    fingerprint: PromptFingerprint
    tokens: int
    checksum: int  # Of the cache's file.


class Store:
    """The files of the saved caches. Any method may block, and none raises for a file that is gone or damaged."""

    def __init__(self, limit: int = 0) -> None:
        self.folder = cache_home() / "hostler" / "caches"
        self.limit = limit

    def file(self, name: str) -> Path:
        return self.folder / f"{name}.kv"

    def files(self) -> list[tuple[Path, os.stat_result]]:
        """Lists every cache's file with its status, the least recently used first."""
        found = []
        with suppress(OSError):
            for file in self.folder.glob("*.kv"):
                with suppress(OSError):
                    found.append((file, file.stat()))
        return sorted(found, key=lambda file_and_status: file_and_status[1].st_mtime_ns)

    def entries(self, key: str) -> list[Entry]:
        """Lists the finished caches of one key, the least recently used first."""
        notes = [self._read_note(file.stem) for file, _ in self.files() if key_of(file.stem) == key]
        return [note for note in notes if note]

    def reserve(self, key: str, size: int) -> str:
        """Makes an empty, private file and returns its name. It raises OSError if there is no room for `size` bytes."""
        if size > self.limit:
            raise OSError("it is larger than `saved_caches`")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.chmod(0o700)
        if shutil.disk_usage(self.folder).free - size < _KEPT_FREE:
            raise OSError(f"under {_KEPT_FREE >> 30} GiB of the disk would be left")
        name = f"{key}-{uuid.uuid4().hex}"
        self.file(name).touch(0o600, exist_ok=False)
        return name

    def commit(self, name: str, fingerprint: PromptFingerprint, tokens: int, used: float) -> None:
        """Writes the note of a cache that an engine has written, and deletes its conversation's earlier caches."""
        for earlier in self.entries(key_of(name)):
            if fingerprint.continues(earlier.fingerprint):
                self.remove(earlier.name)
        try:
            # The checksum also catches a crash before the data reached the disk, so nothing waits for an fsync.
            entry = Entry(_VERSION, name, fingerprint, tokens, _checksum(self.file(name)))
            os.utime(self.file(name), (used, used))
            self._note(name).touch(0o600)
            self._note(name).write_bytes(msgspec.json.encode(entry))
        except OSError:
            self.remove(name)
        self.trim()

    def is_intact(self, entry: Entry) -> bool:
        """Checks a cache's file against its note. One that is intact is marked as just used."""
        with suppress(OSError):
            if _checksum(self.file(entry.name)) == entry.checksum:
                os.utime(self.file(entry.name))
                return True
        return False

    def remove(self, name: str) -> None:
        for file in (self._note(name), self.file(name)):
            with suppress(OSError):
                file.unlink()

    def trim(self) -> None:
        """Deletes abandoned caches, and the least recently used ones that are over the limits."""
        if not self.limit:
            # Turning saved caches off deletes nothing.
            return
        files = self.files()
        excess_bytes = sum(status.st_size for _, status in files) - self.limit
        excess_files = len(files) - _MAX_FILES
        for file, status in files:
            is_finished = os.path.exists(self._note(file.stem))  # noqa: PTH110 - Path's can raise
            is_abandoned = not is_finished and time.time() - status.st_ctime > _ABANDONED_SECONDS
            if excess_bytes > 0 or excess_files > 0 or is_abandoned:
                self.remove(file.stem)
                excess_bytes -= status.st_size
                excess_files -= 1

    def _note(self, name: str) -> Path:
        return self.folder / f"{name}.json"

    def _read_note(self, name: str) -> Entry | None:
        try:
            entry = msgspec.json.decode(self._note(name).read_bytes(), type=Entry)
        except (OSError, msgspec.DecodeError):
            return None
        return entry if entry.version == _VERSION and entry.name == name else None


def key_of(name: str) -> str:
    """Returns the cache key that a saved cache's name begins with."""
    return name.partition("-")[0]


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as opened:
        while data := opened.read(2**20):
            checksum = crc32(data, checksum)
    return checksum
