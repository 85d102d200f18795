"""The markers with which a model sets its reasoning and its tool calls apart from its answer.

A reply is read by a state machine (see splitter.py). Most models enclose things in pairs of markers:

    <think> REASONING </think> NORMAL <tool_call> TOOL </tool_call>

Others, such as gpt-oss, write a series of messages, each with a header that names its channel. Such a format brings
transitions of its own, and states of its own whose text the client never sees.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from ..splitter import Transitions

# The states that a reply can be in. They have mlx-lm's names, so that its tokenizers' transitions can be used.
NORMAL = "normal"
REASONING = "reasoning"
TOOL = "tool"


class Markers(NamedTuple):
    """The texts that begin and end a part of a reply."""

    start: str
    end: str


def parse_json_call(text: str, tools: Any) -> Any:
    """Parses the commonest form of tool call: a JSON object with `name` and `arguments`."""
    return json.loads(text)


@dataclass(frozen=True)
class Markup:
    """How one model marks up its replies."""

    reasoning: Markers | None = None
    tool_call: Markers | None = None  # if the end marker is empty, a call runs to the end of the reply
    parse_call: Callable[[str, Any], Any] = parse_json_call  # takes a call's text and the request's tools

    # Only a format with channels has these.
    channel_transitions: Transitions = field(default_factory=dict)
    initial_state: str | None = None

    @property
    def has_channels(self) -> bool:
        return self.initial_state is not None

    def transitions(self, with_tools: bool) -> Transitions:
        """The state machine that reads a reply. Without tools, the markers of a call are ordinary text."""
        transitions: dict[str, list[tuple[str, str]]] = {NORMAL: [], REASONING: [], TOOL: []}
        for state, exits in self.channel_transitions.items():
            transitions[state] = list(exits)
        if self.reasoning:
            transitions[NORMAL].append((self.reasoning.start, REASONING))
            transitions[REASONING].append((self.reasoning.end, NORMAL))
        if self.tool_call and with_tools:
            if not self._has_tool_channel():
                transitions[NORMAL].append((self.tool_call.start, TOOL))
                transitions[REASONING].append((self.tool_call.start, TOOL))
            transitions[TOOL].append((self.tool_call.end, NORMAL))
        return transitions

    def _has_tool_channel(self) -> bool:
        """Whether the channels already say where a tool call begins."""
        all_exits = chain.from_iterable(self.channel_transitions.values())
        return any(next_state == TOOL for _, next_state in all_exits)


_HEADER = "header"

HARMONY = Markup(
    channel_transitions={
        _HEADER: [("analysis<|message|>", REASONING), ("<|message|>", NORMAL)],
        REASONING: [("<|end|>", _HEADER)],
        NORMAL: [("<|end|>", _HEADER)],
    },
    initial_state=_HEADER,
)
"""gpt-oss's format, which neither Python engine knows. Its tool calls are not read.

Each message looks like `<|channel|>analysis<|message|>TEXT<|end|>`, and the channel `analysis` holds the reasoning.
"""

HARMONY_MARKERS = ("<|channel|>", "<|message|>", "<|end|>")


def is_harmony(template: str) -> bool:
    """Whether a chat template writes gpt-oss's format."""
    return all(marker in template for marker in HARMONY_MARKERS)


@dataclass(frozen=True)
class ReplyStart:
    """Where the end of the prompt leaves the reply. A prompt that ends with `<think>` starts it in its reasoning."""

    state: str = NORMAL
    may_reason: bool = False  # the model may still choose to begin with reasoning
    keep_leading_space: bool = False  # white space at the start is text, and not the padding after a marker
