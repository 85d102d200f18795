"""Fits JSON schemas to llama-server, which compiles them into grammars and fails on some bounds and patterns."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from ..protocol.request import Json
from ..schemas import target_of
from .adapter import UnsupportedRequest
from .llama_server_patterns import LONGEST_REPEAT, fitted_pattern

_REPEAT_BOUNDS = ("maxLength", "minLength", "maxItems", "minItems")
# Older builds abort, or fill their memory, if one of these is under the least.
_LEAST_OF_MOST = {
    "maxLength": ("minLength",),
    "maxItems": ("minItems",),
    "maximum": ("minimum", "exclusiveMinimum"),
    "exclusiveMaximum": ("minimum", "exclusiveMinimum"),
}
_LONGEST_KEY = 1000
# About the number of rules in a grammar. The tools of a coding agent with many plug-ins make a twentieth of this.
_MAX_WEIGHT = 1_000_000
_WEIGHT_OF_ITEM = 20
_MAX_REMEMBERED_BYTES = 2**20

# Older builds refuse a tool without these, and newer ones add them.
_FUNCTION_DEFAULTS = {"name": "", "description": "", "parameters": {}}


def tool_definitions(tools: Sequence[Json]) -> list[Json]:
    """Returns the tools without the bounds and patterns that it can't compile. A tool can do without them."""
    encoded = msgspec.json.encode(tools)
    # An agent sends the same tools each time, and encoding them costs far less than walking them in Python.
    return _remembered_tools(encoded) if len(encoded) <= _MAX_REMEMBERED_BYTES else _fitted_tools(tools)


def reply_schema(schema: Json, is_old_build: bool) -> Json:
    """Returns the schema for a reply, or raises if it can't be compiled whole. The client relies on all of it."""
    fitted: Json = _fitted(schema, may_drop=False, is_old_build=is_old_build)
    _check_weight(fitted)
    _check_references(fitted)
    return fitted


@lru_cache(maxsize=8)
def _remembered_tools(encoded: bytes) -> list[Json]:
    return _fitted_tools(msgspec.json.decode(encoded))


def _fitted_tools(tools: Sequence[Json]) -> list[Json]:
    # Little is lost by dropping a pattern that only a newer build could compile.
    fitted = _fitted(list(tools), may_drop=True, is_old_build=True)
    _check_weight(fitted)
    for tool in fitted:
        _check_references(tool["function"].get("parameters"))
    return [{**tool, "function": {**_FUNCTION_DEFAULTS, **tool["function"]}} for tool in fitted]


def _check_weight(schema: Any) -> None:
    if _weight(schema) > _MAX_WEIGHT:
        raise UnsupportedRequest("can't compile so large a schema. Use fewer tools, properties, values or bounds.")


def _check_references(root: Any) -> None:
    """Refuses a schema that is defined as itself, with no object or array between. Older builds recurse for ever."""
    finished: set[str] = set()

    def follow(schema: Any) -> None:
        if not isinstance(schema, dict):
            return
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference not in finished:
            follow(target_of(reference, root))
            finished.add(reference)
        for keyword in ("allOf", "anyOf", "oneOf"):
            for alternative in schema[keyword] if isinstance(schema.get(keyword), list) else ():
                follow(alternative)

    try:
        for schema in _objects_in(root):
            if "$ref" in schema:
                follow(schema)
    except RecursionError:
        raise UnsupportedRequest("can't compile a schema whose `$ref` leads back to itself. Remove the loop.") from None


def _objects_in(value: Any) -> Iterator[Json]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def _weight(schema: Any) -> int:
    if isinstance(schema, list):
        return sum(_WEIGHT_OF_ITEM + _weight(each) for each in schema)
    if not isinstance(schema, dict):
        return 0
    # Optional properties may come in any selection, so each has a rule for all that may follow it.
    weight = len(schema) ** 2
    for key, value in schema.items():
        if len(key) > _LONGEST_KEY:
            raise UnsupportedRequest(f"can't compile a schema with a name of over {_LONGEST_KEY:,} characters.")
        weight += _weight(value)
        if key in _REPEAT_BOUNDS and isinstance(value, int | float):
            weight += int(value)
        elif key == "pattern" and isinstance(value, str):
            weight += len(value) + value.count("{") * LONGEST_REPEAT // 10
    return weight


def _can_compile_bound(schema: Json, key: str) -> bool:
    value = schema[key]
    if not isinstance(value, int | float):
        return True
    if key in _REPEAT_BOUNDS and not 0 <= value <= LONGEST_REPEAT:
        return False
    for name in _LEAST_OF_MOST.get(key, ()):
        least = schema.get(name)
        # An integer must lie between the two, where they exclude themselves.
        exclusive_bounds = [each for each in (key, name) if each.startswith("exclusive")]
        gap = len(exclusive_bounds) if schema.get("type") == "integer" else 0
        if isinstance(least, int | float) and not isinstance(least, bool) and value < least + gap:
            return False
    return True


def _fitted(schema: Any, may_drop: bool, is_old_build: bool) -> Any:
    if isinstance(schema, list):
        return [_fitted(each, may_drop, is_old_build) for each in schema]
    if not isinstance(schema, dict):
        return schema
    fitted = {}
    for key, value in schema.items():
        if key == "pattern" and isinstance(value, str):
            # The model reads a tool's schema too, and a pattern that is open at an end grows too long to read.
            is_anchored = value.startswith("^") and value.endswith("$")
            value = fitted_pattern(value, is_old_build) if is_anchored or not may_drop else None
            can_compile = value is not None
        else:
            can_compile = _can_compile_bound(schema, key)
        if can_compile:
            fitted[key] = _fitted(value, may_drop, is_old_build)
        elif not may_drop:
            patterns = "patterns without look-arounds, back-references, \\b or repeats of what may be empty"
            limits = f"bounds up to {LONGEST_REPEAT} that can be met, and {patterns}"
            raise UnsupportedRequest(f"can't follow this schema's `{key}`. It takes {limits}.")
    return fitted
