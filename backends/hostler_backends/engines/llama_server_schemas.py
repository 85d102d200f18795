"""Fits JSON schemas to llama-server, which compiles them into grammars and fails on some bounds and patterns."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from ..protocol.request import Json
from .adapter import UnsupportedRequest

_LONGEST_REPEAT = 1000  # Its grammars refuse about twice as many.
_BOUNDS = ("maxLength", "minLength", "maxItems", "minItems")
_BOUND_OR_PATTERN = re.compile(f'"(?:{"|".join(("pattern", *_BOUNDS))})"'.encode())

_SHORTHAND_CLASSES = {r"\d": "0-9", r"\w": "A-Za-z0-9_", r"\s": " "}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]")
_ANCHORED_WITH_KNOWN_ESCAPES = re.compile(r"\^(?:[^\\]|\\[nt.()\[\]{}|*+?])*\$")

# Older builds refuse a tool without these, and newer ones add them.
_FUNCTION_DEFAULTS = {"name": "", "description": "", "parameters": {}}


def tool_definitions(tools: Sequence[Json]) -> list[Json]:
    """Returns the tools without the bounds and patterns that it can't compile. A tool can do without them."""
    # Searching the encoded tools costs far less than walking them in Python.
    if _BOUND_OR_PATTERN.search(msgspec.json.encode(tools)):
        tools = _fitted(list(tools), may_drop=True)
    return [{**tool, "function": {**_FUNCTION_DEFAULTS, **tool["function"]}} for tool in tools]


def reply_schema(schema: Json) -> Json:
    """Returns the schema for a reply, or raises if it can't be compiled whole. The client relies on all of it."""
    fitted: Json = _fitted(schema, may_drop=False)
    return fitted


def _fitted(schema: Any, may_drop: bool) -> Any:
    if isinstance(schema, list):
        return [_fitted(each, may_drop) for each in schema]
    if not isinstance(schema, dict):
        return schema
    fitted = {}
    for key, value in schema.items():
        if key == "pattern" and isinstance(value, str):
            value = _ESCAPE_OR_CLASS.sub(_spell_out_shorthand, value)
        if _can_compile(key, value):
            fitted[key] = _fitted(value, may_drop)
        elif not may_drop:
            limits = f"bounds up to {_LONGEST_REPEAT}, and patterns from ^ to $ without look-arounds"
            raise UnsupportedRequest(f"can't follow this schema's `{key}`. It takes {limits}.")
    return fitted


def _spell_out_shorthand(match: re.Match[str]) -> str:
    """Replaces a shorthand class, which its grammars lack, with the characters that it stands for."""
    text = match[0]
    if text.startswith("["):
        return re.sub(r"\\.", lambda escape: _SHORTHAND_CLASSES.get(escape[0], escape[0]), text)
    if text in _SHORTHAND_CLASSES:
        return f"[{_SHORTHAND_CLASSES[text]}]"
    return text


def _can_compile(key: str, value: Any) -> bool:
    if key == "pattern" and isinstance(value, str):
        return bool(_ANCHORED_WITH_KNOWN_ESCAPES.fullmatch(value)) and "(?" not in value
    if key in _BOUNDS and isinstance(value, int | float):
        return value <= _LONGEST_REPEAT
    return True
