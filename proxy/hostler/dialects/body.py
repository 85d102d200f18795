"""Reads a request's body as a JSON object, within the limit on nesting."""

from itertools import accumulate
from typing import TypeVar

import msgspec

from hostler_backends.protocol.chunks import UNREADABLE, Members, read_members

from ..errors import bad_request

MAX_DEPTH = 256  # Engines parse, copy and render JSON by recursion.

_Shape = TypeVar("_Shape")
_NULL = msgspec.Raw(b"null")
_ALL_BUT_BRACKETS_AND_QUOTES = bytes(set(range(256)) - set(b'[]{}"'))
_BRACKETS_TO_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, these are +1 and -1.


def read_object(body: bytes) -> Members:
    """Splits a body into its top-level members, whose values stay undecoded."""
    if _is_too_deep(body):
        raise bad_request(f"The body is nested over {MAX_DEPTH} levels deep. Flatten it.")
    try:
        if not body.isascii():
            # This only checks the text. An undecoded field would otherwise carry bad UTF-8 to the worker.
            body.decode()
        return read_members(body, infinities=False)
    except UNREADABLE as error:
        raise bad_request(f"The body must be a JSON object in UTF-8: {error}.") from None


def read_as(body: bytes, kind: type[_Shape]) -> _Shape:
    """Decodes a body as a struct. A null at the top level means "not set", and unknown fields are ignored."""
    members = {name: value for name, value in read_object(body).items() if value != _NULL}
    try:
        return msgspec.json.decode(msgspec.json.encode(members), type=kind)
    except UNREADABLE as error:
        raise bad_request(f"The request is not valid: {str(error).replace('`$.', '`')}.") from None


def _is_too_deep(body: bytes) -> bool:
    """Measures the nesting with operations on whole byte strings, because a loop in Python would be far too slow."""
    if _count_up_to_limit(body, b"[") + _count_up_to_limit(body, b"{") <= MAX_DEPTH:
        return False
    # Once the escapes are gone, every quote opens or closes a string.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    steps_and_quotes = unescaped.translate(_BRACKETS_TO_STEPS, _ALL_BUT_BRACKETS_AND_QUOTES)
    # Most strings hold no bracket, and removing those first keeps the list of pieces short.
    pieces = steps_and_quotes.replace(b'""', b"").split(b'"')
    steps_outside_strings = b"".join(pieces[::2])
    depths = accumulate(memoryview(steps_outside_strings).cast("b"))
    return max(depths, default=0) > MAX_DEPTH


def _count_up_to_limit(body: bytes, bracket: bytes) -> int:
    """Counts a bracket, and stops just past MAX_DEPTH. On a long body this is many times faster than `count`."""
    return len(body) - len(body.replace(bracket, b"", MAX_DEPTH + 1))
