"""Tokens: how a host makes one, what is in it, and how it is exchanged for a key."""

import base64
import hmac
import re
import secrets
import time
from collections.abc import Collection
from typing import Annotated
from zlib import crc32

import msgspec
from msgspec import Meta, Struct

from hostler_backends.models.info import Format
from hostler_backends.models.names import QUANTIZATION

from ..variants import LOCAL
from .store import Guest, Invitation, PairingError, Pairings, digest

LIFETIME_SECONDS = 15 * 60

_PREFIX = "hostler1_"
_REMEMBERED_SECONDS = 24 * 3600
_CHECKSUM_BYTES = 4
_LONGEST_NAME = 40
_RESERVED_NAMES = {LOCAL, "latest", *Format}  # A machine's name is a selector too, and must not be one of the others.
_ASK_AGAIN = "Run `hostler pair` on the other machine for a new one."


class Token(Struct, frozen=True, array_like=True):
    name: str
    addresses: list[str]
    port: Annotated[int, Meta(gt=0, lt=2**16)]
    fingerprint: bytes
    secret: str
    expires_at: int

    def __str__(self) -> str:
        content = msgspec.msgpack.encode(self)
        checked = content + crc32(content).to_bytes(_CHECKSUM_BYTES)
        return _PREFIX + base64.urlsafe_b64encode(checked).decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> "Token":
        """Reads a token as it was pasted. A terminal or a chat may have broken it over several lines."""
        text = "".join(text.split())
        if not text.startswith(_PREFIX):
            raise PairingError(f"That is no token. One begins with {_PREFIX}, and `hostler pair` prints it.")
        try:
            checked = base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "==")
            content = checked[:-_CHECKSUM_BYTES]
            if crc32(content).to_bytes(_CHECKSUM_BYTES) == checked[-_CHECKSUM_BYTES:]:
                return msgspec.msgpack.decode(content, type=cls)
        except ValueError:
            pass
        raise PairingError("The token is cut short or mistyped. Copy the whole line that `hostler pair` printed.")


def invite(pairings: Pairings) -> tuple[str, int]:
    """Adds an invitation, and returns its secret and when it expires."""
    now = time.time()
    secret = secrets.token_urlsafe(16)
    expires_at = int(now + LIFETIME_SECONDS)
    recent = [each for each in pairings.invitations if each.expires_at > now - _REMEMBERED_SECONDS]
    pairings.invitations = [*recent, Invitation(digest(secret), expires_at)]
    return secret, expires_at


def invitation_for(pairings: Pairings, secret: str) -> Invitation:
    """Returns the open invitation that has this secret, or raises the reason that there is none."""
    found = next((each for each in pairings.invitations if hmac.compare_digest(each.secret_hash, digest(secret))), None)
    if found is None:
        raise PairingError(f"The token is not one that the other machine has printed. {_ASK_AGAIN}")
    if found.is_used:
        raise PairingError(f"The token has been used already. {_ASK_AGAIN}")
    if found.expires_at <= time.time():
        raise expired()
    return found


def expired() -> PairingError:
    return PairingError(f"The token has expired, as it does after {LIFETIME_SECONDS // 60} minutes. {_ASK_AGAIN}")


def redeem(pairings: Pairings, secret: str, guest_name: str, earlier_key: str) -> tuple[str, str]:
    """Spends an invitation, and returns the new guest's name and key. A guest that pairs again loses its old key."""
    invitation_for(pairings, secret).is_used = True
    pairings.guests = [guest for guest in pairings.guests if guest.key_hash != digest(earlier_key)]
    name = free_name(guest_name, [guest.name for guest in pairings.guests])
    key = secrets.token_urlsafe(32)
    pairings.guests.append(Guest(name, digest(key), time.time()))
    return name, key


def plain_name(name: str) -> str:
    """Returns a name with only what is safe in a selector, a header and a label."""
    return re.sub(r"[^a-z0-9_-]+", "-", name.lower())[:_LONGEST_NAME].strip("-")


def free_name(wanted: str, taken: Collection[str]) -> str:
    stem = plain_name(wanted) or "machine"
    name = stem
    number = 1
    while name in taken or name in _RESERVED_NAMES or QUANTIZATION.fullmatch(name):
        number += 1
        name = f"{stem}-{number}"
    return name
