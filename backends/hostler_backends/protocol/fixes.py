"""Fixes for the ways in which workers' replies differ from what a request asked for.

Each fix is called with the decoded choices of every chunk of one reply, in order, and changes that list in place.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec

from .request import Json, Resumed

Fix = Callable[[list[Json]], None]


def rename_reasoning(choices: list[Json]) -> None:
    """Gives reasoning the name `reasoning_content`. Some servers call it `reasoning`."""
    for choice in choices:
        delta = _delta(choice)
        reasoning = delta.pop("reasoning", None)
        if reasoning:
            delta["reasoning_content"] = delta.get("reasoning_content") or reasoning


def keep_first_call(choices: list[Json]) -> None:
    """Drops every tool call but the first, because llama-server allows more even with `parallel_tool_calls: false`."""
    for choice in choices:
        delta = _delta(choice)
        kept = [piece for piece in _call_pieces(delta) if not piece.get("index")]
        delta.pop("tool_calls", None)
        if kept:
            delta["tool_calls"] = kept


class ReportCutCall:
    """Makes the finish reason `length` if a stop string cut a tool call off, so that it can't pass for a whole one."""

    def __init__(self) -> None:
        self._arguments: list[str] = []  # Those of the latest call, so far.

    def __call__(self, choices: list[Json]) -> None:
        for choice in choices:
            for piece in _call_pieces(_delta(choice)):
                self._add(piece.get("function"))
            if choice.get("finish_reason") == "tool_calls" and not self._is_whole():
                choice["finish_reason"] = "length"

    def _add(self, function: object) -> None:
        if not isinstance(function, dict):
            return
        if function.get("name"):
            self._arguments = []
        self._arguments.append(str(function.get("arguments") or ""))

    def _is_whole(self) -> bool:
        try:
            msgspec.json.decode("".join(self._arguments) or "{}")
        except (ValueError, RecursionError):
            return False
        return True


class IntroduceChoices:
    """Opens all of a chat's choices in the first chunk, because OpenAI's SDK needs them to first appear in order."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._introduced = False

    def __call__(self, choices: list[Json]) -> None:
        for choice in choices:
            _delta(choice).pop("role", None)
        if self._introduced:
            return
        self._introduced = True
        given = {choice.get("index") or 0: choice for choice in choices}
        choices.clear()
        for index in range(self._count):
            choice = {"index": index, "finish_reason": None, **given.get(index, {})}
            choice["delta"] = {"role": "assistant", **_delta(choice)}
            choices.append(choice)


class ShapeLogprobs:
    """Cuts each token's alternatives to the number asked for, and gives a text completion's logprobs their own shape.

    The engines answer both routes with a chat's rows, one for each token, where a text completion has columns.
    """

    def __init__(self, alternatives: int, in_columns: bool) -> None:
        self._alternatives = alternatives
        self._in_columns = in_columns
        self._text_lengths: defaultdict[object, int] = defaultdict(int)  # By the choice's index.

    def __call__(self, choices: list[Json]) -> None:
        for choice in choices:
            logprobs = choice.get("logprobs")
            if not (isinstance(logprobs, dict) and are_logprob_rows(logprobs.get("content"))):
                continue
            rows = logprobs["content"]
            for row in rows:
                row["top_logprobs"] = row.get("top_logprobs", [])[: self._alternatives]
            if self._in_columns:
                choice["logprobs"] = self._columns(rows, choice.get("index"))

    def _columns(self, rows: list[Json], index: object) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for row in rows:
            columns["tokens"].append(row["token"])
            columns["token_logprobs"].append(row.get("logprob"))
            columns["top_logprobs"].append({each["token"]: each.get("logprob") for each in row["top_logprobs"]})
            columns["text_offset"].append(self._text_lengths[index])
            self._text_lengths[index] += len(row["token"])
        return columns


class DropEcho:
    """Removes the start of a resumed reply, which some builds of llama-server repeat in their first piece of text."""

    def __init__(self, resumed: Resumed) -> None:
        self._echoes = dict(resumed.texts)
        self._was_one_token = resumed.tokens == 1

    def __call__(self, choices: list[Json]) -> None:
        for choice in choices:
            delta = _delta(choice)
            for name in list(self._echoes):
                piece = delta.get(name)
                if isinstance(piece, str) and piece:
                    delta[name] = self._without_echo(piece, self._echoes.pop(name))

    def _without_echo(self, first_piece: str, echo: str) -> str:
        # A model may well write the same token twice, so one repeated token is not taken for an echo.
        if self._was_one_token and first_piece == echo:
            return first_piece
        return first_piece.removeprefix(echo)


def are_logprob_rows(rows: object) -> bool:
    """Says whether a value has the shape of a chat's logprobs: rows that each have a token and its alternatives."""
    if not isinstance(rows, list):
        return False
    return all(
        isinstance(row, dict) and isinstance(row.get("token"), str) and are_logprob_rows(row.get("top_logprobs", []))
        for row in rows
    )


def _delta(choice: Json) -> Json:
    return choice.get("delta") or {}


def _call_pieces(delta: Json) -> list[Json]:
    pieces: Any = delta.get("tool_calls")
    if not isinstance(pieces, list):
        return []
    return [piece for piece in pieces if isinstance(piece, dict)]
