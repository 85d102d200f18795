"""Fits JSON schemas to llama-server, which compiles them into grammars and fails on some bounds and patterns."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from ..protocol.request import Json
from .adapter import UnsupportedRequest
from .llama_server_patterns import LONGEST_REPEAT, fitted_pattern

_BOUNDS = ("maxLength", "minLength", "maxItems", "minItems")
_BOUND_OR_PATTERN = re.compile(f'"(?:{"|".join(("pattern", *_BOUNDS))})"'.encode())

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
            # The model reads a tool's schema too, and a pattern that is open at an end grows too long to read.
            is_anchored = value.startswith("^") and value.endswith("$")
            value = fitted_pattern(value) if is_anchored or not may_drop else None
            can_compile = value is not None
        else:
            can_compile = not (key in _BOUNDS and isinstance(value, int | float) and value > LONGEST_REPEAT)
        if can_compile:
            fitted[key] = _fitted(value, may_drop)
        elif not may_drop:
            limits = f"bounds up to {LONGEST_REPEAT}, and patterns without look-arounds, back-references or \\b"
            raise UnsupportedRequest(f"can't follow this schema's `{key}`. It takes {limits}.")
    return fitted
