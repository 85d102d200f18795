"""Times one request while it runs, and makes its record at the end."""

import time
from collections.abc import Sequence

from hostler_backends.protocol.chunks import Chunk
from hostler_backends.protocol.request import Json
from hostler_backends.protocol.usage import cached_tokens, token_count

from ..caches import CacheReport
from ..errors import HostlerError
from ..fleet import Grant, State
from ..fleet.costs import load_seconds
from ..fleet.states import WorkerGroup
from ..records import RequestRecord, Tokens, Try
from ..upstream.activity import OpenRequest
from ..upstream.feed import Progress

_LONGEST_CODE = 40  # A worker's own error code is passed on, and may be any text.


class Meter:
    """The stopwatch of one request. It only watches: nothing that the client gets depends on it."""

    def __init__(self, api: str, request_id: str, peer: str = "") -> None:
        self.arrived = time.monotonic()
        self.request_id = request_id
        self.peer = peer  # The Hostler that has forwarded the request, if one has.
        self.waiting_for: Sequence[WorkerGroup] = ()  # The groups that could serve it, while it has no worker.
        self.on_worker: OpenRequest | None = None  # Its current try, once that has been sent.
        self.model = ""  # The name in the catalog, once the relay has looked it up.
        self.dropped_messages = 0
        self.is_listed = True
        self.cache: CacheReport | None = None
        self._api = api
        self._tries: list[Try] = []
        self._waiting = 0.0
        self._loading = 0.0
        self._forget_reply()

    def _forget_reply(self) -> None:
        self._usage: Json | None = None
        self._output_chunks = 0
        self._first_output_at = 0.0
        self._last_output_at = 0.0
        self._last_choice_at = 0.0

    def begin_try(self, grant: Grant, asked_at: float, resumes: bool) -> None:
        """Notes that the request has got the worker that it asked for at `asked_at`."""
        worker = grant.worker
        variant = worker.variant
        self.waiting_for = ()
        self._end_try()
        self._tries.append(Try(worker.id, variant.machine, variant.format, grant.reason, resumes, grant.estimate))
        self._waiting += time.monotonic() - asked_at
        if worker.ready_at is not None and worker.ready_at > asked_at:
            self._loading += worker.ready_at - max(worker.started_at, asked_at)
        if not resumes:
            self._forget_reply()

    def _end_try(self) -> None:
        """Counts the time that the last try spent in another Hostler's queue, or waiting for a load there."""
        request = self.on_worker
        self.on_worker = None
        if request and request.far_phases:
            has_own_output = self._first_output_at > request.opened_at
            until = self._first_output_at if has_own_output else time.monotonic()
            loading = request.far_seconds("load", until)
            self._loading += loading
            self._waiting += loading + request.far_seconds("queue", until)

    def add_wait(self, seconds: float) -> None:
        """Notes a wait on the worker itself, for room in its KV pool."""
        self._waiting += seconds

    def observe(self, chunks: list[Chunk]) -> None:
        now = time.monotonic()
        for chunk in chunks:
            if chunk.has_output:
                self._output_chunks += 1
                self._first_output_at = self._first_output_at or now
                self._last_output_at = now
            if chunk.choices:
                self._last_choice_at = now
            if chunk.usage:
                self._usage = chunk.usage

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
        if self._output_chunks and not request.unread_tokens:
            return Progress("decode")
        return Progress(next(reversed(request.far_phases), "prefill"), request.share)

    def record(self, error: HostlerError | None, client_left: bool = False) -> RequestRecord:
        self._end_try()
        duration = time.monotonic() - self.arrived
        outcome = "ok"
        if client_left:
            outcome = "cancelled"
        elif error:
            outcome = error.culprit
        tokens = self._tokens()
        return RequestRecord(
            id=self.request_id,
            api=self._api,
            model=self.model,
            is_listed=self.is_listed,
            tries=tuple(self._tries),
            outcome=outcome,
            status=error.status if error else None,
            error=error.code[:_LONGEST_CODE] if error else None,
            ended_at=time.time(),
            duration=duration,
            waiting=self._waiting if self._tries else duration,
            loading=self._loading,
            time_to_first_token=self._first_output_at - self.arrived if self._output_chunks else None,
            tokens_per_second=self._decoding_speed(tokens),
            tokens=tokens,
            cache=self.cache,
            dropped_messages=self.dropped_messages,
        )

    def _tokens(self) -> Tokens | None:
        usage = self._usage
        if usage is None:
            return None
        return Tokens(
            token_count(usage, "prompt_tokens"), cached_tokens(usage), token_count(usage, "completion_tokens")
        )

    def _decoding_speed(self, tokens: Tokens | None) -> float | None:
        """Returns the tokens a second after the first. Without a count from the worker, each chunk is one token."""
        if not self._output_chunks:
            return None
        count = tokens.output if tokens and tokens.output else self._output_chunks
        # A token that shows no text, such as the one that ends a reply, comes with the finish reason.
        last_token_at = self._last_choice_at if count > self._output_chunks else self._last_output_at
        seconds = last_token_at - self._first_output_at
        return (count - 1) / seconds if count > 1 and seconds > 0 else None


OpenMeters = set[Meter]
"""The meters of the requests that have not ended."""
