"""The record of one finished request. The metrics, the log and the list of recent requests all listen for these."""

from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from .caches import CacheReport
from .fleet import Estimate
from .logs import write_line

_RECENT = 200


class Try(Struct, frozen=True):
    """One of a request's turns on a worker."""

    worker: str
    machine: str
    format: str
    reason: str  # Why the scheduler chose this worker.
    resumes: bool  # It went on from a reply that broke, where any other try starts from the beginning.
    estimate: Estimate  # What the scheduler expected of it.


class Tokens(Struct, frozen=True):
    prompt: int  # These include the cached ones.
    cached: int
    output: int


class RequestRecord(Struct, frozen=True, kw_only=True):
    """What happened to one request. It holds nothing of the prompt or the reply. Durations are in seconds."""

    id: str
    api: str
    model: str  # The name in the catalog. It is empty if the request got no further than being read.
    is_listed: bool  # Whether it belongs among the recent requests.
    tries: tuple[Try, ...]
    outcome: str  # It is `ok`, `cancelled`, or who was at fault.
    status: int | None  # Of the error, if there was one.
    error: str | None  # The error's code. Its message is left out, because that may quote the prompt.
    ended_at: float  # As Unix time.
    duration: float
    waiting: float  # The time without a worker, which includes `loading`.
    loading: float
    time_to_first_token: float | None
    tokens_per_second: float | None
    tokens: Tokens | None  # It is None if the worker reported no usage.
    cache: CacheReport | None = None  # It is None unless one of the engines finished a single reply.
    dropped_messages: int = 0  # The oldest ones, which were left out so that the chat would fit.

    @property
    def last_try(self) -> Try | None:
        return self.tries[-1] if self.tries else None


Listener = Callable[[RequestRecord], None]


class RecentRequests:
    """The latest records, for /hostler/requests."""

    def __init__(self) -> None:
        self._records: deque[RequestRecord] = deque(maxlen=_RECENT)

    def add(self, record: RequestRecord) -> None:
        if record.is_listed:
            self._records.append(record)

    def as_json(self) -> list[dict[str, Any]]:
        return [_as_json(record) for record in self._records]


def _as_json(record: RequestRecord) -> dict[str, Any]:
    last_try = record.last_try
    tokens = record.tokens or Tokens(0, 0, 0)
    cache = record.cache or CacheReport(source=None)
    decode = 0.0 if record.time_to_first_token is None else record.duration - record.time_to_first_token
    return {
        "id": record.id,
        "time": round(record.ended_at, 1),
        "api": record.api,
        "model": record.model,
        "format": last_try.format if last_try else None,
        "worker": last_try.worker if last_try else None,
        "dropped_messages": record.dropped_messages,
        "machine": last_try.machine if last_try else None,
        "reason": last_try.reason if last_try else "",
        "outcome": record.outcome,
        "error": record.error,
        "seconds": {
            "queue": record.waiting - record.loading,
            "load": record.loading,
            "prefill": max(record.duration - record.waiting - decode, 0),
            "decode": decode,
        },
        "predicted_seconds": asdict(last_try.estimate) if last_try else None,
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


def log_request(record: RequestRecord) -> None:
    """Writes a request's one line in the log."""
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
    resumes = sum(1 for each in record.tries if each.resumes)
    if resumes:
        line += f" resumes={resumes}"
    line += f" time={record.duration:.3f}s outcome={record.outcome}"
    if record.status:
        line += f" status={record.status} error={_quoted(record.error or '')}"
    write_line("INFO", line, record.model)


def _quoted(text: str) -> str:
    """Quotes a name that could pass for another field or another line."""
    is_one_word = text and text.isprintable() and " " not in text
    return text if is_one_word else repr(text)
