"""Measures one request, and records it once at its end."""

import time
from typing import Any

from hostler_backends.protocol.chunks import Chunk
from hostler_backends.protocol.usage import cached_tokens, token_count

from ..errors import HostlerError
from ..fleet import Worker
from ..logs import write_line
from ..metrics import Metrics, Series


class Meter:
    def __init__(self, metrics: Metrics, api: str, request_id: str) -> None:
        self.request_id = request_id
        self.arrived = time.monotonic()
        self.model = ""  # the resolved name, once there is one
        self.worker: Worker | None = None
        self.listed = True  # among the recent requests
        self._metrics, self._api = metrics, api
        self._queued = self._loading = self._ended = self._speed = 0.0
        self._reason = self._outcome = self._error = ""
        self._resumes = 0
        self._reset()

    def _reset(self) -> None:
        self.usage: dict[str, Any] | None = None
        self._outputs = 0
        self._first = self._last = self._finished = 0.0

    def leased(self, worker: Worker, waited: float, reason: str = "", resumes: bool = False) -> None:
        if self.worker:
            series = self._metrics.series(self.model, self.worker.variant.format)
            (series.resumes if resumes else series.retries).inc()
        self.worker = worker
        self._queued, self._reason = self._queued + waited, reason
        if worker.ready_at:  # the part of the wait in which it was loading
            self._loading += max(worker.ready_at - max(worker.started_at, time.monotonic() - waited), 0)
        self._resumes += resumes
        if not resumes:
            self._reset()

    def observe(self, chunks: list[Chunk]) -> None:
        now = time.monotonic()
        for chunk in chunks:
            if chunk.has_output:
                self._outputs += 1
                self._first, self._last = self._first or now, now
            if chunk.choices:
                self._finished = now
            self.usage = chunk.usage or self.usage

    def record(self, error: HostlerError | None, client_left: bool = False) -> None:
        outcome = "cancelled" if client_left else error.culprit if error else "ok"
        labels = (self.model, self.worker.variant.format if self.worker else "")
        self._ended, self._outcome, self._error = time.monotonic(), outcome, error.code[:40] if error else ""
        duration = self._ended - self.arrived
        if self.listed:
            self._metrics.recent.append(self)
        self._metrics.requests(*labels, self._api, outcome).inc()
        line = f"request id={self.request_id} model={_word(self.model)}"
        if self.worker:
            series = self._metrics.series(*labels)
            series.duration.observe(duration)
            series.queue.observe(self._queued)
            line += f" worker={_word(self.worker.id)}{self._record_tokens(series)}{self._record_speed(series)}"
        line += f" resumes={self._resumes}" if self._resumes else ""
        # An error's message may quote the prompt, so only its status and code go here.
        failure = f" status={error.status} error={_word(self._error)}" if error else ""
        write_line("INFO", f"{line} time={duration:.3f}s outcome={outcome}{failure}", self.model)

    def summary(self) -> dict[str, Any]:
        """For the list of recent requests."""
        decode = self._ended - self._first if self._first else 0
        waited = self._queued if self.worker else self._ended - self.arrived
        prefill = max(self._ended - self.arrived - waited - decode, 0)
        return {
            "id": self.request_id,
            "time": round(time.time() - (time.monotonic() - self._ended), 1),
            "api": self._api,
            "model": self.model,
            "format": self.worker.variant.format if self.worker else None,
            "worker": self.worker.id if self.worker else None,
            "reason": self._reason,
            "outcome": self._outcome,
            "error": self._error or None,
            "seconds": {"queue": waited - self._loading, "load": self._loading, "prefill": prefill, "decode": decode},
            "ttft_seconds": self._first - self.arrived if self._first else None,
            "tokens_per_second": self._speed or None,
            "prompt_tokens": token_count(self.usage, "prompt_tokens"),
            "cached_tokens": cached_tokens(self.usage),
            "output_tokens": token_count(self.usage, "completion_tokens"),
        }

    def _record_tokens(self, series: Series) -> str:
        if self.usage is None:
            return ""
        prompt, generated = token_count(self.usage, "prompt_tokens"), token_count(self.usage, "completion_tokens")
        cached = cached_tokens(self.usage)
        series.prompt_tokens.inc(prompt)
        series.cached_tokens.inc(cached)
        series.generation_tokens.inc(generated)
        return f" prompt_tokens={prompt} cached_tokens={cached} output_tokens={generated}"

    def _record_speed(self, series: Series) -> str:
        if not self._outputs:
            return ""
        series.time_to_first_token.observe(self._first - self.arrived)
        words = f" ttft={self._first - self.arrived:.3f}s"
        tokens = token_count(self.usage, "completion_tokens") or self._outputs
        # A token that showed no text, such as the end-of-reply one, came with the finish reason.
        seconds = (self._finished if tokens > self._outputs else self._last) - self._first
        if tokens > 1 and seconds > 0:
            self._speed = (tokens - 1) / seconds
            series.tokens_per_second.observe(self._speed)
            words += f" tokens/s={self._speed:.1f}"
        return words


def _word(text: str) -> str:
    """Quotes a name that could pass for another field or another line."""
    return text if text.isprintable() and text and " " not in text else repr(text)
