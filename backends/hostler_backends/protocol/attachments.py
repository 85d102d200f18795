"""Takes images and other base64 media out of a request's body, and puts them back as it goes to a worker.

Media are most of a large body, and Hostler never looks inside them. Decoding and encoding 64 MiB would stop every
stream for half a second each time, and hold it in memory several times over. So all but the first few bytes of each
are replaced by a short marker, which has the checksum and the length of what it stands for.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

_LEAST_BYTES = 16 * 2**10
_SLICE_BYTES = 256 * 2**10  # Checking this much holds Python's lock for under a millisecond.
_BASE64 = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/=-_"
# Some JSON encoders escape /, + or =, and some base64 encoders break lines. A string with another escape is text.
_OTHER_ESCAPE = re.compile(rb"\\(?![/nr]|u00(?:2[bBfF]|3[dD]))")
_LONGEST_ESCAPE = len(r"\u002b")
# A `data:` URL, or the start of a PNG, JPEG, GIF or WebP file, which is how Ollama's clients send one.
_MEDIA_START = re.compile(rb"data:[\w/\\+.;=-]{0,100};base64,|iVBOR|\\?/9j\\?/|R0lG|UklG")
_DATA_KEY = re.compile(rb'"data"\s*:\s*"\Z')
_KEPT_START = re.compile(rb"(?:[^\\]|\\[/nr]|\\u....){32}")
_MARKER_PATTERN = "HostlerMedia[0-9a-f]{8}([0-9a-f]{8})"
_MARKER = re.compile(_MARKER_PATTERN.encode())
_MARKER_IN_TEXT = re.compile(_MARKER_PATTERN)

Parts = Sequence[bytes | memoryview]
"""A body as pieces that are sent one after another."""


class Attachment(NamedTuple):
    marker: bytes
    content: memoryview  # What the marker stands for, still in the client's body.


def detach(body: bytes) -> tuple[bytes, list[Attachment]]:
    """Returns a JSON body with markers in the place of its long media, and those media."""
    whole = memoryview(body)
    kept: list[bytes | memoryview] = []
    attachments = []
    kept_from = 0
    # Every string that is long enough has one of these positions in it.
    position = _LEAST_BYTES // 2
    while position < len(body):
        start = body.rfind(b'"', 0, position) + 1
        end = body.find(b'"', position)
        if end < 0:
            break
        cut = _start_of_content(body, start, end)
        if cut:
            content = whole[cut:end]
            marker = b"HostlerMedia%08x%08x" % (crc32(content), len(content))
            attachments.append(Attachment(marker, content))
            kept += [whole[kept_from:cut], marker]
            kept_from = end
        position = end + _LEAST_BYTES // 2
    if not attachments:
        return body, []
    return b"".join([*kept, whole[kept_from:]]), attachments


def attach(body: bytes, attachments: Sequence[Attachment]) -> Parts:
    """Returns a body with its media back in the place of their markers."""
    if not attachments:
        return [body]
    # Each is put back once at most, or a client could multiply a large one by writing its marker many times.
    unused: defaultdict[bytes, list[memoryview]] = defaultdict(list)
    for marker, content in reversed(attachments):
        unused[marker].append(content)
    parts: list[bytes | memoryview] = []
    position = 0
    for found in _MARKER.finditer(body):
        if unused[found[0]]:
            parts += [body[position : found.start()], unused[found[0]].pop()]
            position = found.end()
    return [*parts, body[position:]]


def full_length(text: str) -> int:
    """Returns the length that a text has once any media in it are back."""
    return len(text) + sum(int(length, 16) for length in _MARKER_IN_TEXT.findall(text))


def _start_of_content(body: bytes, start: int, end: int) -> int | None:
    """Returns where to cut the string between these positions, or None if it is not long media."""
    if end - start < _LEAST_BYTES:
        return None
    prefix = _MEDIA_START.match(body, start, end)
    # A tool's argument may be called `data` too, and have a word on each line.
    if not prefix and (not _DATA_KEY.search(body, max(start - 32, 0), start) or _has_line_break(body, start, end)):
        return None
    start = prefix.end() if prefix else start
    for position in range(start, end, _SLICE_BYTES):
        others = body[position : min(position + _SLICE_BYTES, end)].translate(None, _BASE64)
        if others and (others.strip(b"\\") or _has_other_escape(body, position, end)):
            return None
    kept = _KEPT_START.match(body, start, end)
    return kept.end() if kept else None


def _has_other_escape(body: bytes, position: int, end: int) -> bool:
    """Says whether an escape that base64 never needs begins in the slice at this position."""
    found = _OTHER_ESCAPE.search(body, position, min(position + _SLICE_BYTES + _LONGEST_ESCAPE, end))
    return found is not None and found.start() < position + _SLICE_BYTES


def _has_line_break(body: bytes, start: int, end: int) -> bool:
    slices = range(start, end, _SLICE_BYTES)
    return any(body.find(rb"\n", position, min(position + _SLICE_BYTES + 1, end)) >= 0 for position in slices)
