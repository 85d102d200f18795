"""Reads a request's body as a JSON object, within the limit on nesting."""

from itertools import accumulate
from typing import TypeVar

import msgspec

from hostler_backends.engines.phrasing import without_nulls

from ..errors import bad_request
from ..upstream.chunks import UNREADABLE, Members, read_members

MAX_DEPTH = 256  # engines parse, copy and render JSON by recursion

_Shape = TypeVar("_Shape")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def read_object(body: bytes) -> Members:
    if _too_deep(body):
        raise bad_request(f"The body is nested over {MAX_DEPTH} levels deep. Flatten it.")
    try:
        if not body.isascii():
            body.decode()  # an undecoded field would carry bad UTF-8 to the worker
        return read_members(body, infinities=False)
    except UNREADABLE as error:
        raise bad_request(f"The body must be a JSON object in UTF-8: {error}.") from None


def _too_deep(body: bytes) -> bool:
    if body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return False
    structure = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE)
    outside_strings = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    return max(accumulate(memoryview(outside_strings).cast("b")), default=0) > MAX_DEPTH


def read_as(body: bytes, kind: type[_Shape]) -> _Shape:
    """A null at the top level means "not set", and unknown fields are ignored."""
    members = without_nulls(read_object(body))
    try:
        return msgspec.json.decode(msgspec.json.encode(members), type=kind)
    except UNREADABLE as error:
        raise bad_request(f"The request is not valid: {str(error).replace('`$.', '`')}.") from None
