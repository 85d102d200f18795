"""Finds stop strings in a reply, for clients that must be told which one was met. OpenAI's replies don't say."""

from collections.abc import Sequence

from ..splitter import Stops
from .chunks import Chunk, choices_of, read_counts, with_choices
from .usage import usage_of


class StopFinder:
    """Ends one reply at its first stop string, and puts that string in the choice's `stop_reason`, as vLLM does."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.has_all = False  # The reply has ended and its usage is known, so the worker can be hung up on.
        self._stops = Stops(stop_strings)
        self._unsent = ""  # Text that is known to come before any stop string.

    def read(self, chunk: Chunk) -> Chunk | None:
        """Returns what is to be passed on of the chunk. After the stop string, that is only the usage."""
        if chunk.choices and not self._stops.met:
            return self._search(chunk)
        if chunk.usage and not self.has_all:
            return with_choices(chunk, [])
        return None

    def _search(self, chunk: Chunk) -> Chunk:
        choice = choices_of(chunk)[0]
        delta = choice.get("delta") or {}
        choice["delta"] = delta
        text = delta.pop("content", None)
        self._unsent += self._stops.before(text if isinstance(text, str) else "")
        if self._stops.met:
            choice["finish_reason"] = "stop"
            choice["stop_reason"] = self._stops.met
            self._take_usage(chunk)
        elif choice.get("finish_reason"):
            self._unsent += self._stops.flush()
        if self._stops.held:
            # The text may end in the start of a stop string. Whole tokens are held back, with their counts, so that
            # a broken reply can be resumed from exactly what the client has.
            chunk.running_counts = None
        else:
            delta["content"] = self._unsent
            self._unsent = ""
        return with_choices(chunk, [choice])

    def _take_usage(self, chunk: Chunk) -> None:
        counts = read_counts(chunk.running_counts)
        if counts.prefilled:
            chunk.usage = usage_of(counts.prompt, counts.cached, counts.generated)
            self.has_all = True
