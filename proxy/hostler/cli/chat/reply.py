"""Streams one reply from Hostler, and times it."""

import json
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field

import httpx

from hostler_backends.protocol.request import Json
from hostler_backends.protocol.usage import token_count

from ...upstream.sse import EventParser
from .. import CommandError, Unreachable
from ..remote import Remote


class ContextFull(CommandError):
    """The messages are longer than the model's context."""


@dataclass(frozen=True)
class Piece:
    """Some more of a reply's answer, or of its reasoning."""

    text: str
    is_reasoning: bool


@dataclass
class Reply:
    """What has arrived of a reply. The caller holds it, and so still has it after an interruption."""

    answer: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    tokens: int = 0  # It stays 0 if the worker doesn't count them.
    sent_at: float = field(default_factory=time.perf_counter)
    first_token_at: float | None = None
    last_token_at: float = 0

    @property
    def ttft_seconds(self) -> float | None:
        return None if self.first_token_at is None else self.first_token_at - self.sent_at

    @property
    def tokens_per_second(self) -> float | None:
        """The speed of decoding. The first token comes out of the prefill, so it doesn't count."""
        if self.first_token_at is None or self.tokens < 2 or self.last_token_at <= self.first_token_at:
            return None
        return (self.tokens - 1) / (self.last_token_at - self.first_token_at)

    def as_message(self) -> Json:
        """The reply as a message of the history. The model's template decides whether it reads the reasoning again."""
        message = {"role": "assistant", "content": self.answer}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        return message

    def add(self, event: Json) -> list[Piece]:
        """Takes one event of the stream, and returns the output in it."""
        self.tokens = token_count(event.get("usage"), "completion_tokens") or self.tokens
        pieces = []
        for choice in event.get("choices") or ():
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            delta = choice.get("delta") or {}
            if reasoning := delta.get("reasoning_content"):
                self.reasoning += reasoning
                pieces.append(Piece(reasoning, is_reasoning=True))
            if answer := delta.get("content"):
                self.answer += answer
                pieces.append(Piece(answer, is_reasoning=False))
        if pieces:
            self.last_token_at = time.perf_counter()
            self.first_token_at = self.first_token_at or self.last_token_at
        return pieces


def stream_reply(remote: Remote, model: str, messages: Sequence[Json], reply: Reply) -> Generator[Piece, None, None]:
    """Yields the reply's pieces as it adds them to `reply`. Closing it hangs up, which stops the model."""
    body = {"model": model, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    # Unlike httpx's encoder, this one takes an argument whose bytes were not text.
    content = json.dumps(body)
    headers = {"content-type": "application/json"}
    try:
        with (
            # Hostler has its own limits on a request's wait and on a worker's silence.
            remote.client(timeout=None) as http,
            http.stream("POST", "/v1/chat/completions", content=content, headers=headers) as response,
        ):
            for event in _events(response):
                if event.get("error"):
                    raise _failure(event["error"])
                yield from reply.add(event)
    except httpx.HTTPError as error:
        raise Unreachable(f"Lost the Hostler at {remote.url} ({error}). Check that it is running.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CommandError(f"What answers at {remote.url} is not Hostler. Give its address with --url.") from None
    if reply.finish_reason is None:
        raise CommandError("The reply broke off before its end. Try again.")


def _events(response: httpx.Response) -> Iterator[Json]:
    """Yields a stream's events. A refusal has the shape of a stream's error, so it is yielded as the only one."""
    if not response.is_success:
        yield {"error": json.loads(response.read())["error"]}
        return
    # httpx's own lines also end at characters such as U+2028, which a model may write.
    parser = EventParser()
    for received in response.iter_bytes():
        for _, data in parser.feed(received):
            if data != b"[DONE]":
                yield json.loads(data)


def _failure(error: Json) -> CommandError:
    if error.get("code") == "context_length_exceeded":
        return ContextFull(error["message"])
    return CommandError(error["message"])
