"""The pieces of a worker's reply, decoded only as far as the proxy needs."""

import json
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Raw

Members = dict[str, Any]
"""A JSON object whose values are mostly still `Raw`."""


class Delta(msgspec.Struct, gc=False):
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: Any = None
    function_call: Any = None
    refusal: Any = None


class Choice(msgspec.Struct, gc=False):
    index: int | None = 0
    delta: Delta | None = None
    text: Any = None
    finish_reason: Any = None

    @property
    def has_output(self) -> bool:
        return bool(self.text) or (self.delta is not None and any(msgspec.structs.astuple(self.delta)))


class Chunk(msgspec.Struct, gc=False):
    """One event of a stream, or a whole embeddings or rerank reply."""

    members: Members  # without `usage`
    choices: list[Choice]
    usage: dict[str, Any] | None
    has_output: bool
    timings: Raw | None = None
    text: str = ""  # set only where the chunk is nothing but more of the first choice's content, as nearly all are


class _PlainDelta(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    content: Annotated[str, msgspec.Meta(min_length=1)]


class _PlainChoice(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    delta: _PlainDelta
    index: Literal[0] = 0
    finish_reason: None = None
    logprobs: None = None


class Timings(msgspec.Struct):
    """An engine's running counts, as llama-server words them."""

    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


_MEMBERS = msgspec.json.Decoder(dict[str, Raw])
_CHOICES = msgspec.json.Decoder(list[Choice] | None)
_PLAIN = msgspec.json.Decoder(tuple[_PlainChoice])
_USAGE = msgspec.json.Decoder(dict[str, Any] | None)

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def read_members(data: bytes, infinities: bool = True) -> Members:
    """Takes what Python and JavaScript write beyond strict JSON: half a surrogate pair, and infinite numbers."""
    try:
        return _MEMBERS.decode(data)
    except msgspec.DecodeError as error:
        try:
            value = json.loads(data.decode(), parse_constant=(lambda word: None) if infinities else int)
        except ValueError:
            raise error from None
    return _MEMBERS.decode(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False)))


def read_chunk(members: Members) -> Chunk:
    usage = _USAGE.decode(members.pop("usage")) if "usage" in members else None
    if usage is None:
        try:
            text = _PLAIN.decode(members["choices"])[0].delta.content
            return Chunk(members, [Choice(0, Delta(text))], None, True, None, text)
        except (KeyError, msgspec.ValidationError):
            pass
    choices = (_CHOICES.decode(members["choices"]) or []) if "choices" in members else []
    has_output = False
    for choice in choices:
        has_output = has_output or choice.has_output
    return Chunk(members, choices, usage, has_output)


def choices_of(chunk: Chunk) -> list[dict[str, Any]]:
    """Wholly decoded, for what is off the usual way."""
    return msgspec.json.decode(chunk.members["choices"]) if chunk.choices else []


def with_choices(chunk: Chunk, choices: list[dict[str, Any]]) -> Chunk:
    new = read_chunk({**chunk.members, "choices": Raw(msgspec.json.encode(choices))})
    new.usage, new.timings = chunk.usage, chunk.timings
    return new


def read_timings(timings: Raw | None) -> Timings:
    try:
        return msgspec.json.decode(timings or b"{}", type=Timings)
    except UNREADABLE:
        return Timings()


def as_one_chunk(members: Members) -> Members:
    """A whole completion, from a server that ignores `stream`, as the only chunk of a stream."""
    choices = msgspec.json.decode(members.get("choices", b"[]"), type=list[dict[str, Any]])
    for choice in choices:
        choice["finish_reason"] = choice.get("finish_reason") or "stop"
        if isinstance(choice.get("message"), dict):
            choice["delta"] = delta = choice.pop("message")
            members["object"] = "chat.completion.chunk"
            if calls := msgspec.convert(delta.get("tool_calls"), list[dict[str, Any]] | None):
                delta["tool_calls"] = [{**call, "index": index} for index, call in enumerate(calls)]
    return {**members, "choices": Raw(msgspec.json.encode(choices))}


def add_usages(usages: list[tuple[int, dict[str, Any]]]) -> dict[str, Any]:
    """From each choice's prompt and usage. A prompt counts once, however many choices it has."""
    if len(usages) == 1:
        return usages[0][1]
    prompts = dict(reversed(usages)).values()
    read = sum(token_count(usage, "prompt_tokens") for usage in prompts)
    cached = sum(cached_tokens(usage) for usage in prompts)
    written = sum(token_count(usage, "completion_tokens") for _, usage in usages)
    return usage_of(read, cached, written)


def usage_of(read: int, cached: int, written: int) -> dict[str, Any]:
    totals = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {**totals, "prompt_tokens_details": {"cached_tokens": cached}}


def cached_tokens(usage: dict[str, Any] | None) -> int:
    return token_count((usage or {}).get("prompt_tokens_details"), "cached_tokens")


def token_count(usage: object, key: str) -> int:
    value = usage.get(key) if isinstance(usage, dict) else None
    return value if type(value) is int and 0 < value < 2**53 else 0
