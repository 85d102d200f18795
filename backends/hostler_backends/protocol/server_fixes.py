"""Makes any server's choices look like an engine's, which is how the official SDKs expect them.

Those SDKs add a stream up by appending every string, and tell calls apart only by their index. So a repeated role
becomes "assistantassistant", and two calls with one index become one call.
"""

import uuid
from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from .request import Json

# Any other is taken for `stop`. The first two mean that the server failed, which the exchange acts on.
_FINISH_REASONS = {
    "abort": "abort",
    "error": "error",
    "function_call": "function_call",
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use"), "tool_calls"),
    **dict.fromkeys(("content_filter", "refusal", "safety", "recitation"), "content_filter"),
}


class StandardizeChoices:
    """A `Fix` that gives each choice an index, one role, text as a string, numbered calls and a known finish reason."""

    def __init__(self, is_chat: bool) -> None:
        self._is_chat = is_chat
        self._calls: defaultdict[int, _CallNumbering] = defaultdict(_CallNumbering)  # By the choice's index.
        self.opened: set[int] = set()  # The choices that have been given their role.

    def __call__(self, choices: list[Json]) -> None:
        for choice in choices:
            choice["index"] = choice.get("index") or 0
            reason = choice.get("finish_reason")
            choice["finish_reason"] = _FINISH_REASONS.get(str(reason).lower(), "stop") if reason else None
            if self._is_chat:
                self._fix_chat_choice(choice)
            elif not choice.get("delta"):
                choice["text"] = choice.get("text") or ""

    def _fix_chat_choice(self, choice: Json) -> None:
        index = choice["index"]
        delta = choice.get("delta") or {}
        choice["delta"] = delta
        delta.pop("role", None)
        if index not in self.opened:
            self.opened.add(index)
            delta["role"] = "assistant"
        if isinstance(delta.get("content"), list):
            delta["content"] = "".join(_text_of(part) for part in delta["content"])

        calls = self._calls[index]
        given = delta.pop("tool_calls", None)
        pieces = [calls.number(piece) for piece in given if isinstance(piece, dict)] if isinstance(given, list) else []
        if calls.count and choice["finish_reason"] in ("stop", "tool_calls"):
            choice["finish_reason"] = "tool_calls"
            calls.add_missing_arguments(pieces)
        if pieces:
            delta["tool_calls"] = pieces


def _text_of(part: object) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else ""


@dataclass
class _Call:
    number: int
    given_id: str  # It is empty if the server gave none.
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class _CallNumbering:
    """Numbers one choice's calls from 0, and leaves each call's id, type and name in its first piece alone."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_given_index: dict[str, _Call] = {}
        self._by_given_id: dict[str, _Call] = {}

    @property
    def count(self) -> int:
        return len(self._calls)

    def number(self, piece: Json) -> Json:
        """Returns a piece of a call as OpenAI would have sent it."""
        given_index = piece.pop("index", None)
        given_id = str(piece.pop("id", None) or "")
        kind = piece.pop("type", None) or "function"
        function = piece["function"] if isinstance(piece.get("function"), dict) else {}
        name = str(function.pop("name", None) or "")
        arguments = function.pop("arguments", None)
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else msgspec.json.encode(arguments).decode()

        call = self._latest(given_index, given_id)
        if call is None or _begins_another(call, given_id, name):
            call = _Call(self.count, given_id)
            is_usable = given_id and given_id not in self._by_given_id
            piece |= {"id": given_id if is_usable else f"call_{uuid.uuid4().hex}", "type": kind}
            self._calls.append(call)
            self._by_given_index[str(given_index)] = call
            self._by_given_id[given_id] = call
        if name and not call.name:
            call.name = name
            function["name"] = name
        if arguments:
            call.arguments.append(arguments)
        return {"index": call.number, **piece, "function": {**function, "arguments": arguments}}

    def add_missing_arguments(self, pieces: list[Json]) -> None:
        """Ends each call that has had no arguments with an empty object, which clients can parse."""
        for call in self._calls:
            if not call.arguments:
                call.arguments.append("{}")
                own = next((piece for piece in pieces if piece["index"] == call.number), None)
                if own:
                    own["function"]["arguments"] = "{}"
                else:
                    pieces.append({"index": call.number, "function": {"arguments": "{}"}})

    def _latest(self, given_index: object, given_id: str) -> _Call | None:
        """Returns the call that a piece would continue."""
        if given_index is not None:
            return self._by_given_index.get(str(given_index))
        if given_id and given_id in self._by_given_id:
            return self._by_given_id[given_id]
        return self._calls[-1] if self._calls else None


def _begins_another(call: _Call, given_id: str, name: str) -> bool:
    """Says whether a piece begins a new call, although its index is missing or is that of an earlier one."""
    if not (name and call.name):
        return False
    if given_id and call.given_id:
        return given_id != call.given_id or name != call.name
    # Some servers repeat the name in every piece. Then a second call can begin only where the first is whole.
    ends_an_object = bool(call.arguments) and call.arguments[-1].rstrip().endswith("}")
    return name != call.name or (ends_an_object and _is_json("".join(call.arguments)))


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return False
    return True
