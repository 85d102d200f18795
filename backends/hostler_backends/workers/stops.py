"""Turns tokens' bytes into text that ends before the first stop string."""

import codecs
from collections.abc import Sequence


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def feed(self, piece: bytes) -> str:
        """The text that is now certain. Half a character, or what may begin a stop string, is held back."""
        text = self._held + self._decoder.decode(piece)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held
