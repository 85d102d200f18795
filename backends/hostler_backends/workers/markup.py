"""The markers with which a model sets its reasoning and its tool calls apart from its answer.

A reply is read by a state machine (see parts.py). Most models enclose things in pairs of markers:

    <think> REASONING </think> NORMAL <tool_call> TOOL </tool_call>

Others, such as gpt-oss, write a series of messages, each with a header that names its channel. Such a format brings
transitions of its own, and states of its own whose text the client never sees.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from ..call_formats import CallFormat, call_format_of
from ..splitter import Transitions
from .call_syntax import CALL_SYNTAX, CallSyntax

# The states that a reply can be in. The first three have mlx-lm's names, so that its transitions can be used.
NORMAL = "normal"
REASONING = "reasoning"
TOOL = "tool"
ENDED = "ended"


class Reasoning(NamedTuple):
    """The markers around a model's reasoning, and the white space that the model writes with them."""

    start: str
    end: str
    after_start: str = "\n"
    before_end: str = "\n"
    after_end: str = "\n\n"
    may_recur: bool = False  # otherwise `start` is ordinary text once the answer has begun


class Headers(NamedTuple):
    """What a format with channels writes before a part of the reply. A prompt ends with `message`."""

    message: str = ""  # begins each part after the first
    answer: str = ""
    call: str = ""  # before the marker that starts a call


@dataclass(frozen=True)
class Markup:
    """How one model marks up its replies."""

    reasoning: Reasoning | None = None
    calls: CallSyntax | None = None

    # Only a format with channels has these.
    channel_transitions: Transitions = field(default_factory=dict)
    initial_state: str = NORMAL
    headers: Headers = Headers()  # noqa: RUF009 - a tuple

    @property
    def can_be_steered(self) -> bool:
        """Whether a reply can be continued or constrained. With channels, that takes knowing their headers."""
        return not self.channel_transitions or bool(self.headers.answer)

    @property
    def has_tool_channel(self) -> bool:
        """Whether the channels say where a tool call begins."""
        all_exits = chain.from_iterable(self.channel_transitions.values())
        return any(next_state == TOOL for _, next_state in all_exits)

    @property
    def markers(self) -> list[str]:
        """Every text that means something in a reply. One may be made of several tokens."""
        all_exits = chain.from_iterable(self.transitions(with_tools=True).values())
        markers = [marker for marker, _ in all_exits]
        if self.reasoning:
            markers.append(self.reasoning.start)
        return [*markers, *self.calls.markers] if self.calls else markers

    def transitions(self, with_tools: bool) -> Transitions:
        """The state machine that reads a reply, up to the start of a call. Without tools, a call is ordinary text."""
        transitions: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for state, exits in self.channel_transitions.items():
            transitions[state] = [(marker, to) for marker, to in exits if with_tools or to != TOOL]
        if self.reasoning and not self.headers.answer:
            transitions[NORMAL].append((self.reasoning.start, REASONING))
            transitions[REASONING].append((self.reasoning.end, NORMAL))
        if not self.calls:
            return transitions

        transitions[NORMAL] += [(marker, NORMAL) for marker in self.calls.dropped]
        for state in {NORMAL, self.initial_state}:
            transitions[state] += [(marker, ENDED) for marker in self.calls.stops]
        if with_tools and not self.has_tool_channel:
            paddings = ("", "\n", "\n\n") if self.calls.is_on_new_line else ("",)
            for state in (NORMAL, REASONING):
                transitions[state] += [(padding + self.calls.start, TOOL) for padding in paddings]
        return transitions


_HEADER = "header"

# gpt-oss's format. Each message looks like `<|start|>assistant<|channel|>analysis<|message|>TEXT<|end|>`.
_HARMONY = Markup(
    reasoning=Reasoning("<|channel|>analysis<|message|>", "<|end|>", "", "", ""),
    channel_transitions={
        _HEADER: [("analysis<|message|>", REASONING), ("<|message|>", NORMAL)],
        REASONING: [("<|end|>", _HEADER)],
        NORMAL: [("<|end|>", _HEADER)],
    },
    initial_state=_HEADER,
    headers=Headers("<|start|>assistant", answer="<|channel|>final<|message|>", call="<|channel|>commentary "),
)

MISTRAL_REASONING = Reasoning("[THINK]", "[/THINK]", "", "", "")
_REASONINGS = (
    Reasoning("<think>", "</think>"),
    Reasoning("<|channel>thought", "<channel|>", after_end="", may_recur=True),  # Gemma 4
    MISTRAL_REASONING,
)


def markup_of(template: str) -> Markup:
    """How a model marks up its replies, judged by the markers that its chat template mentions."""
    call_format = call_format_of(template)
    calls = CALL_SYNTAX.get(call_format) if call_format else None
    if not all(marker in template for marker in ("<|channel|>", "<|message|>", "<|end|>")):
        reasoning = next((markers for markers in _REASONINGS if markers.end in template), None)
        return Markup(reasoning, calls)

    transitions = dict(_HARMONY.channel_transitions)
    if calls and call_format is CallFormat.HARMONY:
        transitions[_HEADER] = [*transitions[_HEADER], (calls.start, TOOL)]
    return replace(_HARMONY, calls=calls, channel_transitions=transitions)


@dataclass(frozen=True)
class ReplyStart:
    """Where the end of the prompt leaves the reply. A prompt that ends with `<think>` starts it in its reasoning."""

    state: str = NORMAL
    may_reason: bool = False  # the model may still choose to begin with reasoning
    keep_leading_space: bool = False  # white space at the start is text, and not the padding after a marker
