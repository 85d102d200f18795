"""The writers of the translated dialects. They read a worker's OpenAI chunks, and drive a Translation with them."""

import time
from collections.abc import Callable

import msgspec

from hostler_backends.protocol.chunks import Chunk, choices_of
from hostler_backends.protocol.fixes import are_logprob_rows
from hostler_backends.protocol.merge import CUT_SHORT, ChoiceSum, drop_half_call
from hostler_backends.protocol.request import Json
from hostler_backends.protocol.usage import cached_tokens, token_count

from ..errors import HostlerError
from .dialect import NewWriter, StreamingWriter, Usage, Writer
from .translation import Cutoff, Durations, Ending, ToolCall, Translation, new_id


def writer_for(new_translation: Callable[[], Translation], stream: bool, drops_output: bool = False) -> NewWriter:
    """Returns a function that makes a writer, each time with a new translation.

    `drops_output` is for a request that only warms the cache. Nothing that the model wrote is then passed on.
    """
    writer_class = _TranslatingStreamWriter if stream else _TranslatingWriter
    return lambda: writer_class(new_translation(), drops_output)


class _TranslatingWriter(Writer):
    """Writes a whole reply. It hands the translation each text as it comes, and keeps all else for the Ending."""

    def __init__(self, translation: Translation, drops_output: bool) -> None:
        self._translation = translation
        self._drops_output = drops_output
        self._arrived_at = time.monotonic_ns()
        self.begin(None)

    def begin(self, context: int | None) -> None:
        self._context = context
        self._choice = ChoiceSum()  # The choice so far, without its text: its tool calls, finish reason and so on.
        # These two stand in for token counts if the worker gives none.
        self._output_chunks = 0
        self._reasoning_chunks = 0
        self._pending_logprobs: list[Json] = []  # They are for tokens whose text has not come yet.
        self._began_at = time.monotonic_ns()
        self._first_output_at = 0

    def hold(self) -> None:
        self._first_output_at = self._first_output_at or time.monotonic_ns()

    def feed(self, chunks: list[Chunk]) -> bytes:
        self._take_chunks(chunks)
        # Only a stream sends the events.
        self._translation.events.clear()
        return b""

    def finish(self, usage: Usage) -> bytes:
        reply = self._translation.end(self._ending(usage))
        return msgspec.json.encode(reply)

    def _take_chunks(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.has_output:
                self._first_output_at = self._first_output_at or time.monotonic_ns()
                self._output_chunks += 1
            for choice in choices_of(chunk):
                if self._drops_output:
                    choice = {"finish_reason": choice.get("finish_reason")}
                self._take_choice(choice)

    def _take_choice(self, choice: Json) -> None:
        """Moves the text and the logprobs of one chunk's choice to the translation, and keeps what is left of it."""
        # A text completion has a `text` where a chat has a `delta`.
        delta = choice.get("delta") or {"content": choice.get("text")}
        logprobs = choice.pop("logprobs", None)
        if isinstance(logprobs, dict):
            self._pending_logprobs += _logprob_rows(logprobs)
        for name in ("reasoning_content", "content", "refusal"):
            text = delta.pop(name, None)
            if not text or not isinstance(text, str):
                continue
            is_reasoning = name == "reasoning_content"
            self._translation.text(text, is_reasoning, self._pending_logprobs)
            self._pending_logprobs = []
            if is_reasoning:
                self._reasoning_chunks += 1
        # A None is not merged, so a completion's text isn't collected here as well.
        self._choice.add({**choice, "text": None})

    def _ending(self, usage: Usage) -> Ending:
        choice = self._choice.whole()
        first_output_at = self._first_output_at or self._began_at
        prompt_tokens = token_count(usage, "prompt_tokens")
        output_tokens = token_count(usage, "completion_tokens") or self._output_chunks
        output_details = (usage or {}).get("completion_tokens_details")
        reasoning_tokens = token_count(output_details, "reasoning_tokens") or self._reasoning_chunks
        # `matched_stop` is SGLang's name for it. Either may hold a token's id instead of a string.
        stop = choice.get("stop_reason") or choice.get("matched_stop")
        return Ending(
            calls=_tool_calls(choice),
            cutoff=self._cutoff(choice, prompt_tokens + output_tokens),
            stop_string=stop if isinstance(stop, str) else None,
            prompt_tokens=prompt_tokens,
            cached_tokens=min(cached_tokens(usage), prompt_tokens),
            output_tokens=output_tokens,
            reasoning_tokens=min(reasoning_tokens, output_tokens),
            durations=Durations(
                waiting=self._began_at - self._arrived_at,
                prefill=first_output_at - self._began_at,
                decode=time.monotonic_ns() - first_output_at,
            ),
        )

    def _cutoff(self, choice: Json, total_tokens: int) -> Cutoff | None:
        finish_reason = choice.get("finish_reason")
        if finish_reason == "content_filter":
            return Cutoff.FILTER
        if finish_reason != "length":
            return None
        # OpenAI has one finish reason for both limits, so only the count tells them apart.
        if self._context and total_tokens >= self._context:
            return Cutoff.CONTEXT
        return Cutoff.MAX_TOKENS


class _TranslatingStreamWriter(_TranslatingWriter, StreamingWriter):
    """Writes a stream. It reads chunks in the same way, and sends the events that the translation makes of them."""

    def __init__(self, translation: Translation, drops_output: bool) -> None:
        super().__init__(translation, drops_output)
        self.content_type = translation.content_type

    def feed(self, chunks: list[Chunk]) -> bytes:
        events_before = len(self._translation.events)
        self._take_chunks(chunks)
        # A tool call is held until the end, and reasoning may be hidden, so not all output makes an event.
        if len(self._translation.events) > events_before:
            self.committed = True
        # The events that open the stream wait for the first output.
        return self._flush() if self._output_chunks else b""

    def finish(self, usage: Usage) -> bytes:
        self._translation.end(self._ending(usage))
        return self._flush()

    def heartbeat(self) -> bytes:
        self._translation.heartbeat()
        return self._flush()

    def fail(self, error: HostlerError) -> bytes:
        self._translation.fail(error)
        return self._flush()

    def _flush(self) -> bytes:
        """Returns the translation's unsent events as bytes, and forgets them."""
        data = b"".join(map(self._translation.frame, self._translation.events))
        self._translation.events.clear()
        return data


def _logprob_rows(logprobs: Json) -> list[Json]:
    """Returns a choice's logprobs in a chat's shape, with one row for each token. Malformed ones give no rows."""
    rows = logprobs.get("content") or _rows_from_columns(logprobs)
    if not are_logprob_rows(rows):
        return []
    # A worker may leave out a token's `bytes`, but the translated APIs require them.
    for row in rows:
        for entry in (row, *row.get("top_logprobs", ())):
            entry["bytes"] = entry.get("bytes") or list(entry["token"].encode())
    return rows


def _rows_from_columns(logprobs: Json) -> list[Json]:
    """Turns a text completion's logprobs, which are three parallel lists, into a chat's rows."""
    columns = [logprobs.get(name) for name in ("tokens", "token_logprobs", "top_logprobs")]
    if not all(isinstance(column, list) for column in columns):
        return []
    rows = []
    for token, logprob, top in zip(*columns, strict=False):
        if isinstance(top, dict):
            alternatives = [{"token": text, "logprob": value} for text, value in top.items()]
            rows.append({"token": token, "logprob": logprob, "top_logprobs": alternatives})
    return rows


def _tool_calls(choice: Json) -> list[ToolCall]:
    calls = choice.get("delta", {}).get("tool_calls", [])
    if choice.get("finish_reason") in CUT_SHORT:
        calls = drop_half_call(calls)
    return [_tool_call(call) for call in calls]


def _tool_call(call: Json) -> ToolCall:
    """Reads a merged OpenAI tool call, filling in what the worker left out."""
    function = call["function"] if isinstance(call.get("function"), dict) else {}
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = msgspec.json.encode(arguments).decode()
    call_id = call.get("id") or new_id("call")
    return ToolCall(str(call_id), str(function.get("name") or ""), arguments)
