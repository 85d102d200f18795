"""Constrained decoding with llguidance: holds a reply to a JSON schema, and its tool calls to their tools' schemas.

llguidance compiles a grammar (see grammars.py) into a matcher, which says before each token which tokens may come next.
No one grammar covers a whole reply, so a `Constraint` reads along, and turns matchers on and off:

- Reasoning is never constrained.
- With a `response_format`, the answer must match its schema. If tools may be called too, the model may begin with a
  call instead, and the schema then no longer applies.
- With `tool_choice: required`, a call must take the answer's place, and the reply can't end before it.
- If a call is required or a tool is `strict`, each call is held to its format's grammar. That names one of the tools,
  and in most formats holds the arguments to that tool's schema.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy

from ..schemas import wanted_schema
from .chat import callable_tools
from .grammars import GrammarWriter
from .markup import NORMAL, REASONING, Markup, ReplyStart
from .model import Body, LoadedModel, RequestError, unsupported
from .parts import OpenCall, PartReader, ToolCall

_MAX_ERROR_CHARACTERS = 300


def _is_constrained(body: Body, markup: Markup) -> bool:
    """Whether a request's reply has to follow a grammar."""
    has_schema = wanted_schema(body.get("response_format", {})) is not None
    return has_schema or _must_call(body) or _holds_calls(body, markup)


def constraint_for(model: LoadedModel, body: Body, start: ReplyStart) -> "Constraint | None":
    """The constraint that a request asks for, or None if its reply is free. It raises for one that can't be kept."""
    is_chat = "messages" in body
    markup = model.markup if is_chat else Markup()
    tools = callable_tools(body) if is_chat else []
    if tools and not markup.calls:
        raise unsupported("This engine can't read this model's tool calls. Run it on llama-server.")
    if not _is_constrained(body, markup):
        return None
    if not markup.can_be_steered:
        raise unsupported("This engine can't hold this model's format to a `response_format` or a `tool_choice`.")

    # A reply that must be a call has no answer to hold to a format.
    schema = None if _must_call(body) else wanted_schema(body.get("response_format", {}))
    if schema and is_chat and body["messages"][-1].get("role") == "assistant":
        raise unsupported("This engine can't continue an assistant message under a `response_format`.")
    if _must_call(body) and markup.has_tool_channel and start.state == NORMAL:
        raise unsupported(
            "This model can't begin a required call inside the assistant message that it continues. "
            "Leave that message out, or set `tool_choice` to `auto`."
        )
    if schema and tools and markup.calls and markup.calls.openings:
        raise unsupported("This model's tool calls are bare JSON, so it can't have tools beside a `response_format`.")
    return Constraint(model.llguidance_tokenizer, markup, body, schema, start)


def _must_call(body: Body) -> bool:
    return "messages" in body and bool(body.get("tools")) and body.get("tool_choice") == "required"


def _holds_calls(body: Body, markup: Markup) -> bool:
    """Whether every call is held to its grammar. The formats that only mlx-lm parses have none."""
    if not (markup.calls and markup.calls.call_rule):
        return False
    return _must_call(body) or any(tool["function"].get("strict") for tool in callable_tools(body))


class Constraint:
    """Follows one reply token by token. Ask for `allowed_tokens` before each token is sampled, and then `accept` it."""

    def __init__(self, tokenizer: Any, markup: Markup, body: Body, schema: Body | None, start: ReplyStart) -> None:
        tools = callable_tools(body) if markup.calls else []
        grammars = GrammarWriter(tokenizer, markup, tools)
        self._tokenizer = tokenizer
        self._reader = PartReader(markup, tools, start)
        self._owes_call = _must_call(body)

        self._matcher: Any = None  # the matcher that is in force, or None while the text is free
        self._after_reasoning: Any = None  # the one that comes into force when the reasoning ends
        if schema or self._owes_call:
            if start.state != REASONING:
                grammar = grammars.opening(schema, start.may_reason, is_after_reasoning=False)
                self._matcher = _compile(tokenizer, grammar)
            if start.state == REASONING or start.may_reason:
                grammar = grammars.opening(schema, may_reason=False, is_after_reasoning=True)
                self._after_reasoning = _compile(tokenizer, grammar)

        # This one stays unused, and is copied for each call.
        self._call_matcher = _compile(tokenizer, grammars.call()) if _holds_calls(body, markup) else None
        self._latest_call: OpenCall | None = None

    def allowed_tokens(self) -> Any:
        """An array that says for each token whether it may come next, or None if all may."""
        size = self._tokenizer.vocab_size
        if self._matcher:
            bitmask = numpy.frombuffer(self._matcher.compute_bitmask(), numpy.uint8)
            return numpy.unpackbits(bitmask, bitorder="little")[:size].astype(bool)
        if self._owes_call:
            allowed = numpy.ones(size, bool)
            allowed[self._tokenizer.eos_tokens] = False
            return allowed
        return None

    def accept(self, token: int) -> None:
        """Moves on past the token that was sampled."""
        if self._matcher:
            self._matcher.consume_token(token)
        was_reasoning = self._reader.state == REASONING
        parts = self._reader.feed(self._tokenizer.decode_str([token]))
        call = self._reader.open_call

        if any(isinstance(part, ToolCall) for part in parts):
            self._owes_call = False
            self._after_reasoning = None
            self._release_if_complete()
        if call:
            self._follow(call)
        elif self._reader.state == REASONING:
            self._release_if_complete()
        elif was_reasoning and not self._matcher:
            self._matcher = self._after_reasoning

    def raise_if_failed(self) -> None:
        """Raises if llguidance has given up on a grammar that became too costly.

        It then ends the reply, which must not be taken for a whole one.
        """
        if self._matcher and self._matcher.is_error():
            raise RequestError(f"The schema was too complex to follow: {_error_of(self._matcher)}")

    def _follow(self, call: OpenCall) -> None:
        """Holds a call to its grammar, for as far as that goes."""
        self._owes_call = False
        is_new = call is not self._latest_call
        self._latest_call = call
        if is_new and self._call_matcher and not self._matcher:
            # The token that completed the marker may have brought more, and perhaps what the grammar doesn't allow.
            written = self._tokenizer.tokenize_str(call.syntax.start + call.text, parse_special=True)
            matcher = self._call_matcher.deep_copy()
            if matcher.try_consume_tokens(written) == len(written):
                self._matcher = matcher
        self._release_if_complete()

    def _release_if_complete(self) -> None:
        if self._matcher and self._matcher.is_accepting():
            self._matcher = None


@contextmanager
def requiring_llguidance() -> Iterator[None]:
    """Wraps an import of llguidance, which is optional. Without it, only the requests that need it fail."""
    try:
        yield
    except ImportError:
        raise unsupported("This needs llguidance, which is not installed beside the engine. Install it.") from None


def _compile(tokenizer: Any, grammar: str) -> Any:
    """A matcher for a grammar in llguidance's Lark syntax."""
    from llguidance import LLMatcher

    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
    if matcher.is_error():
        raise unsupported(f"This JSON schema can't be followed: {_error_of(matcher)[:_MAX_ERROR_CHARACTERS]}")
    return matcher


def _error_of(matcher: Any) -> str:
    """The first line of a matcher's error."""
    return str(matcher.get_error().splitlines()[0])
