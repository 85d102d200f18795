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

VERSION = 3  # A cache of another version is ignored, and goes when it is the least recently used.
_MAX_FILES = 256
_KEPT_FREE = 2 * 2**30
_ABANDONED_SECONDS = 600  # An unfinished cache of this age was left by a Hostler that died.


class Entry(msgspec.Struct, frozen=True):
    """The note beside a saved cache."""

    version: int
    name: str
    fingerprint: PromptFingerprint
    prompt_tokens: int
    tokens: int
    # An opening is the first cache that was saved of a long system prompt. Later turns of its conversation don't
    # replace it, because new sessions start from it, and a later turn is larger and may not rewind so far.
    is_opening: bool = False
    checksum: int = 0  # Of the cache's file. `commit` works it out.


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

    def commit(self, entry: Entry, replaced: list[str], used: float) -> list[str]:
        """Finishes a cache that an engine has written, and returns the names of all the caches that were deleted."""
        file = self.file(entry.name)
        note = self._note(entry.name)
        try:
            entry = msgspec.structs.replace(entry, checksum=_checksum(file))
            os.utime(file, (used, used))
            note.touch(0o600)
            note.write_bytes(msgspec.json.encode(entry))
            # A power cut must find either this cache or those that it replaces.
            for path in (file, note, self.folder):
                _flush(path)
        except OSError:
            return self.remove([entry.name])
        return self.remove(replaced) + self.trim()

    def is_intact(self, name: str) -> bool:
        """Checks a cache's file against its note. One that is intact is marked as just used."""
        entry = self._read_note(name)
        with suppress(OSError):
            if entry and _checksum(self.file(name)) == entry.checksum:
                os.utime(self.file(name))
                return True
        return False

    def remove(self, names: list[str]) -> list[str]:
        """Deletes caches, and returns their names."""
        for name in names:
            for file in (self._note(name), self.file(name)):
                with suppress(OSError):
                    file.unlink()
        return names

    def trim(self) -> list[str]:
        """Deletes abandoned caches and the least recently used ones over the limits, and returns their names."""
        if not self.limit:
            # Turning saved caches off deletes nothing.
            return []
        names = []
        finished = []
        for file, status in self.files():
            # One that is being written doesn't count until its commit, which says how recently it was used.
            if os.path.exists(self._note(file.stem)):  # noqa: PTH110 - Path's can raise
                finished.append((file, status))
            elif time.time() - status.st_ctime > _ABANDONED_SECONDS:
                names.append(file.stem)
        excess_bytes = sum(status.st_size for _, status in finished) - self.limit
        excess_files = len(finished) - _MAX_FILES
        for file, status in finished:
            if excess_bytes > 0 or excess_files > 0:
                names.append(file.stem)
                excess_bytes -= status.st_size
                excess_files -= 1
        return self.remove(names)

    def _note(self, name: str) -> Path:
        return self.folder / f"{name}.json"

    def _read_note(self, name: str) -> Entry | None:
        try:
            entry = msgspec.json.decode(self._note(name).read_bytes(), type=Entry)
        except (OSError, msgspec.DecodeError):
            return None
        return entry if entry.version == VERSION and entry.name == name else None


def key_of(name: str) -> str:
    """Returns the cache key that a saved cache's name begins with."""
    return name.partition("-")[0]


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as opened:
        while data := opened.read(2**20):
            checksum = crc32(data, checksum)
    return checksum
