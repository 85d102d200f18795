"""Prometheus metrics. Every label value comes from the catalog or the fleet, never from a client."""

from collections import Counter as Tally
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from .fleet import Fleet, State, Worker

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_TOKENS_PER_SECOND = (1, 2, 3, 5, 7.5, 10, 15, 20, 30, 40, 50, 65, 80, 100, 150, 200, 300, 500, 1000)
_VARIANT = ("model", "format")
_WORKER = (*_VARIANT, "worker")


def _labels(worker: Worker) -> tuple[str, str, str]:
    return worker.variant.model, worker.variant.format, worker.id


class Finished(Protocol):
    def summary(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Series:
    """The metrics of requests to one model in one format."""

    time_to_first_token: Histogram
    tokens_per_second: Histogram
    duration: Histogram
    queue: Histogram
    prompt_tokens: Counter
    cached_tokens: Counter
    generation_tokens: Counter
    retries: Counter
    resumes: Counter


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self.recent: deque[Finished] = deque(maxlen=200)
        self._lost: set[tuple[str, str, str]] = set()
        self._families = Series(
            self._histogram("time_to_first_token_seconds", "From arrival to the first output"),
            self._histogram("output_tokens_per_second", "Decoding speed", _TOKENS_PER_SECOND),
            self._histogram("request_duration_seconds", "From arrival to the end of the reply"),
            self._histogram("queue_seconds", "Waiting for a worker, its load included"),
            self._counter("prompt_tokens", "Prompt tokens, cached ones included"),
            self._counter("cached_prompt_tokens", "Prompt tokens that came from a cache"),
            self._counter("generation_tokens", "Tokens generated"),
            self._counter("retries", "Tries that failed here and were made again"),
            self._counter("resumes", "Streams that broke here and were continued"),
        )
        # Looking labels up costs more than counting does.
        self.series = cache(self._series)
        self.requests = cache(self._counter("requests", "Finished requests", (*_VARIANT, "api", "outcome")).labels)
        self._starts = self._counter("worker_starts", "Worker processes started")
        self._failures = self._counter("worker_failures", "Workers that crashed, hung or could not start")
        self._evictions = self._counter("evictions", "Workers that had to make room for another model")
        self._load = self._histogram("worker_load_seconds", "From a worker's spawn to its first token")

    def watch(self, fleet: Fleet) -> None:
        self._registry.register(_FleetGauges(fleet, self._lost))

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def worker_started(self, worker: Worker) -> None:
        self._lost.discard(_labels(worker))
        self._starts.labels(*_labels(worker)[:2]).inc()
        for counter in (self._failures, self._evictions):  # from 0, or the first one would be no increase
            counter.labels(*_labels(worker)[:2])

    def worker_evicted(self, worker: Worker) -> None:
        self._evictions.labels(*_labels(worker)[:2]).inc()

    def worker_loaded(self, worker: Worker, seconds: float) -> None:
        self._load.labels(*_labels(worker)[:2]).observe(seconds)

    def worker_lost(self, worker: Worker) -> None:
        self._lost.add(_labels(worker))
        self._failures.labels(*_labels(worker)[:2]).inc()

    def _series(self, model: str, kind: str) -> Series:
        return Series(*(family.labels(model, kind) for family in vars(self._families).values()))

    def _counter(self, name: str, meaning: str, labels: tuple[str, ...] = _VARIANT) -> Counter:
        return Counter(f"hostler_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
        return Histogram(f"hostler_{name}", meaning, _VARIANT, buckets=buckets, registry=self._registry)


class _FleetGauges(Collector):
    """Read from the fleet at each scrape, so that they can't drift from it."""

    def __init__(self, fleet: Fleet, lost: set[tuple[str, str, str]]) -> None:
        self._fleet, self._lost = fleet, lost

    def collect(self) -> Iterator[GaugeMetricFamily]:
        workers = {_labels(worker): worker for worker in self._fleet.workers.values()}
        self._lost -= {key for key in self._lost if key[:2] not in self._fleet.troubled}
        up = dict.fromkeys(self._lost, 0) | {key: int(worker.state is State.READY) for key, worker in workers.items()}
        queued = Tally({key[:2]: 0 for key in workers})
        queued.update((waiter.pools[0].variant.model, waiter.pools[0].variant.format) for waiter in self._fleet.waiters)
        gauges = (
            ("worker_up", "1 for a worker that takes requests", _WORKER, up),
            ("requests_in_flight", "Requests on a worker", _WORKER, {k: w.in_flight for k, w in workers.items()}),
            ("requests_queued", "Requests waiting for a worker", _VARIANT, queued),
            ("memory_reserved_bytes", "Memory set aside for workers", (), {(): self._fleet.reserved_bytes}),
            ("memory_budget_bytes", "Memory that all workers may use", (), {(): self._fleet.budget_bytes}),
        )
        for name, meaning, labels, values in gauges:
            family = GaugeMetricFamily(f"hostler_{name}", meaning, labels=labels)
            for key, value in values.items():
                family.add_metric(key, value)
            yield family
