"""Adds the pieces of a streamed choice up to a whole choice, including the fields that Hostler doesn't know."""

from typing import Any

import msgspec

CUT_SHORT = ("length", "content_filter")  # The finish reasons of a reply that the model did not end by itself.
_STREAMED_FIELDS = ("delta", "text", "logprobs")  # The fields of a choice that arrive bit by bit.
_LABELS = ("role", "id", "type", "name")  # Some servers repeat these in every piece, so a repeat is not appended.


def merge_choice(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    """Adds one chunk's choice to `whole`. Streamed fields accumulate, and any other keeps its last value."""
    for key, value in piece.items():
        if key in _STREAMED_FIELDS:
            _accumulate(whole, key, value)
        elif value is not None:
            whole[key] = value


def drop_half_call(calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Removes the last tool call if its arguments are not whole JSON, and returns the same list.

    It is for a reply that was cut short, perhaps inside that call.
    """
    try:
        msgspec.json.decode(calls[-1]["function"]["arguments"])
    except (LookupError, TypeError, ValueError):
        del calls[-1:]
    return calls


def _accumulate(whole: dict[str, Any], key: str, value: Any) -> None:
    """Adds a value to `whole[key]`. Objects are merged, strings and lists are appended, and the rest replaces."""
    earlier = whole.get(key)
    if key == "tool_calls":
        if isinstance(value, list):
            for piece in value:
                _accumulate_call(whole.setdefault(key, []), piece)
    elif isinstance(value, dict):
        if not isinstance(earlier, dict):
            whole[key] = {}
        for inner_key, inner_value in value.items():
            _accumulate(whole[key], inner_key, inner_value)
    elif isinstance(value, str | list) and type(earlier) is type(value):
        is_repeated_label = key in _LABELS and value == earlier
        if not is_repeated_label:
            whole[key] += value
    elif value is not None:
        whole[key] = value


def _accumulate_call(calls: list[dict[str, Any]], piece: object) -> None:
    """Adds a piece of a tool call to the call that it continues, or begins a new call with it."""
    if not isinstance(piece, dict):
        return
    call = _continued_call(calls, piece)
    if call is None:
        call = {}
        calls.append(call)
    for key, value in piece.items():
        _accumulate(call, key, value)


def _continued_call(calls: list[dict[str, Any]], piece: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the latest call with the piece's index, or None if the piece begins a new call."""
    for call in reversed(calls):
        if call.get("index") == piece.get("index"):
            # Some servers give every call the index 0, so a new id also begins a new call.
            has_new_id = piece.get("id") and call.get("id") and piece["id"] != call["id"]
            return None if has_new_id else call
    return None
