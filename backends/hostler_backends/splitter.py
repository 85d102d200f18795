"""Finds markers, such as stop strings, in text that comes in pieces."""

from collections.abc import Mapping, Sequence

Edges = Mapping[str, Sequence[tuple[str, str]]]
"""For each part of a text, the markers that end it, and the part that follows each."""


class Splitter:
    def __init__(self, edges: Edges, part: str) -> None:
        self.part = part
        self.held = ""  # what may be the start of a marker
        self._edges = edges

    def feed(self, text: str) -> list[tuple[str, str]]:
        """The text that is now certain, by part. Every piece but the last was ended by a marker."""
        pieces, text = [], self.held + text
        while True:
            ways = [(marker, part) for marker, part in self._edges.get(self.part, ()) if marker]
            found = [(at, -len(marker), part) for marker, part in ways if (at := text.find(marker)) >= 0]
            if not found:
                break
            at, length, part = min(found)
            pieces.append((self.part, text[:at]))
            self.part, text = part, text[at - length :]
        starts = (at for at in range(len(text)) if any(marker.startswith(text[at:]) for marker, _ in ways))
        certain = next(starts, len(text))
        self.held = text[certain:]
        return [*pieces, (self.part, text[:certain])]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held


class Stops(Splitter):
    """The part after a stop string is named for it."""

    def __init__(self, stops: Sequence[str]) -> None:
        super().__init__({"": [(stop, stop) for stop in stops]}, "")

    @property
    def met(self) -> str | None:
        return self.part or None

    def before(self, text: str) -> str:
        """Of the text that is now certain, what comes before any stop string."""
        return "" if self.met else self.feed(text)[0][1]
