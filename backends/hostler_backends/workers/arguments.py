"""Gives a tool's arguments their types, for the formats that write every value as bare text.

There, only the tool's schema can tell whether `12` is a number or a string.
"""

import ast
import json
from collections.abc import Iterator
from typing import Any

from ..schemas import target_of

Schema = dict[str, Any]

_TYPE_NAMES = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


def parameters_of(tools: list[Schema], name: str) -> Schema:
    """The schema of a tool's arguments. It is empty if there is no such tool."""
    for tool in tools:
        if tool["function"]["name"] == name:
            return tool["function"].get("parameters") or {}
    return {}


def properties_of(parameters: Schema) -> Schema:
    """The schema of each argument, by its name."""
    properties: Schema = {}
    for schema in _alternatives(parameters, parameters):
        properties |= schema.get("properties") or {}
    return properties


def types_of(schema: Any, parameters: Schema) -> set[str]:
    """The JSON types that an argument may have. An integer counts as a number."""
    types: set[str] = set()
    for alternative in _alternatives(schema, parameters):
        declared = alternative.get("type") or []
        types.update([declared] if isinstance(declared, str) else declared)
        values = [alternative["const"]] if "const" in alternative else alternative.get("enum") or []
        types.update(_TYPE_NAMES[type(value)] for value in values)
    if "integer" in types:
        types = types - {"integer"} | {"number"}
    return types or set(_TYPE_NAMES.values())


def typed_value(text: str, types: set[str]) -> Any:
    """The value that an argument's text stands for. Text that is of none of the types stays a string."""
    try:
        value = _read_value(text, may_be_python="string" not in types)
    except (ValueError, SyntaxError, TypeError):
        return text
    if "string" not in types:
        return value
    is_of_another_type = _TYPE_NAMES[type(value)] in types - {"string"}
    return value if is_of_another_type else text


def _read_value(text: str, may_be_python: bool) -> Any:
    """Reads JSON, or else a Python literal, since Qwen's template shows the model its earlier `True` and `None`."""
    try:
        value = json.loads(text, strict=False)
    except ValueError:
        if not may_be_python:
            raise
        value = ast.literal_eval(text.strip())
    json.dumps(value, allow_nan=False)  # this raises for what JSON can't hold, such as NaN or a set
    return value


def _alternatives(schema: Any, parameters: Schema) -> Iterator[Schema]:
    """A schema, and all that it is made of by `$ref`, `anyOf`, `oneOf` and `allOf`. References may form a loop."""
    waiting = [schema]
    followed = set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict):
            continue
        yield schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += schema.get(keyword) or []
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference not in followed:
            followed.add(reference)
            waiting.append(target_of(reference, parameters))
