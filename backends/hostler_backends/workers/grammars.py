"""Writes the grammars that constraint.py holds a reply to, in llguidance's Lark syntax."""

import json
import re
from string import Template
from typing import Any

from .arguments import properties_of, types_of
from .call_syntax import CallSyntax, Tags
from .markup import Markup
from .model import Body

_JSON_OPTIONS = {
    # White space is fixed, because a small model that may write any amount of it can go on for ever.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # `oneOf` is read as `anyOf`. llguidance would otherwise refuse most schemas that have one.
    "coerce_one_of": True,
}
_TERMINALS = [r"SPACE: /[ \n]{1,2}/", r"TEXT: /(?s:.+)/", r"KEY: /[^<>\n]+/"]
_LITERAL = re.compile(r"`([^`]*)`")


class GrammarWriter:
    """Writes the grammars of one request. `tokenizer` is llguidance's."""

    def __init__(self, tokenizer: Any, markup: Markup, tools: list[Body]) -> None:
        self._tokenizer = tokenizer
        self._markup = markup
        self._rules = list(_TERMINALS)
        self._call = self._calls(markup.calls, tools) if markup.calls and tools else None

    def call(self) -> str:
        """The grammar of a call, from the marker that starts it."""
        return self._grammar(f"start: {self._call}")

    def opening(self, schema: Body | None, may_reason: bool, is_after_reasoning: bool) -> str:
        """The grammar of a part that must be an answer by the schema, a call, or else the start of the reasoning."""
        markup = self._markup
        headers = markup.headers
        alternatives = []
        if schema:
            alternatives.append(f"{self._literal(headers.answer)} {self._json(schema, lenient=False)}")
        if self._call and markup.has_tool_channel:
            alternatives.append(f"{self._literal(headers.call)}? {self._call}")
        elif self._call:
            alternatives.append(f"{self._literal(headers.answer)} {self._call}")
        if may_reason and markup.reasoning:
            alternatives.append(f"{self._literal(markup.reasoning.start)} TEXT?")
        header = self._literal(headers.message) if is_after_reasoning else ""
        return self._grammar(f"start: {header} SPACE? ({' | '.join(alternatives)})")

    def _grammar(self, start_rule: str) -> str:
        return "\n".join([start_rule, *self._rules])

    def _calls(self, syntax: CallSyntax, tools: list[Body]) -> str:
        if not syntax.call_rule:
            return f"{self._literal(syntax.start)} TEXT?"
        alternatives = []
        for tool in tools:
            function = tool["function"]
            parameters = {"type": "object", **(function.get("parameters") or {})}
            words = {"name": json.dumps(function["name"])}  # a Lark literal is quoted as JSON is
            if syntax.tags:
                words["tags"] = self._tags(syntax.tags, parameters)
            elif "$json" in syntax.call_rule:
                words["json"] = self._json(parameters)
            alternatives.append(self._fill(syntax.call_rule, **words))
        self._rules.append(f"call: {' | '.join(alternatives)}")
        return f"{self._literal(syntax.start)} {self._fill(syntax.rule)}"

    def _tags(self, tags: Tags, parameters: Body) -> str:
        """All of a tool's arguments, in the order of its schema."""
        properties = properties_of(parameters)
        if not properties and parameters.get("additionalProperties") is not False:
            return f"({self._fill(tags.opening, key='KEY')} {self._text_until(tags.closing)} SPACE?)*"
        arguments = []
        for key, schema in properties.items():
            opening = self._fill(tags.opening, key=json.dumps(key))
            optional = "" if key in parameters.get("required", ()) else "?"
            arguments.append(f"({opening} {self._tagged_value(tags, schema, parameters)} SPACE?){optional}")
        return " ".join(arguments)

    def _tagged_value(self, tags: Tags, schema: Any, parameters: Body) -> str:
        """An argument's value and its closing tag. A string is bare text, and any other value is JSON."""
        closing = self._literal(tags.padding + tags.closing)
        if "string" not in types_of(schema, parameters):
            definitions: Body = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
            return f"{self._json({**definitions, **schema})} {closing}"
        if isinstance(schema, dict) and schema.get("enum"):
            texts = [value if isinstance(value, str) else json.dumps(value) for value in schema["enum"]]
            return f"({' | '.join(json.dumps(text) for text in texts)}) {closing}"
        return self._text_until(tags.closing)

    def _text_until(self, closing: str) -> str:
        literal = self._literal(closing)
        if "<[" in literal:
            return f"TEXT? {literal}"  # no text matches a special token, so it ends there
        return self._rule(f"/(?s:.*)/ {literal}", attributes="[lazy]")

    def _json(self, schema: Body, lenient: bool = True) -> str:
        """A tool's schema is lenient: the keywords that llguidance lacks are ignored, so that it spoils no other."""
        options = {**_JSON_OPTIONS, "lenient": lenient}
        return self._rule("%json " + json.dumps({**schema, "x-guidance": options}))

    def _rule(self, definition: str, attributes: str = "") -> str:
        """Adds a rule, and returns its name."""
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {definition}")
        return name

    def _fill(self, rule: str, **words: str) -> str:
        """Turns one of a `CallSyntax`'s rules into Lark. The words go in last, since they hold the client's text."""
        return Template(_LITERAL.sub(lambda match: self._literal(match[1]), rule)).substitute(words)

    def _literal(self, text: str) -> str:
        """What matches exactly this text. A grammar must name each special token in it by its id."""
        tokenizer = self._tokenizer
        pieces = []
        for token in filter(tokenizer.is_special_token, tokenizer.tokenize_str(text, parse_special=True)):
            before, _, text = text.partition(tokenizer.decode_str([token]))
            pieces += [json.dumps(before), f"<[{token}]>"]
        pieces.append(json.dumps(text))
        joined = " ".join(piece for piece in pieces if piece != '""')
        return f"({joined})" if joined else ""
