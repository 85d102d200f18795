"""Holds a reply to a JSON schema or to a tool call, with llguidance. Its reasoning stays free."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from .chat import callable_tools, calls_tools
from .markup import REASONING, Opening, parse_json_call
from .model import Body, Model, Refusal, unsupported

# With free white space a small model can go on writing it for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_SPACE = "SPACE: /[ \\n]{1,2}/"


def constrain(model: Model, body: Body, opening: Opening) -> "Constraint | None":
    wanted, markup = body.get("response_format", {}), model.markup
    must_call = calls_tools(body) and body.get("tool_choice") == "required"
    if not must_call and wanted.get("type", "text") == "text":
        return None
    if markup.first_part or wanted.get("type") == "structural_tag":
        raise unsupported("This engine can't hold this model's format to that `response_format` or `tool_choice`.")
    call = model.tokens(markup.call[0]) if markup.call and calls_tools(body) else []
    if must_call:
        grammar = _calls(callable_tools(body)) if markup.parse_call is parse_json_call else None
        return Constraint(model, opening, grammar, forced=call)
    schema = (wanted.get("json_schema") or wanted).get("schema") or {"type": "object"}
    return Constraint(model, opening, f"start: SPACE? value\nvalue: {_json(schema)}\n{_SPACE}", escapes=call[:1])


class Constraint:
    """First come the `forced` tokens, then the grammar. A reply that begins with one of the `escapes` is free."""

    def __init__(
        self,
        model: Model,
        opening: Opening,
        grammar: str | None,
        forced: Sequence[int] = (),
        escapes: Sequence[int] = (),
    ) -> None:
        self._guide, self._size = model.guide, model.guide.vocab_size
        self._matcher: Any = grammar and _matcher(model, grammar)
        self._forced, self._escapes = list(forced), list(escapes)
        start, end = (model.tokens(marker) for marker in model.markup.think) if model.markup.think else ([], [])
        self._think_start, self._think_end = start[:1] if opening.may_think else [], end
        self._thought: list[int] | None = [] if opening.part == REASONING else None  # None outside reasoning

    def allowed(self) -> Any:
        """For each token, whether it may come next; None if all may."""
        if self._thought is not None or not (self._forced or self._matcher):
            return None
        if self._forced:
            mask = numpy.zeros(self._size, bool)
        else:
            bits = numpy.frombuffer(self._matcher.compute_bitmask(), "u1")
            mask = numpy.unpackbits(bits, bitorder="little")[: self._size].astype(bool)
        mask[[*self._forced[:1], *self._think_start, *self._escapes]] = True
        return mask

    def take(self, token: int) -> None:
        if self._thought is not None:
            self._thought.append(token)
            if self._thought[-len(self._think_end) :] == self._think_end:
                self._thought = None
            return
        if token in self._think_start:
            self._thought, self._think_start = [], []
            return
        if token in self._escapes:
            self._matcher = None
        elif self._forced:
            self._forced.pop(0)
        elif self._matcher:
            self._matcher.consume_token(token)
        if self._guide.decode_bytes([token]).strip():
            self._think_start, self._escapes = [], []

    def check(self) -> None:
        """llguidance ends a reply whose grammar has become too costly, and that must not look like a whole one."""
        if self._matcher and self._matcher.is_error():
            raise Refusal(f"The schema was too complex to follow: {self._matcher.get_error().splitlines()[0]}")


def needs_llguidance(build: Callable[[], Any]) -> Any:
    try:
        return build()
    except ImportError:
        raise unsupported("This needs llguidance, which is not installed beside the engine. Install it.") from None


def _matcher(model: Model, grammar: str) -> Any:
    from llguidance import LLMatcher

    matcher = LLMatcher(model.guide, LLMatcher.grammar_from_lark(grammar), log_level=0)
    if matcher.is_error():
        raise Refusal(f"This JSON schema can't be followed: {matcher.get_error().splitlines()[0][:300]}")
    return matcher


def _calls(tools: list[Body]) -> str:
    """A call ends with the reply, which stands for its end marker."""
    functions = [tool["function"] for tool in tools]
    heads = (json.dumps(f'{{"name": {json.dumps(each["name"])}, "arguments": ') for each in functions)
    ways = " | ".join(f"{head} arguments{number}" for number, head in enumerate(heads))
    rules = (f"arguments{n}: {_json(each.get('parameters') or {'type': 'object'})}" for n, each in enumerate(functions))
    return "\n".join((f'start: SPACE? ({ways}) "}}" SPACE?', *rules, _SPACE))


def _json(schema: Body) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _STYLE})}"
