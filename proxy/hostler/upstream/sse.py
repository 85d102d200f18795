"""Server-sent events, however they are framed and wherever the bytes are cut."""

import re
from codecs import BOM_UTF8

from .connection import Broken

MAX_EVENT_BYTES = 16 * 2**20
_CR = ord("\r")

_ONE_LINERS = re.compile(rb"data: (.*+(?:\n\ndata: .*+)*+)\n\n")  # how nearly all of a stream comes

Event = tuple[bytes, bytes]
"""Its name, which is usually empty, and its data."""


class EventParser:
    def __init__(self) -> None:
        self._partial = bytearray()
        self._after_cr = False
        self._first_line = True
        self._name = b""
        self._data: list[bytes] = []
        self._size = 0
        self._between_events = True

    def feed(self, data: bytes) -> list[Event]:
        if self._between_events and _CR not in data and (one_liners := _ONE_LINERS.fullmatch(data)):
            self._first_line = False
            return [(b"", each) for each in one_liners[1].split(b"\n\ndata: ")]
        events = []
        for line in self._lines(data):
            if not line:
                if self._data:
                    events.append((self._name, b"\n".join(self._data)))
                self._name, self._data, self._size = b"", [], 0
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
                self._size += len(line)
            elif field == b"event":
                self._name = value.removeprefix(b" ")
            elif field == b"error":  # older llama-servers' own invention
                events.append((field, value))
        if self._size + len(self._partial) > MAX_EVENT_BYTES:
            raise Broken(f"sent an event of over {MAX_EVENT_BYTES:,} bytes")
        self._between_events = not (self._partial or self._data or self._name or self._after_cr)
        return events

    def _lines(self, data: bytes) -> list[bytes]:
        """The lines that this data completes. A line ends with LF, CR or both."""
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        lines = data.splitlines()
        rest = lines.pop() if lines and data[-1] not in b"\r\n" else b""
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        if lines and self._first_line:
            lines[0], self._first_line = lines[0].removeprefix(BOM_UTF8), False
        self._partial += rest
        return lines
