"""Adds the pieces of a streamed choice up to a whole choice, including the fields that Hostler doesn't know."""

from typing import Any

import msgspec

from .request import Json

CUT_SHORT = ("length", "content_filter")  # The finish reasons of a reply that the model did not end by itself.
_STREAMED_FIELDS = ("delta", "text", "logprobs")  # The fields of a choice that arrive bit by bit.
_LABELS = ("role", "id", "type")  # A repeat of one of these replaces it.


class _Text(list[str]):
    """The pieces of a string. Appending to the string itself would copy all of it each time."""


class _Calls(dict[str, Json]):
    """The tool calls, by their index."""


class ChoiceSum:
    """One choice so far. Streamed fields accumulate, and any other keeps its last value."""

    def __init__(self) -> None:
        self._fields: Json = {}

    def add(self, piece: Json) -> None:
        for key, value in piece.items():
            if key in _STREAMED_FIELDS:
                _accumulate(self._fields, key, value)
            elif value is not None:
                self._fields[key] = value

    def whole(self) -> Json:
        choice: Json = _joined(self._fields)
        return choice


def drop_half_call(calls: list[Json]) -> list[Json]:
    """Removes the last tool call if its arguments are not whole JSON, and returns the same list.

    It is for a reply that was cut short, perhaps inside that call.
    """
    try:
        msgspec.json.decode(calls[-1]["function"]["arguments"])
    except (LookupError, TypeError, ValueError, RecursionError):
        del calls[-1:]
    return calls


def _accumulate(whole: Json, key: str, value: Any) -> None:
    """Adds a value to `whole[key]`. Objects are merged, strings and lists are appended, and the rest replaces."""
    if key == "tool_calls":
        if isinstance(value, list):
            for piece in value:
                _accumulate_call(_holder(whole, key, _Calls), piece)
    elif isinstance(value, dict):
        inner = _holder(whole, key, dict)
        for inner_key, inner_value in value.items():
            _accumulate(inner, inner_key, inner_value)
    elif isinstance(value, str) and key not in _LABELS:
        _holder(whole, key, _Text).append(value)
    elif isinstance(value, list):
        _holder(whole, key, list).extend(value)
    elif value is not None:
        whole[key] = value


def _accumulate_call(calls: _Calls, piece: object) -> None:
    if isinstance(piece, dict):
        call = calls.setdefault(str(piece.get("index")), {})
        for key, value in piece.items():
            _accumulate(call, key, value)


def _holder(whole: Json, key: str, kind: type) -> Any:
    """Returns `whole[key]`, after replacing it with an empty one if it is not of this kind."""
    if type(whole.get(key)) is not kind:
        whole[key] = kind()
    return whole[key]


def _joined(value: Any) -> Any:
    if isinstance(value, _Text):
        return "".join(value)
    if isinstance(value, _Calls):
        return [_joined(call) for call in value.values()]
    if isinstance(value, dict):
        return {key: _joined(inner) for key, inner in value.items()}
    return value
