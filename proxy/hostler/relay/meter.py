"""Times one request while it runs, and makes its record at the end."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import astuple

from hostler_backends.protocol.chunks import Chunk
from hostler_backends.protocol.request import Json
from hostler_backends.protocol.usage import cached_tokens, token_count

from ..caches import CacheReport
from ..errors import HostlerError
from ..fleet import Grant, State, Worker
from ..fleet.costs import load_seconds
from ..fleet.states import WorkerGroup
from ..records import PAUSED, Phases, RequestRecord, Tokens, Try
from ..upstream.activity import OpenRequest
from ..upstream.feed import Progress
from ..upstream.upstream import Sender

_LONGEST_CODE = 40  # A worker's own error code is passed on, and may be any text.


@dataclass(slots=True)
class _OpenTry:
    """The try that is running. Times are on the monotonic clock."""

    grant: Grant
    resumes: bool
    waited: float  # The seconds before its prefill began, which include `loaded`.
    loaded: float
    first_output_at: float = 0
    cached_tokens: int | None = None


class Meter:
    """The stopwatch of one request. It only watches: nothing that the client gets depends on it.

    Each try has the time from the end of the one before it, or from the request's arrival, to its own end.
    """

    def __init__(self, api: str, sender: Sender) -> None:
        self.arrived = time.monotonic()
        self.api = api
        self.sender = sender
        self.waiting_for: Sequence[WorkerGroup] = ()  # The groups that could serve it, while it has no worker.
        self.on_worker: OpenRequest | None = None  # Its current try, once that has been sent.
        self.asked_name = ""
        self.model = ""  # The name in the catalog, once the relay has looked it up.
        self.dropped_messages = 0
        self.is_listed = True
        self.cache: CacheReport | None = None
        self._tries: list[Try] = []
        self._open_try: _OpenTry | None = None
        self._last_try_ended_at = self.arrived
        self._forget_reply()

    @property
    def worker(self) -> Worker | None:
        return self._open_try.grant.worker if self._open_try else None

    @property
    def is_paused(self) -> bool:
        return self._open_try is None and bool(self._tries) and self._tries[-1].outcome == PAUSED

    def _forget_reply(self) -> None:
        self._usage: Json | None = None
        self.output_chunks = 0
        self._first_output_at = 0.0
        self._last_output_at = 0.0
        self._last_choice_at = 0.0
        self._paused_seconds = 0.0  # They are left out of the speed.

    def begin_try(self, grant: Grant, resumes: bool) -> None:
        """Notes that the request has got a worker."""
        worker = grant.worker
        since = self._last_try_ended_at
        loaded = 0.0
        if worker.ready_at is not None and worker.ready_at > since:
            loaded = worker.ready_at - max(worker.started_at, since)
        if not resumes:
            self._forget_reply()
        self.waiting_for = ()
        self._open_try = _OpenTry(grant, resumes, time.monotonic() - since, loaded)

    def end_try(self, outcome: str) -> None:
        """Ends the running try, if there is one."""
        running = self._open_try
        if running is None:
            return
        now = time.monotonic()
        output_at = running.first_output_at or now
        if self.on_worker and self.on_worker.far_phases:
            # Another Hostler has had it in its queue, or has loaded the model.
            far_load = self.on_worker.far_seconds("load", output_at)
            running.loaded += far_load
            running.waited += far_load + self.on_worker.far_seconds("queue", output_at)
        prefill = max(output_at - self._last_try_ended_at - running.waited, 0)
        seconds = Phases(running.waited - running.loaded, running.loaded, prefill, now - output_at)
        grant = running.grant
        variant = grant.worker.variant
        place = (grant.worker.id, variant.machine, variant.format, grant.reason)
        self._tries.append(
            Try(*place, running.resumes, grant.estimate, seconds, outcome[:_LONGEST_CODE], running.cached_tokens)
        )
        self._open_try = None
        self.on_worker = None
        self._last_try_ended_at = now

    def add_wait(self, seconds: float) -> None:
        """Notes a wait on the worker itself, for room in its KV pool."""
        if self._open_try:
            self._open_try.waited += seconds

    def note_cached(self, tokens: int) -> None:
        """Notes what the running try's worker has reused. A resumed reply's usage tells only of the first try."""
        if self._open_try:
            self._open_try.cached_tokens = tokens

    def observe(self, chunks: list[Chunk]) -> None:
        now = time.monotonic()
        for chunk in chunks:
            if chunk.has_output:
                self.output_chunks += 1
                self._first_output_at = self._first_output_at or now
                if self._open_try and not self._open_try.first_output_at:
                    self._begin_output(self._open_try, now)
                self._last_output_at = now
            if chunk.choices:
                self._last_choice_at = now
            if chunk.usage:
                self._usage = chunk.usage

    def _begin_output(self, running: _OpenTry, now: float) -> None:
        running.first_output_at = now
        if self._tries and self._tries[-1].outcome == PAUSED and self._last_output_at:
            self._paused_seconds += now - self._last_output_at

    def progress(self) -> Progress:
        """Says what is happening to the request now."""
        for group in self.waiting_for:
            for worker in group.workers:
                if worker.state is State.STARTING:
                    expected = load_seconds(group)
                    share = (time.monotonic() - worker.started_at) / expected if expected else 1
                    return Progress("load", share if share < 1 else None)
        request = self.on_worker
        if self.waiting_for or request is None:
            return Progress("queue")
        if self.output_chunks and not request.unread_tokens:
            return Progress("decode")
        return Progress(next(reversed(request.far_phases), "prefill"), request.share)

    def record(
        self, error: HostlerError | None, client_left: bool = False, message: str | None = None
    ) -> RequestRecord:
        """Ends the request. `message` is what may be kept of the error's."""
        outcome = "ok"
        if client_left:
            outcome = "cancelled"
        elif error:
            outcome = error.culprit
        has_last_try = self._open_try is not None
        self.end_try(error.code if error else outcome)
        ended_at = self._last_try_ended_at if has_last_try else time.monotonic()
        tokens = self._tokens()
        return RequestRecord(
            id=self.sender.request_id,
            api=self.api,
            key=self.sender.rights.name,
            client=self.sender.client,
            is_background=self.sender.is_background,
            asked_name=self.asked_name,
            model=self.model,
            is_listed=self.is_listed,
            tries=tuple(self._tries),
            outcome=outcome,
            status=error.status if error else None,
            error=error.code[:_LONGEST_CODE] if error else None,
            error_message=message,
            ended_at=time.time(),
            duration=ended_at - self.arrived,
            seconds=self._total_phases(last_wait=ended_at - self._last_try_ended_at),
            time_to_first_token=self._first_output_at - self.arrived if self.output_chunks else None,
            tokens_per_second=self._decoding_speed(tokens),
            tokens=tokens,
            cache=self.cache,
            dropped_messages=self.dropped_messages,
        )

    def _total_phases(self, last_wait: float) -> Phases:
        if len(self._tries) == 1 and not last_wait:
            return self._tries[0].seconds
        parts = [Phases(queue=last_wait), *(each.seconds for each in self._tries)]
        return Phases(*map(sum, zip(*map(astuple, parts), strict=True)))

    def _tokens(self) -> Tokens | None:
        usage = self._usage
        if usage is None:
            return None
        return Tokens(
            token_count(usage, "prompt_tokens"), cached_tokens(usage), token_count(usage, "completion_tokens")
        )

    def _decoding_speed(self, tokens: Tokens | None) -> float | None:
        """Returns the tokens a second after the first. Without a count from the worker, each chunk is one token."""
        if not self.output_chunks:
            return None
        count = tokens.output if tokens and tokens.output else self.output_chunks
        # A token that shows no text, such as the one that ends a reply, comes with the finish reason.
        last_token_at = self._last_choice_at if count > self.output_chunks else self._last_output_at
        seconds = last_token_at - self._first_output_at - self._paused_seconds
        return (count - 1) / seconds if count > 1 and seconds > 0 else None


OpenMeters = set[Meter]
"""The meters of the requests that have not ended."""
