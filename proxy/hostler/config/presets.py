"""Readers for a model's `request`, `force` and `system`."""

import re
from typing import Any

from hostler_backends.protocol.fields import CHAT, InvalidField
from hostler_backends.protocol.preset import check_setting
from hostler_backends.protocol.request import Json

from .document import Value, suggest

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE_NUMBER = re.compile(r"[-+]?\d{1,18}")
_FRACTION = re.compile(r"[-+]?(\d{1,18}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_TEXT_FIELDS = ("stop", "reasoning_effort", "grammar")  # A word such as `no` or `1` is text in these.
_MAX_DEPTH = 32
# Other programs' names for a field. A worker would ignore them without a word.
_OTHER_NAMES = {"temp": "temperature", "num_predict": "max_tokens", "think": "reasoning_effort"}


def request_fields(value: Value) -> Json:
    """Reads fields of a chat request. A known one is checked as a client's would be."""
    fields = {}
    for name, entry in value.entries().items():
        if entry.is_null:
            continue
        meant = _OTHER_NAMES.get(name, name.lower().replace("-", "_"))
        if meant != name and meant in CHAT:
            entry.fail(f"unknown field. {suggest(meant, CHAT)}")
        if name in ("system", "num_ctx", "context"):
            entry.fail(f"this belongs on the model, as `{'system' if name == 'system' else 'context'}`.")
        fields[name] = _json(entry, as_text=name in _TEXT_FIELDS)
        try:
            check_setting(name, fields[name])
        except InvalidField as error:
            entry.fail(str(error))
    return fields


def prompt(value: Value) -> str:
    """Reads a system prompt. It is prose, in which a dollar sign or a no-break space is only text."""
    if value.is_list or value.is_mapping:
        value.fail("expected text. Put it in quotes, or in a block that begins with |.")
    return str(value.node.value).strip()


def _json(value: Value, as_text: bool, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        value.fail("is nested too deeply, or holds itself. Flatten it.")
    if value.is_mapping:
        return {name: _json(entry, as_text, depth + 1) for name, entry in value.entries().items()}
    if value.is_list:
        return [_json(item, as_text, depth + 1) for item in value.items()]
    text = value.expand(value.literal())
    if as_text or not value.is_plain:
        return text
    if value.is_null:
        return None
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text)
    if _FRACTION.fullmatch(text):
        return float(text)
    return _BOOLEANS.get(text.lower(), text)
