"""Reads the JSON schema out of a request's `response_format`."""

from collections.abc import Mapping
from typing import Any


def wanted_schema(response_format: Mapping[str, Any]) -> dict[str, Any] | None:
    """The schema that the reply must follow, or None if it may be any text.

    OpenAI puts `schema` inside `json_schema`, and llama.cpp also takes it at the top. A request for JSON that gives no
    schema is satisfied by any object.
    """
    if response_format.get("type", "text") == "text":
        return None
    holder = response_format.get("json_schema") or response_format
    return holder.get("schema") or {"type": "object"}


def target_of(reference: str, root: Any) -> Any:
    """Returns what a reference such as `#/$defs/Unit` points to in a schema, or None."""
    target = root
    for key in reference.split("/")[1:]:
        if isinstance(target, list) and key.isdecimal() and len(key) < 9 and int(key) < len(target):
            target = target[int(key)]
        else:
            target = target.get(key) if isinstance(target, dict) else None
    return target
