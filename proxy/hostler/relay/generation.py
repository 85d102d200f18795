"""The attempt that reads a worker's reply as chunks and passes them to the sink. This is the path of every token."""

from msgspec.structs import replace

from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.chunks import UNREADABLE
from hostler_backends.protocol.request import GENERATING, Json, Request

from ..caches import Conversations, PromptFingerprint
from ..catalog import Selection
from ..errors import HostlerError
from ..fleet import Ticket, Worker
from ..upstream.exchange import Exchange, not_a_reply
from ..variants import Variant
from .attempt import Sink
from .calls import Caller
from .meter import Meter
from .retry import Failure, RetryState
from .transcript import Transcript


class Generation:
    """The `Attempt` for a request in OpenAI's terms. An embeddings or rerank reply passes through it as one chunk."""

    _transcript: Transcript  # There is one from the first try on.

    def __init__(self, request: Request, caller: Caller, sink: Sink, meter: Meter, seen: Conversations) -> None:
        self.usage: Json | None = None  # That of the whole reply, once a worker has reported it.
        self._request = request
        self._caller = caller
        self._sink = sink
        self._meter = meter
        self._seen = seen
        self._fingerprint: PromptFingerprint | None = None
        self._has_tried = False

    @property
    def committed(self) -> bool:
        return self._sink.committed

    @property
    def is_whole(self) -> bool:
        # A worker may die between its finish reason and its usage.
        return self._has_tried and self._transcript.is_whole

    def candidates(self, selection: Selection) -> list[Variant]:
        variants = selection.able_to(self._request.needs)
        if self.committed:
            return self._transcript.resume_candidates(variants, selection.has_selector)
        return variants

    def ticket(self, variants: list[Variant], state: RetryState) -> Ticket:
        if self._fingerprint is None and self._is_worth_a_fingerprint(variants):
            self._fingerprint = PromptFingerprint.of(self._request)
        return Ticket(
            arrived=self._meter.arrived,
            variants=variants,
            avoided_workers=state.avoided_workers,
            fingerprint=self._fingerprint,
            alone=state.alone or all(variant.adapter.needs_worker_alone(self._request) for variant in variants),
            keep_alive=self._request.keep_alive,
        )

    def _is_worth_a_fingerprint(self, variants: list[Variant]) -> bool:
        """Says whether the request has one conversation, and there are several workers or slots that it could go to."""
        if self._request.kind not in GENERATING or Ability.CHOICES in self._request.needs:
            return False
        first = variants[0]
        return len(variants) > 1 or first.settings.replicas > 1 or first.info is not None

    async def run(self, worker: Worker, state: RetryState) -> None:
        request = self._request
        if state.without_limit:
            request = replace(request, max_tokens=None, max_completion_tokens=None)
        splice = None
        if self.committed:
            request, splice = self._transcript.resume(request)
        else:
            self.usage = None
            self._sink.begin(worker)
            self._transcript = Transcript(request, worker.variant)
            self._has_tried = True

        caller = self._caller
        async with worker.cache.use(self._fingerprint, request, caller.saves_cache) as slot:
            exchange = Exchange(
                worker.upstream, request, caller.request_id, caller.via, slot.number, caller.saves_cache
            )
            try:
                with exchange:
                    while chunks := await exchange.read():
                        slot.answered = True
                        if splice:
                            chunks = splice.join(chunks)
                        for chunk in chunks:
                            self.usage = chunk.usage or self.usage
                        self._meter.observe(chunks)
                        if self._sink.streams:
                            self._transcript.record(chunks)
                        await self._sink.write(chunks)
                        slot.reply_room -= len(chunks)
                        if slot.reply_room <= 0:
                            await worker.cache.grow(slot)
            except UNREADABLE:
                # Some of a chunk's values are decoded only by the splice or the writer.
                raise not_a_reply(worker.id) from None
            slot.usage = self.usage
        # Of any other server, Hostler doesn't know what it has kept.
        if self._fingerprint and self.usage and worker.cache.is_engine:
            model = worker.variant.model
            self._meter.cache = self._seen.report(model, self._request, self._fingerprint, slot, worker.cache.layout)

    def failure(self, error: HostlerError, worker: Worker | None) -> Failure:
        limits = (self._request.max_tokens, self._request.max_completion_tokens)
        return Failure(
            error=error,
            worker=worker,
            committed=self.committed,
            obstacle=self._transcript.obstacle if self.committed else None,
            token_limits=[limit for limit in limits if limit],
        )
