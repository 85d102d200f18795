"""Times requests to an OpenAI endpoint, for `hostler bench`."""

import json
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import httpx

from hostler_backends.protocol.chunks import read_chunk, read_members
from hostler_backends.protocol.usage import cached_tokens, token_count

from . import CommandError
from .prompts import Prompt, random_words

TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Workload:
    """The size of each request, and how many rounds of requests are sent."""

    prompt_tokens: int
    output_tokens: int
    rounds: int


@dataclass(frozen=True)
class _Timing:
    """One request's timestamps and token counts."""

    sent_at: float
    first_token_at: float
    last_token_at: float
    prefill_tokens: int  # The prompt's tokens that were not cached. It is 0 if the endpoint doesn't say.
    output_tokens: int

    @property
    def ttft_seconds(self) -> float:
        return self.first_token_at - self.sent_at

    @property
    def decode_seconds(self) -> float:
        return self.last_token_at - self.first_token_at


def warm_up(http: httpx.Client, model: str) -> None:
    """Sends a request that is not counted, because an engine compiles its kernels during its first."""
    measure(http, model, 1, Workload(prompt_tokens=1, output_tokens=8, rounds=1), random_words)


def measure(
    http: httpx.Client,
    model: str,
    concurrency: int,
    workload: Workload,
    prompt: Prompt,
    on_reply: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Sends rounds of `concurrency` simultaneous requests, and returns the figures for that level."""

    def send(number: int) -> _Timing:
        timing = _time_request(http, model, workload, prompt)
        on_reply()
        return timing

    with ThreadPoolExecutor(concurrency) as threads:
        rounds = [list(threads.map(send, range(concurrency))) for _ in range(workload.rounds)]
    return _summarise(concurrency, rounds)


def _summarise(concurrency: int, rounds: list[list[_Timing]]) -> dict[str, Any]:
    timings = [timing for one_round in rounds for timing in one_round]
    ttfts = sorted(timing.ttft_seconds for timing in timings)
    prefill_rates = []
    decode_rates = []
    for timing in timings:
        if timing.prefill_tokens:
            prefill_rates.append(timing.prefill_tokens / timing.ttft_seconds)
        if timing.output_tokens > 1 and timing.decode_seconds > 0:
            # The first token comes out of the prefill, so it does not count as decoded.
            decode_rates.append((timing.output_tokens - 1) / timing.decode_seconds)
    output_tokens = sum(timing.output_tokens for timing in timings)
    seconds = sum(_duration(one_round) for one_round in rounds)
    overlapped = any(_replies_overlap(one_round) for one_round in rounds)
    return {
        "concurrency": concurrency,
        "ttft_p50_seconds": statistics.median(ttfts),
        "ttft_p95_seconds": ttfts[math.ceil(len(ttfts) * 0.95) - 1],
        "prefill_tokens_per_second": _median(prefill_rates),
        "decode_tokens_per_second": _median(decode_rates),
        "total_tokens_per_second": output_tokens / seconds,
        "one_after_another": concurrency > 1 and bool(decode_rates) and not overlapped,
    }


def _duration(timings: list[_Timing]) -> float:
    """The seconds from a round's first request to its last token."""
    began = min(timing.sent_at for timing in timings)
    ended = max(timing.last_token_at for timing in timings)
    return ended - began


def _replies_overlap(timings: list[_Timing]) -> bool:
    """Whether any reply of a round began before the previous one had ended."""
    in_order = sorted(timings, key=lambda timing: timing.first_token_at)
    return any(later.first_token_at < earlier.last_token_at for earlier, later in pairwise(in_order))


def _time_request(http: httpx.Client, model: str, workload: Workload, prompt: Prompt) -> _Timing:
    """Sends one streamed request, and notes when its tokens arrive."""
    body = {"model": model, "max_tokens": workload.output_tokens, **prompt(workload.prompt_tokens)}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    sent_at = time.perf_counter()
    try:
        with http.stream("POST", "/v1/chat/completions", json=body) as reply:
            if not reply.is_success:
                raise CommandError(f"{model} got a {reply.status_code}: {_error_message(reply.read())}")
            arrivals, usage = _read_stream(reply, model)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise CommandError(f"{http.base_url} gave no OpenAI stream ({error}). Check the address.") from None
    if not arrivals:
        raise CommandError(f"{model} streamed no tokens, so there is nothing to time.")
    return _Timing(
        sent_at=sent_at,
        first_token_at=arrivals[0],
        last_token_at=arrivals[-1],
        prefill_tokens=max(token_count(usage, "prompt_tokens") - cached_tokens(usage), 0),
        output_tokens=token_count(usage, "completion_tokens") or len(arrivals),
    )


def _read_stream(reply: httpx.Response, model: str) -> tuple[list[float], dict[str, Any] | None]:
    """Reads a stream to its end. Returns when each chunk with output arrived, and the usage if any was sent."""
    arrivals = []
    usage = None
    for line in reply.iter_lines():
        data = line.removeprefix("data:").strip().encode()
        if not data.startswith(b"{"):
            continue
        chunk = read_chunk(read_members(data))
        if "error" in chunk.members and not chunk.choices:
            raise CommandError(f"{model} failed in mid-reply: {_error_message(data)}")
        if chunk.has_output:
            arrivals.append(time.perf_counter())
        if chunk.usage:
            usage = chunk.usage
    return arrivals, usage


def _median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None


def _error_message(body: bytes) -> str:
    """The message of an OpenAI error, or the start of a body that has another shape."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return body[:300].decode(errors="replace")
