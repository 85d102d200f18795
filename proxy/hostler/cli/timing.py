"""Times requests to an OpenAI endpoint, for `hostler bench`."""

import json
import math
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import httpx

from ..upstream.chunks import cached_tokens, read_chunk, read_members, token_count
from . import CommandError

# Each is one token in the usual vocabularies.
_WORDS = "horse river stone light night house water field road tree wind door fire bird town hill rain ship king bread"


@dataclass(frozen=True)
class Load:
    prompt_tokens: int
    output_tokens: int
    rounds: int


@dataclass(frozen=True)
class _Timing:
    sent: float
    first: float
    last: float
    read: int  # tokens that were not cached; 0 if the endpoint doesn't say
    written: int


def measure(http: httpx.Client, model: str, at_once: int, load: Load, on_reply: Callable[[], None]) -> dict[str, Any]:
    def one(number: int) -> _Timing:
        timing = _time_one(http, model, load)
        on_reply()
        return timing

    with ThreadPoolExecutor(at_once) as threads:
        rounds = [sorted(threads.map(one, range(at_once)), key=lambda each: each.first) for _ in range(load.rounds)]
    timings = [timing for each in rounds for timing in each]
    waits = sorted(timing.first - timing.sent for timing in timings)
    seconds = sum(max(timing.last for timing in each) - min(timing.sent for timing in each) for each in rounds)
    decoding = [each for each in timings if each.written > 1 and each.last > each.first]
    overlaps = (later.first < earlier.last for each in rounds for earlier, later in pairwise(each))
    return {
        "concurrency": at_once,
        "ttft_p50_seconds": statistics.median(waits),
        "ttft_p95_seconds": waits[math.ceil(len(waits) * 0.95) - 1],
        "prefill_tokens_per_second": _median([each.read / (each.first - each.sent) for each in timings if each.read]),
        "decode_tokens_per_second": _median([(each.written - 1) / (each.last - each.first) for each in decoding]),
        "total_tokens_per_second": sum(timing.written for timing in timings) / seconds,
        "one_after_another": at_once > 1 and bool(decoding) and not any(overlaps),
    }


def _time_one(http: httpx.Client, model: str, load: Load) -> _Timing:
    """The prompt is random from its first word on, so that no cache helps."""
    words = " ".join(random.choices(_WORDS.split(), k=max(load.prompt_tokens - 12, 4)))
    messages = [{"role": "user", "content": f"{words}\nWrite a very long story with these words."}]
    body = {"model": model, "messages": messages, "max_tokens": load.output_tokens, "temperature": 0}
    sent, times, usage = time.perf_counter(), [], None
    try:
        with http.stream(
            "POST", "/v1/chat/completions", json=body | {"stream": True, "stream_options": {"include_usage": True}}
        ) as reply:
            if not reply.is_success:
                raise CommandError(f"{model} got a {reply.status_code}: {_message(reply.read())}")
            for line in reply.iter_lines():
                if (data := line.removeprefix("data:").strip()).startswith("{"):
                    chunk = read_chunk(read_members(data.encode()))
                    if "error" in chunk.members and not chunk.choices:
                        raise CommandError(f"{model} failed in mid-reply: {_message(data.encode())}")
                    times += [time.perf_counter()] * chunk.has_output
                    usage = chunk.usage or usage
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise CommandError(f"{http.base_url} gave no OpenAI stream ({error}). Check the address.") from None
    if not times:
        raise CommandError(f"{model} streamed no tokens, so there is nothing to time.")
    cached = cached_tokens(usage)
    read = max(token_count(usage, "prompt_tokens") - cached, 0)
    return _Timing(sent, times[0], times[-1], read, token_count(usage, "completion_tokens") or len(times))


def _median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return body[:300].decode(errors="replace")
