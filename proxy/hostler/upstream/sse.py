"""Parses server-sent events, whichever line endings they use and wherever the network splits them."""

from codecs import BOM_UTF8

from .connection import Broken

MAX_EVENT_BYTES = 16 * 2**20

Event = tuple[bytes, bytes]
"""An event's name, which is usually empty, and its data."""


class EventParser:
    """An incremental parser for one stream."""

    def __init__(self) -> None:
        self._partial_line = bytearray()  # The start of a line whose end has not arrived.
        self._after_cr = False  # The last byte was a CR, so an LF that comes next belongs to the same line ending.
        self._at_first_line = True  # The first line may begin with a byte order mark.
        # These describe the event that is being read.
        self._name = b""
        self._data_lines: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> list[Event]:
        """Takes the stream's next bytes, and returns the events that they complete."""
        events = []
        for line in self._complete_lines(data):
            if not line:
                # A blank line ends an event.
                if self._data_lines:
                    events.append((self._name, b"\n".join(self._data_lines)))
                self._name = b""
                self._data_lines = []
                self._size = 0
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data_lines.append(value.removeprefix(b" "))
                self._size += len(line)
            elif field == b"event":
                self._name = value.removeprefix(b" ")
            elif field == b"error":
                # Older llama-servers report errors in this field, which is no part of the standard.
                events.append((field, value))
        if self._size + len(self._partial_line) > MAX_EVENT_BYTES:
            raise Broken(f"sent an event of over {MAX_EVENT_BYTES:,} bytes")
        return events

    def _complete_lines(self, data: bytes) -> list[bytes]:
        """Returns the lines that this data completes, and keeps the rest. A line ends with LF, CR or both."""
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        lines = data.splitlines()
        unfinished = b""
        if lines and data[-1] not in b"\r\n":
            unfinished = lines.pop()
        if lines and self._partial_line:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
        if lines and self._at_first_line:
            lines[0] = lines[0].removeprefix(BOM_UTF8)
            self._at_first_line = False
        self._partial_line += unfinished
        return lines
