"""What one chat template accepts, where templates differ. template_probes.py finds it out, and history.py obeys it."""

from dataclasses import dataclass
from enum import StrEnum


class Shape(StrEnum):
    """Something in a history that only some templates take. Each value completes "the template doesn't take ..."."""

    SYSTEM = "a system message"
    ASSISTANT_FIRST = "a conversation that the user doesn't begin"
    REPEATED_USER = "two user messages in a row"
    EMPTY = "an empty message"
    TEXT_PARTS = "text in several parts"
    NO_REASONING = "a reply without a field for reasoning"
    REASONING_AND_TEXT = "both reasoning and text in a reply"
    CALLS = "tool calls"
    RESULTS = "the role `tool`"
    ANY_CALL_ID = "call ids other than nine letters and digits"
    SEVERAL_CALLS = "several calls in one message"
    TEXT_IN_CALL = "text in a message with calls"
    TEXT_BEFORE_CALL = "a reply just before a message with calls"
    REASONING_AND_TEXT_IN_CALL = "both reasoning and text in a message with calls"
    USER_AFTER_RESULT = "a user message just after a tool's result"


@dataclass(frozen=True)
class TemplateRules:
    """What a history must be like for one variant. By default, the template takes every shape."""

    sees_images: bool = True
    refused: frozenset[Shape] = frozenset()  # For each of these it raises an error, or leaves some content out.
