"""The markers with which a model sets its reasoning and its tool calls apart."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..splitter import Transitions

NORMAL, REASONING, TOOL = "normal", "reasoning", "tool"  # the parts of a reply, under mlx-lm's names


def parse_json_call(text: str, tools: Any) -> Any:
    return json.loads(text)


@dataclass(frozen=True)
class Markup:
    think: tuple[str, str] | None = None
    call: tuple[str, str] | None = None  # an empty end marker is the end of the reply
    parse_call: Callable[[str, Any], Any] = parse_json_call
    further: Transitions = field(default_factory=dict)  # of formats with channels
    first_part: str | None = None

    def edges(self, with_tools: bool) -> Transitions:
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


HARMONY = Markup(
    further={
        "header": [("analysis<|message|>", REASONING), ("<|message|>", NORMAL)],
        REASONING: [("<|end|>", "header")],
        NORMAL: [("<|end|>", "header")],
    },
    first_part="header",
)
"""gpt-oss's channels, which neither Python engine knows. Its tool calls are not read."""

HARMONY_MARKERS = ("<|channel|>", "<|message|>", "<|end|>")


def is_harmony(template: str) -> bool:
    return all(marker in template for marker in HARMONY_MARKERS)


@dataclass(frozen=True)
class Opening:
    """Where a prompt leaves the reply."""

    part: str = NORMAL
    may_think: bool = False
    begun: bool = False  # it stops in the middle of that part
