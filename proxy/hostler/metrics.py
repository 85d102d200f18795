"""Prometheus metrics. Every label's value comes from the config or the fleet, and never from a client."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from .caches import Miss
from .fleet import FAILURES, End, Fleet, State, Worker
from .output import output
from .records import PAUSED, RequestRecord
from .variants import Machine

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_TOKENS_PER_SECOND = (1, 2, 3, 5, 7.5, 10, 15, 20, 30, 40, 50, 65, 80, 100, 150, 200, 300, 500, 1000)
_VARIANT_LABELS = ("model", "format")
_WORKER_LABELS = (*_VARIANT_LABELS, "worker")

_Labels = tuple[str, ...]


def _variant_labels(worker: Worker) -> _Labels:
    return worker.variant.model, worker.variant.format


def _worker_labels(worker: Worker) -> _Labels:
    return *_variant_labels(worker), worker.id


@dataclass(frozen=True, kw_only=True)
class _RequestMetrics:
    """The metrics of requests that reached a worker: either the families, or their series for one model and format."""

    time_to_first_token: Histogram
    tokens_per_second: Histogram
    duration: Histogram
    queue: Histogram
    retries: Counter
    resumes: Counter
    pauses: Counter

    def labelled(self, model: str, kind: str) -> "_RequestMetrics":
        return _RequestMetrics(**{name: family.labels(model, kind) for name, family in vars(self).items()})


class Metrics:
    """Counts finished requests and what happens to workers, and reads the gauges from the fleet."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._lost_workers: set[_Labels] = set()
        families = _RequestMetrics(
            time_to_first_token=self._histogram("time_to_first_token_seconds", "From arrival to the first output"),
            tokens_per_second=self._histogram("output_tokens_per_second", "Decoding speed", _TOKENS_PER_SECOND),
            duration=self._histogram("request_duration_seconds", "From arrival to the end of the reply"),
            queue=self._histogram("queue_seconds", "Waiting for a worker, its load included"),
            retries=self._counter("retries", "Tries that failed here and were made again"),
            resumes=self._counter("resumes", "Streams that broke here and were continued"),
            pauses=self._counter("pauses", "Background requests that made way here"),
        )
        by_key = (*_VARIANT_LABELS, "key")
        tokens = (
            self._counter("prompt_tokens", "Prompt tokens, cached ones included", by_key),
            self._counter("cached_prompt_tokens", "Prompt tokens that came from a cache", by_key),
            self._counter("generation_tokens", "Tokens generated", by_key),
        )
        self._refusals = self._counter("refusals", "Requests refused for who has sent them", ("reason", "key"))
        self._requests = self._counter("requests", "Finished requests", (*_VARIANT_LABELS, "api", "outcome"))
        self._reread = self._counter(
            "reread_prompt_tokens", "Prompt tokens that an earlier turn had read", (*_VARIANT_LABELS, "reason")
        )
        # Looking a series up by its labels costs more than counting does.
        self._series = cache(families.labelled)
        self._token_series = cache(lambda *labels: [family.labels(*labels) for family in tokens])
        self._on_machine = cache(self._counter("machine_requests", "Requests by where they ended", ("machine",)).labels)
        self._starts = self._counter("worker_starts", "Worker processes started")
        self._failures = self._counter("worker_failures", "Workers that crashed, hung or could not start")
        self._exits = self._counter("worker_exits", "Worker processes that ended", (*_VARIANT_LABELS, "reason"))
        self._evictions = self._counter("evictions", "Workers that had to make room for another model")
        self._load = self._histogram("worker_load_seconds", "From a worker's spawn to its first token")

    def watch(self, fleet: Fleet, machines: Callable[[], list[Machine]], dropped_records: Callable[[], int]) -> None:
        self._registry.register(_FleetGauges(fleet, machines, self._lost_workers, dropped_records))

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def request_finished(self, record: RequestRecord) -> None:
        last_try = record.last_try
        self._requests.labels(record.model, last_try.format if last_try else "", record.api, record.outcome).inc()
        if last_try is None:
            return
        self._on_machine(last_try.machine).inc()
        for failed, following in pairwise(record.tries):
            series = self._series(record.model, failed.format)
            counter = series.resumes if following.resumes else series.retries
            (series.pauses if failed.outcome == PAUSED else counter).inc()
        series = self._series(record.model, last_try.format)
        series.duration.observe(record.duration)
        series.queue.observe(record.seconds.queue + record.seconds.load)
        prompt_tokens, cached_tokens, output_tokens = self._token_series(record.model, last_try.format, record.key)
        if record.tokens:
            prompt_tokens.inc(record.tokens.prompt)
            cached_tokens.inc(record.tokens.cached)
            output_tokens.inc(record.tokens.output)
        if record.cache and record.cache.reread_tokens:
            self._reread.labels(record.model, last_try.format, record.cache.miss).inc(record.cache.reread_tokens)
        if record.time_to_first_token is not None:
            series.time_to_first_token.observe(record.time_to_first_token)
        if record.tokens_per_second:
            series.tokens_per_second.observe(record.tokens_per_second)

    def request_refused(self, reason: str, key_name: str) -> None:
        self._refusals.labels(reason, key_name).inc()

    def worker_started(self, worker: Worker) -> None:
        labels = _variant_labels(worker)
        self._lost_workers.discard(_worker_labels(worker))
        self._starts.labels(*labels).inc()
        # These series start at 0, or Prometheus would not see their first count as an increase.
        self._failures.labels(*labels)
        self._evictions.labels(*labels)
        for end in End:
            self._exits.labels(*labels, end)
        for miss in set(Miss) - {Miss.FIRST_TURN}:
            self._reread.labels(*labels, miss)

    def worker_evicted(self, worker: Worker) -> None:
        self._evictions.labels(*_variant_labels(worker)).inc()

    def worker_loaded(self, worker: Worker, seconds: float) -> None:
        self._load.labels(*_variant_labels(worker)).observe(seconds)

    def worker_ended(self, worker: Worker, end: End) -> None:
        self._exits.labels(*_variant_labels(worker), end).inc()
        if end in FAILURES:
            self._lost_workers.add(_worker_labels(worker))
            self._failures.labels(*_variant_labels(worker)).inc()

    def _counter(self, name: str, meaning: str, labels: _Labels = _VARIANT_LABELS) -> Counter:
        return Counter(f"hostler_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
        return Histogram(f"hostler_{name}", meaning, _VARIANT_LABELS, buckets=buckets, registry=self._registry)


class _FleetGauges(Collector):
    """The gauges. They are read from the fleet at each scrape, so that they can't drift from it."""

    def __init__(
        self,
        fleet: Fleet,
        machines: Callable[[], list[Machine]],
        lost_workers: set[_Labels],
        dropped_records: Callable[[], int],
    ) -> None:
        self._dropped_records = dropped_records
        self._machines = machines
        self._fleet = fleet
        self._lost_workers = lost_workers

    def collect(self) -> Iterator[GaugeMetricFamily | CounterMetricFamily]:
        fleet = self._fleet
        in_flight = {_worker_labels(worker): worker.in_flight for worker in fleet.workers.values()}
        yield _gauge("worker_up", "1 for a worker that takes requests", _WORKER_LABELS, self._up())
        yield _gauge("requests_in_flight", "Requests on a worker", _WORKER_LABELS, in_flight)
        yield _gauge("requests_queued", "Requests waiting for a worker", _VARIANT_LABELS, self._queued())
        yield _gauge("memory_reserved_bytes", "Memory set aside for workers", (), {(): fleet.reserved_bytes})
        yield _gauge("memory_budget_bytes", "Memory that all workers may use", (), {(): fleet.budget_bytes})
        machines = self._machines()
        up = {(machine.name,): int(machine.problem is None) for machine in machines}
        yield _gauge("machine_up", "1 for a machine that answers", ("machine",), up)
        on_machines = Tally({(machine.name,): 0 for machine in machines})
        for worker in fleet.workers.values():
            on_machines[(worker.variant.machine,)] += worker.in_flight
        yield _gauge("machine_requests_in_flight", "This Hostler's requests on a machine", ("machine",), on_machines)
        written = fleet.saved_caches.written_bytes
        yield CounterMetricFamily("hostler_cache_written_bytes", "Bytes of conversations saved to the disk", written)
        yield CounterMetricFamily("hostler_log_lines_dropped", "Lines that could not be logged", output.dropped_lines)
        dropped = self._dropped_records()
        yield CounterMetricFamily("hostler_history_rows_dropped", "Requests that the history could not take", dropped)

    def _up(self) -> dict[_Labels, int]:
        """A worker that was lost stays at 0, for an alert to see, until it is replaced or its model is unloaded."""
        crashed = self._fleet.crashed_variants
        self._lost_workers -= {labels for labels in self._lost_workers if labels[:2] not in crashed}
        up = dict.fromkeys(self._lost_workers, 0)
        for worker in self._fleet.workers.values():
            up[_worker_labels(worker)] = 1 if worker.state is State.READY else 0
        return up

    def _queued(self) -> Tally[_Labels]:
        queued = Tally({_variant_labels(worker): 0 for worker in self._fleet.workers.values()})
        for waiter in self._fleet.waiters:
            preferred = waiter.group.variant
            queued[preferred.model, preferred.format] += 1
        return queued


def _gauge(name: str, meaning: str, label_names: _Labels, values: Mapping[Any, int]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"hostler_{name}", meaning, labels=label_names)
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
