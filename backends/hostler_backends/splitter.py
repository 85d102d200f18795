"""Finds markers, such as stop strings or `</think>`, in text that arrives in pieces.

A marker may be spread over several pieces. So text that could be the start of a marker is held back until the next
pieces show whether it is one.
"""

from collections.abc import Mapping, Sequence

Transitions = Mapping[str, Sequence[tuple[str, str]]]
"""For each state, the markers that end it, each with the state that it leads to."""


class Splitter:
    """A state machine that cuts text at markers. Each state has its own markers."""

    def __init__(self, transitions: Transitions, state: str) -> None:
        self.state = state
        self.held = ""  # the end of the text so far, if it may be the start of a marker
        self._transitions: dict[str, list[tuple[str, str]]] = {}
        for name, exits in transitions.items():
            # An empty marker would match everywhere, so it is taken to match nowhere.
            self._transitions[name] = [(marker, next_state) for marker, next_state in exits if marker]

    def partition(self, text: str) -> tuple[str, str, str]:
        """Takes more text, and reads up to the first marker, which changes the state.

        It returns what can now be passed on, the marker, and the text after it, which it has not taken. The last two
        are empty if it met no marker.
        """
        text = self.flush() + text
        if found := self._first_marker(text):
            position, marker, self.state = found
            return text[:position], marker, text[position + len(marker) :]
        hold_from = self._start_of_partial_marker(text)
        self.held = text[hold_from:]
        return text[:hold_from], "", ""

    def flush(self) -> str:
        """Gives up the held text. Call it when the text has ended, so that no marker can be completed."""
        held = self.held
        self.held = ""
        return held

    def _first_marker(self, text: str) -> tuple[int, str, str] | None:
        """The position, text and next state of the earliest marker. Of those at one position, the longest wins."""
        matches = []
        for marker, next_state in self._transitions.get(self.state, ()):
            position = text.find(marker)
            if position >= 0:
                matches.append((position, -len(marker), marker, next_state))
        if not matches:
            return None
        position, _, marker, next_state = min(matches)
        return position, marker, next_state

    def _start_of_partial_marker(self, text: str) -> int:
        """The first position from which the rest of the text is the start of a marker, or else the text's length."""
        exits = self._transitions.get(self.state, ())
        for position in range(len(text)):
            rest = text[position:]
            for marker, _ in exits:
                if marker.startswith(rest):
                    return position
        return len(text)


class Stops(Splitter):
    """Cuts text off at the first of a request's stop strings.

    Its state is "" until it meets one, and from then on is that stop string.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        super().__init__({"": [(stop, stop) for stop in stops]}, "")

    @property
    def met(self) -> str | None:
        """The stop string that was met, if one was."""
        return self.state or None

    def before(self, text: str) -> str:
        """Takes more text, and returns what can now be passed on. That is nothing from a stop string onwards."""
        if self.met:
            return ""
        passed, _, _ = self.partition(text)
        return passed
