"""The markers with which a model sets its reasoning and its tool calls apart, and a splitter for any markers."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

NORMAL, REASONING, TOOL = "normal", "reasoning", "tool"  # the parts of a reply, under mlx-lm's names

Edges = Mapping[str, Sequence[tuple[str, str]]]
"""For each part, the markers that end it, and the part that follows each."""


def parse_json_call(text: str, tools: Any) -> Any:
    return json.loads(text)


@dataclass(frozen=True)
class Markup:
    think: tuple[str, str] | None = None
    call: tuple[str, str] | None = None  # an empty end marker is the end of the reply
    parse_call: Callable[[str, Any], Any] = parse_json_call
    further: Edges = field(default_factory=dict)  # of formats with channels
    first_part: str | None = None

    def edges(self, with_tools: bool) -> Edges:
        edges = {part: list(self.further.get(part, ())) for part in (NORMAL, REASONING, TOOL, *self.further)}
        if self.think:
            edges[NORMAL].append((self.think[0], REASONING))
            edges[REASONING].append((self.think[1], NORMAL))
        if self.call and with_tools:
            if not any(part == TOOL for ways in self.further.values() for _, part in ways):
                edges[NORMAL].append((self.call[0], TOOL))
                edges[REASONING].append((self.call[0], TOOL))
            edges[TOOL].append((self.call[1], NORMAL))
        return edges


@dataclass(frozen=True)
class Opening:
    """Where a prompt leaves the reply."""

    part: str = NORMAL
    may_think: bool = False
    begun: bool = False  # it stops in the middle of that part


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
