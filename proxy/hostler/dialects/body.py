"""Reads a request's body as a JSON object, within the limits on its size and its nesting."""

from collections.abc import Iterator
from itertools import accumulate
from typing import TypeVar

import msgspec

from hostler_backends.protocol.chunks import UNREADABLE, Members, read_members

from ..errors import HostlerError, bad_request

MAX_DEPTH = 256  # Engines parse, copy and render JSON by recursion.
# Decoding is one call into C, during which nothing else runs. These keep it to a few tens of milliseconds.
MAX_TEXT_BYTES = 8 * 2**20
MAX_ITEMS = 250_000  # Strings, lists and objects.
MAX_VALUES = 1_000_000  # With numbers too, such as token ids.

_Shape = TypeVar("_Shape")
_NULL = msgspec.Raw(b"null")
_SLICE_BYTES = 128 * 2**10
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'[]{}",'))
_OPENING = b"\x01"
_BRACKETS_TO_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, these are +1 and -1.


def read_object(body: bytes) -> Members:
    """Splits a body into its top-level members, whose values stay undecoded."""
    _check_limits(body)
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


def _check_limits(body: bytes) -> None:
    if len(body) <= MAX_ITEMS and _count_up_to_limit(body, b"[") + _count_up_to_limit(body, b"{") <= MAX_DEPTH:
        return
    depth = 0
    items = 0
    values = 0
    for marks, strings in _outline(body):
        steps = marks.replace(b",", b"")
        depths = list(accumulate(memoryview(steps).cast("b"), initial=depth))
        if max(depths) > MAX_DEPTH:
            raise bad_request(f"The body is nested over {MAX_DEPTH} levels deep. Flatten it.")
        depth = depths[-1]
        items += strings + steps.count(_OPENING)
        values += len(marks) - len(steps)
        if items > MAX_ITEMS or values > MAX_VALUES:
            raise _too_large(f"{MAX_ITEMS:,} strings, lists and objects, or {MAX_VALUES:,} values")
    if len(body) > MAX_TEXT_BYTES:
        raise _too_large(f"{MAX_TEXT_BYTES >> 20} MiB beside its images")


def _too_large(limit: str) -> HostlerError:
    return HostlerError(413, "request_too_large", f"The body has over {limit}. Send less at a time.")


def _outline(body: bytes) -> Iterator[tuple[bytes, int]]:
    """Yields, for each slice of a body, the brackets and commas outside its strings, and how many strings end in it.

    It uses operations on whole byte strings, because a loop in Python would be far too slow.
    """
    is_in_string = False
    open_escape = b""
    for start in range(0, min(len(body), MAX_TEXT_BYTES), _SLICE_BYTES):
        # Once the escapes are gone, every quote opens or closes a string.
        text = (open_escape + body[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.translate(_BRACKETS_TO_STEPS, _ALL_BUT_MARKS).split(b'"')
        outside = pieces[1::2] if is_in_string else pieces[::2]
        yield b"".join(outside), len(outside) if is_in_string else len(outside) - 1
        if len(pieces) % 2 == 0:
            is_in_string = not is_in_string


def _count_up_to_limit(body: bytes, bracket: bytes) -> int:
    """Counts a bracket, and stops just past MAX_DEPTH. On a long body this is many times faster than `count`."""
    return len(body) - len(body.replace(bracket, b"", MAX_DEPTH + 1))
