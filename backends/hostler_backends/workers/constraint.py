"""Constrained decoding with llguidance: holds a reply to a JSON schema, and its tool calls to their tools' schemas.

llguidance compiles a grammar into a matcher, which says before each token which tokens may come next. No one grammar
covers a whole reply, so a `Constraint` turns matchers on and off as the reply goes on:

- Reasoning is never constrained.
- With a `response_format`, the answer must match its schema. If tools may be called too, the model may begin with a
  call instead, and the schema then no longer applies.
- With `tool_choice: required`, the answer must begin with the marker that starts a call.
- If a call is required or a tool is `strict`, each call must name one of the tools and match that tool's schema.
  That is only possible for a model that writes its calls as JSON.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy

from ..schemas import wanted_schema
from .chat import callable_tools, may_call_tools
from .markup import REASONING, Markers, ReplyStart, parse_json_call
from .model import Body, LoadedModel, RequestError, unsupported

_JSON_OPTIONS = {
    # White space is fixed, because a small model that may write any amount of it can go on for ever.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # `oneOf` is read as `anyOf`. llguidance would otherwise refuse most schemas that have one.
    "coerce_one_of": True,
}
_SPACE_RULE = "SPACE: /[ \\n]{1,2}/"  # the little white space that may stand around the JSON

_NO_MARKERS = Markers("", "")
_RECENT_BYTES = 100  # more than any marker has
_MAX_ERROR_CHARACTERS = 300


def constraint_for(model: LoadedModel, body: Body, start: ReplyStart) -> "Constraint | None":
    """The constraint that a request asks for, or None if its reply is free. It raises for one that can't be kept."""
    schema = wanted_schema(body.get("response_format", {}))
    markup = model.markup
    tools = callable_tools(body) if markup.tool_call and may_call_tools(body) else []
    must_call = bool(tools) and body.get("tool_choice") == "required"
    if must_call:
        schema = None  # the reply is a call, so there is no answer to hold to a format

    constrain_calls = False
    if markup.parse_call is parse_json_call:
        constrain_calls = must_call or any(tool["function"].get("strict") for tool in tools)
    if not (must_call or schema or constrain_calls):
        return None

    if markup.has_channels:
        raise unsupported("This engine can't hold this model's format to a `response_format` or a `tool_choice`.")
    if schema and _ends_with_assistant_message(body):
        raise unsupported("This engine can't continue an assistant message under a `response_format`.")
    return Constraint(
        model,
        start,
        answer_matcher=_compile(model, _answer_grammar(schema)) if schema else None,
        call_matcher=_compile(model, _call_grammar(tools)) if constrain_calls else None,
        may_call=bool(tools),
        must_call=must_call,
    )


def _ends_with_assistant_message(body: Body) -> bool:
    return "messages" in body and body["messages"][-1].get("role") == "assistant"


class Constraint:
    """Follows one reply token by token. Ask for `allowed_tokens` before each token is sampled, and then `accept` it."""

    def __init__(
        self,
        model: LoadedModel,
        start: ReplyStart,
        *,
        answer_matcher: Any,
        call_matcher: Any,
        may_call: bool,
        must_call: bool,
    ) -> None:
        self._tokenizer = model.llguidance_tokenizer
        self._reasoning_markers = model.markup.reasoning or _NO_MARKERS
        self._call_markers = model.markup.tool_call or _NO_MARKERS

        self._matcher = answer_matcher  # the matcher that is in force, or None while the text is free
        self._call_matcher = call_matcher  # it stays unused, and is copied for each call
        self._in_reasoning = start.state == REASONING
        self._in_call = False
        self._recent = b""  # the end of the reply so far, in which to look for markers

        # The tokens that must come next, in their order.
        self._forced = model.tokenize(self._call_markers.start) if must_call else []

        # Each of these holds the first token of a marker. It is empty if that marker can't come, or no longer can.
        self._begins_reasoning: list[int] = []
        self._begins_call: list[int] = []
        self._ends_call = model.tokenize(self._call_markers.end)[:1]
        if start.may_reason:
            self._begins_reasoning = model.tokenize(self._reasoning_markers.start)[:1]
        if may_call and not must_call:
            self._begins_call = model.tokenize(self._call_markers.start)[:1]

    def allowed_tokens(self) -> Any:
        """An array that says for each token whether it may come next, or None if all may."""
        if self._in_reasoning or not (self._forced or self._matcher):
            return None
        size = self._tokenizer.vocab_size
        if self._forced:
            allowed = numpy.zeros(size, bool)
            allowed[self._forced[0]] = True
        else:
            bitmask = numpy.frombuffer(self._matcher.compute_bitmask(), numpy.uint8)
            allowed = numpy.unpackbits(bitmask, bitorder="little")[:size].astype(bool)
        allowed[self._exit_tokens()] = True
        return allowed

    def accept(self, token: int) -> None:
        """Moves on past the token that was sampled."""
        piece = self._tokenizer.decode_bytes([token])
        self._recent = (self._recent + piece)[-_RECENT_BYTES:]

        if self._in_reasoning or token in self._begins_reasoning:
            self._in_reasoning = not self._just_wrote(self._reasoning_markers.end)
            self._begins_reasoning = []
            return

        if token in self._exit_tokens():
            self._matcher = None
            self._in_call = False
        elif self._forced:
            self._forced.pop(0)
        elif self._matcher:
            self._matcher.consume_token(token)

        if piece.strip():
            # The answer has begun, so reasoning or a call can no longer take its place.
            self._begins_reasoning = []
            self._begins_call = []

        if self._call_matcher and not self._matcher and self._just_wrote(self._call_markers.start):
            self._matcher = self._call_matcher.deep_copy()
            self._in_call = True

    def raise_if_failed(self) -> None:
        """Raises if llguidance has given up on a grammar that became too costly.

        It then ends the reply, which must not be taken for a whole one.
        """
        if self._matcher and self._matcher.is_error():
            raise RequestError(f"The schema was too complex to follow: {_error_of(self._matcher)}")

    def _exit_tokens(self) -> list[int]:
        """The tokens that may come next although the grammar doesn't have them, because they leave it."""
        if not self._in_call:
            return self._begins_reasoning + self._begins_call
        is_complete = self._matcher.is_accepting()
        return self._ends_call if is_complete else []

    def _just_wrote(self, marker: str) -> bool:
        return self._recent.rstrip().endswith(marker.encode())


@contextmanager
def requiring_llguidance() -> Iterator[None]:
    """Wraps an import of llguidance, which is optional. Without it, only the requests that need it fail."""
    try:
        yield
    except ImportError:
        raise unsupported("This needs llguidance, which is not installed beside the engine. Install it.") from None


def _compile(model: LoadedModel, grammar: str) -> Any:
    """A matcher for a grammar in llguidance's Lark syntax."""
    tokenizer = model.llguidance_tokenizer  # this comes before the import, to give its error if llguidance is missing
    from llguidance import LLMatcher

    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
    if matcher.is_error():
        raise unsupported(f"This JSON schema can't be followed: {_error_of(matcher)[:_MAX_ERROR_CHARACTERS]}")
    return matcher


def _error_of(matcher: Any) -> str:
    """The first line of a matcher's error."""
    return str(matcher.get_error().splitlines()[0])


def _answer_grammar(schema: Body) -> str:
    """The grammar of an answer that matches a schema."""
    return "\n".join(["start: SPACE? value", f"value: {_json_rule(schema)}", _SPACE_RULE])


def _call_grammar(tools: list[Body]) -> str:
    """The grammar of what stands between a call's markers: `{"name": NAME, "arguments": {...}}` for any one tool.

    It ignores the schema keywords that llguidance lacks, so that one such tool doesn't make all the others unusable.
    """
    alternatives = []
    argument_rules = []
    for number, tool in enumerate(tools):
        function = tool["function"]
        opening = '{"name": ' + json.dumps(function["name"]) + ', "arguments": '
        parameters = function.get("parameters") or {"type": "object"}
        alternatives.append(f"{json.dumps(opening)} arguments{number}")  # a Lark literal is quoted as JSON is
        argument_rules.append(f"arguments{number}: {_json_rule(parameters, lenient=True)}")
    any_tool = " | ".join(alternatives)
    start_rule = f'start: SPACE? ({any_tool}) "}}" SPACE?'
    return "\n".join([start_rule, *argument_rules, _SPACE_RULE])


def _json_rule(schema: Body, lenient: bool = False) -> str:
    """The right-hand side of a rule that matches a JSON schema."""
    options = {**_JSON_OPTIONS, "lenient": lenient}
    return "%json " + json.dumps({**schema, "x-guidance": options})
