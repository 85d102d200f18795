"""The pieces of a worker's reply. Each is decoded only as far as Hostler needs, because there is one for each token."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Raw

from .request import Json

Members = dict[str, Any]
"""A JSON object whose values are mostly still `Raw`."""

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
"""What decoding raises for bytes that are not the expected JSON."""


class Delta(msgspec.Struct, gc=False):
    """The kinds of output that a chat's chunk may add."""

    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: Any = None
    function_call: Any = None
    refusal: Any = None


class Choice(msgspec.Struct, gc=False):
    """One entry of a chunk's `choices`. A chat's has a `delta`, and a text completion's a `text`."""

    index: int | None = 0
    delta: Delta | None = None
    text: Any = None
    finish_reason: Any = None

    @property
    def has_output(self) -> bool:
        if self.text:
            return True
        return self.delta is not None and any(msgspec.structs.astuple(self.delta))


class Piece(msgspec.Struct, gc=False):
    """Some of a transcript or of speech, in the very bytes that the client is to get."""

    content_type: bytes
    data: bytes


class Chunk(msgspec.Struct, gc=False):
    """One event of a stream, or a whole embeddings or rerank reply."""

    members: Members  # All of the event but its `usage`.
    choices: list[Choice]
    usage: Json | None
    has_output: bool
    running_counts: Raw | None = None  # The worker's token counts so far, if it gave them. See `read_counts`.
    text: str = ""  # Set only where the chunk is nothing but more of the first choice's content, as nearly all are.
    piece: Piece | None = None  # Set only in a reply that is copied. Such a chunk has no members or choices.


class RunningCounts(msgspec.Struct):
    """The token counts that an engine sends with each chunk, read from llama-server's `timings`."""

    cached: int = msgspec.field(default=0, name="cache_n")
    prefilled: int = msgspec.field(default=0, name="prompt_n")  # It is 0 only if there are no counts.
    generated: int = msgspec.field(default=0, name="predicted_n")

    @property
    def prompt(self) -> int:
        return self.cached + self.prefilled


class _TextDelta(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    content: Annotated[str, msgspec.Meta(min_length=1)]


class _TextChoice(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """The one choice of a chunk that only adds text. Decoding any other as this fails."""

    delta: _TextDelta
    index: Literal[0]
    finish_reason: None = None
    logprobs: None = None


_MEMBERS = msgspec.json.Decoder(dict[str, Raw])
_CHOICES = msgspec.json.Decoder(list[Choice] | None)
_TEXT_CHOICES = msgspec.json.Decoder(tuple[_TextChoice])
_USAGE = msgspec.json.Decoder(dict[str, Any] | None)
_COUNTS = msgspec.json.Decoder(RunningCounts)
# An escaped backslash, a whole surrogate pair, or else half of one.
_ESCAPE = re.compile(rb"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F]..))")


def read_members(data: bytes, infinities: bool = True) -> Members:
    """Splits a JSON object into its members.

    It also takes what Python and JavaScript write beyond strict JSON. Half of a surrogate pair becomes U+FFFD, and an
    infinite number becomes null, or is an error without `infinities`.
    """
    try:
        return _MEMBERS.decode(data)
    except msgspec.DecodeError:
        data = _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data)
    if infinities:
        with suppress(ValueError):
            data = json.dumps(json.loads(data, parse_constant=lambda word: None), ensure_ascii=False).encode()
    return _MEMBERS.decode(data)


def read_chunk(members: Members) -> Chunk:
    """Decodes an event's choices, and takes its usage out of `members`."""
    usage = _USAGE.decode(members.pop("usage")) if "usage" in members else None
    if "choices" not in members:
        return Chunk(members, [], usage, has_output=False)
    if usage is None:
        try:
            text = _TEXT_CHOICES.decode(members["choices"])[0].delta.content
        except msgspec.ValidationError:
            pass
        else:
            return Chunk(members, [Choice(0, Delta(text))], None, has_output=True, text=text)
    choices = _CHOICES.decode(members["choices"]) or []
    return Chunk(members, choices, usage, any(choice.has_output for choice in choices))


def read_counts(raw: Raw | None) -> RunningCounts:
    """Decodes a chunk's running counts. They are all 0 if it had none, or none that can be read."""
    if raw is None:
        return RunningCounts()
    try:
        return _COUNTS.decode(raw)
    except UNREADABLE:
        return RunningCounts()


def choices_of(chunk: Chunk) -> list[Json]:
    """Decodes a chunk's choices wholly, for code that changes them or needs their unknown fields."""
    return msgspec.json.decode(chunk.members["choices"]) if chunk.choices else []


def with_choices(chunk: Chunk, choices: list[Json]) -> Chunk:
    """Returns a copy of the chunk that has these choices."""
    copy = read_chunk({**chunk.members, "choices": Raw(msgspec.json.encode(choices))})
    copy.usage = chunk.usage
    copy.running_counts = chunk.running_counts
    return copy


def as_one_chunk(members: Members) -> Members:
    """Turns a whole completion, from a server that ignores `stream`, into the only event of a stream."""
    event = dict(members)
    choices = msgspec.json.decode(members.get("choices", b"[]"), type=list[dict[str, Any]])
    for choice in choices:
        choice["finish_reason"] = choice.get("finish_reason") or "stop"
        if not isinstance(choice.get("message"), dict):
            continue
        event["object"] = "chat.completion.chunk"
        delta = choice.pop("message")
        calls = msgspec.convert(delta.get("tool_calls"), list[dict[str, Any]] | None)
        if calls:
            delta["tool_calls"] = [{**call, "index": index} for index, call in enumerate(calls)]
        choice["delta"] = delta
    event["choices"] = Raw(msgspec.json.encode(choices))
    return event
