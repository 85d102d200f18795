"""The record of one finished request. The metrics, the log and the history all listen for these."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from .caches import CacheReport
from .fleet import Estimate
from .logs import write_line

PAUSED = "paused"


class Phases(Struct, frozen=True, gc=False):
    """Where some time went, in seconds."""

    queue: float = 0
    load: float = 0
    prefill: float = 0
    decode: float = 0


class Try(Struct, frozen=True, gc=False):
    """One of a request's turns on a worker, with the wait before it."""

    worker: str
    machine: str
    format: str
    reason: str  # Why the scheduler chose this worker.
    resumes: bool  # It went on from a reply that broke or was paused, where any other try starts from the beginning.
    estimate: Estimate  # What the scheduler expected of it.
    seconds: Phases
    outcome: str  # It is `ok`, `paused`, `cancelled`, or an error's code.
    cached_tokens: int | None = None  # Of its own prompt, which includes the reply so far if it resumes.


class Tokens(Struct, frozen=True, gc=False):
    prompt: int  # These include the cached ones.
    cached: int
    output: int


# Records wait a second to be written. They form no cycles, so the garbage collector need not look through them.
class RequestRecord(Struct, frozen=True, kw_only=True, gc=False):
    """What happened to one request. It holds nothing of the prompt or the reply. Durations are in seconds."""

    id: str
    api: str
    key: str  # The name of its API key. It is empty for a plain key, and for none.
    client: str
    is_background: bool
    asked_name: str  # The model's name as the client wrote it.
    model: str  # The name in the catalog. It is empty if the request got no further than being read.
    is_listed: bool  # Whether it belongs in the history.
    tries: tuple[Try, ...]
    outcome: str  # It is `ok`, `cancelled`, or who was at fault.
    status: int | None  # Of the error, if there was one.
    error: str | None  # The error's code.
    error_message: str | None  # What the client was told, up to where that may quote the prompt.
    ended_at: float  # As Unix time.
    duration: float
    seconds: Phases  # Those of all its tries, and of a last wait that led to no try. They add up to `duration`.
    time_to_first_token: float | None
    tokens_per_second: float | None
    tokens: Tokens | None  # It is None if the worker reported no usage.
    cache: CacheReport | None = None  # It is None unless one of the engines finished a single reply.
    dropped_messages: int = 0  # The oldest ones, which were left out so that the chat would fit.

    @property
    def last_try(self) -> Try | None:
        return self.tries[-1] if self.tries else None


Listener = Callable[[RequestRecord], None]

_NO_TOKENS = Tokens(0, 0, 0)
_NO_CACHE = CacheReport(source=None)


def as_json(record: RequestRecord) -> dict[str, Any]:
    """Returns a record as /hostler/requests and the history have it."""
    last_try = record.last_try
    tokens = record.tokens or _NO_TOKENS
    cache = record.cache or _NO_CACHE
    return {
        "id": record.id,
        "time": round(record.ended_at, 1),
        "api": record.api,
        "key": record.key,
        "client": record.client,
        "priority": "background" if record.is_background else "interactive",
        "asked_name": record.asked_name,
        "model": record.model,
        "format": last_try.format if last_try else None,
        "worker": last_try.worker if last_try else None,
        "dropped_messages": record.dropped_messages,
        "machine": last_try.machine if last_try else None,
        "reason": last_try.reason if last_try else "",
        "outcome": record.outcome,
        "status": record.status,
        "error": record.error,
        "error_message": record.error_message,
        "seconds": asdict(record.seconds),
        "predicted_seconds": asdict(last_try.estimate) if last_try else None,
        "attempts": [_try_as_json(each) for each in record.tries],
        "ttft_seconds": record.time_to_first_token,
        "tokens_per_second": record.tokens_per_second,
        "prompt_tokens": tokens.prompt,
        "cached_tokens": tokens.cached,
        "output_tokens": tokens.output,
        "cache_source": cache.source,
        "cache_miss": cache.miss,
        "changed_message": cache.message,
        "reread_tokens": cache.reread_tokens,
    }


def _try_as_json(each: Try) -> dict[str, Any]:
    return {
        "worker": each.worker,
        "machine": each.machine,
        "reason": each.reason,
        "resumes": each.resumes,
        "outcome": each.outcome,
        "cached_tokens": each.cached_tokens,
        "seconds": asdict(each.seconds),
    }


def log_request(record: RequestRecord) -> None:
    """Writes a request's one line in the log."""
    if record.status == 403:
        return  # A refusal is logged by web/refusals.py, at a limited rate.
    line = f"request id={record.id} model={_quoted(record.model)}"
    if record.tries:
        line += f" worker={_quoted(record.tries[-1].worker)}"
    if record.tokens:
        tokens = record.tokens
        line += f" prompt_tokens={tokens.prompt} cached_tokens={tokens.cached} output_tokens={tokens.output}"
    if record.cache and record.cache.reread_tokens:
        line += f" reread_tokens={record.cache.reread_tokens} cache_miss={record.cache.miss}"
    if record.time_to_first_token is not None:
        line += f" ttft={record.time_to_first_token:.3f}s"
    if record.tokens_per_second:
        line += f" tokens/s={record.tokens_per_second:.1f}"
    if len(record.tries) > 1:
        line += _resumes_and_pauses(record.tries)
    line += f" time={record.duration:.3f}s outcome={record.outcome}"
    if record.status:
        line += f" status={record.status} error={_quoted(record.error or '')}"
    if record.key:
        line += f" key={_quoted(record.key)}"
    write_line("INFO", line, record.model)


def _resumes_and_pauses(tries: tuple[Try, ...]) -> str:
    pauses = sum(1 for each in tries if each.outcome == PAUSED)
    resumes = sum(1 for before, after in pairwise(tries) if after.resumes and before.outcome != PAUSED)
    return "".join(f" {name}={count}" for name, count in (("resumes", resumes), ("pauses", pauses)) if count)


def _quoted(text: str) -> str:
    """Quotes a name that could pass for another field or another line."""
    is_one_word = text and text.isprintable() and " " not in text
    return text if is_one_word else repr(text)
