"""The file of pairings, which only its owner can read. The commands and the running Hostler both change it."""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from ..state import state_folder

FORMAT_VERSION = 1


class PairingError(Exception):
    """The message names the cause and the fix."""


class Invitation(Struct):
    """A token that this machine has printed. It is kept for a while after it is spent, to say why it is refused."""

    secret_hash: str
    expires_at: float  # As Unix time.
    is_used: bool = False


class Guest(Struct):
    """A machine that may use this one's models."""

    name: str
    key_hash: str
    paired_at: float


class Host(Struct):
    """A machine whose models this one may use."""

    name: str
    addresses: list[str]  # The one that answered last comes first.
    port: int
    fingerprint: str  # The SHA-256 of its certificate.
    key: str
    paired_at: float


class Pairings(Struct):
    version: int = FORMAT_VERSION
    invitations: list[Invitation] = []
    guests: list[Guest] = []
    hosts: list[Host] = []

    @property
    def expects_guests(self) -> bool:
        """Whether anybody could use a port that is open to the network."""
        return bool(self.guests) or any(not each.is_used and each.expires_at > time.time() for each in self.invitations)


class _Versioned(Struct):
    version: int


def folder() -> Path:
    return state_folder() / "pairing"


def digest(secret: str) -> str:
    """Returns what a host stores in the place of a secret or a key. Those are random, so they need no slow hash."""
    return hashlib.sha256(secret.encode()).hexdigest()


def read_pairings() -> Pairings:
    file = folder() / "pairings.json"
    try:
        content = file.read_bytes()
        if msgspec.json.decode(content, type=_Versioned).version > FORMAT_VERSION:
            raise PairingError(f"{file} is from a newer Hostler. Upgrade this one.")
        return msgspec.json.decode(content, type=Pairings)
    except FileNotFoundError:
        return Pairings()
    except OSError as error:
        raise PairingError(f"{file} can't be read: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise PairingError(f"{file} is damaged. Delete it, and pair the machines again.") from None


@contextmanager
def changing_pairings() -> Iterator[Pairings]:
    """Yields the pairings under a lock, and stores them as they are when the block ends."""
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with (folder() / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            pairings = read_pairings()
            yield pairings
            write_privately(folder() / "pairings.json", msgspec.json.format(msgspec.json.encode(pairings)))
    except OSError as error:
        raise PairingError(f"The pairings can't be stored in {folder()}: {error.strerror}.") from None


def write_privately(file: Path, content: bytes) -> None:
    """Replaces a file in one step, so that neither a reader nor a power cut meets half of it."""
    temporary = file.with_suffix(".new")
    temporary.touch(mode=0o600)
    with temporary.open("wb") as opened:
        opened.write(content)
        opened.flush()
        os.fsync(opened.fileno())
    temporary.replace(file)
