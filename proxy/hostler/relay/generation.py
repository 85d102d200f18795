"""The attempt that reads a worker's reply as chunks and passes them to the sink. This is the path of every token."""

import time
from functools import partial

from msgspec.structs import replace

from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.chunks import UNREADABLE
from hostler_backends.protocol.request import Json, Request

from ..caches import Conversations, PromptFingerprint, SlotUse
from ..catalog import Selection
from ..errors import HostlerError
from ..fleet import Ticket, Worker
from ..offload import offload
from ..upstream.exchange import Exchange
from ..upstream.transfer import not_a_reply
from ..upstream.upstream import Sender
from ..variants import Variant
from .attempt import Sink
from .held_calls import HeldCalls
from .infill import spell_infill
from .lengths import check_length, long_enough
from .meter import Meter
from .retry import Failure, RetryState
from .splice import Splice
from .transcript import Transcript, obstacle_of


class Generation:
    """The `Attempt` for a chat or a text completion."""

    _transcript: Transcript  # There is one from the first try on.

    def __init__(self, request: Request, sender: Sender, sink: Sink, meter: Meter, seen: Conversations) -> None:
        self.kind = request.kind
        self.usage: Json | None = None
        self._request = request
        self._sender = sender
        self._sink = sink
        self._meter = meter
        self._seen = seen
        self._fingerprint: PromptFingerprint | None = None
        self._has_tried = False
        self._variants: list[Variant] = []  # Those that could run the current try.
        self._has_selector = False

    @property
    def committed(self) -> bool:
        return self._sink.committed

    @property
    def is_whole(self) -> bool:
        # A worker may die between its finish reason and its usage.
        return self._has_tried and self._transcript.is_whole

    async def candidates(self, selection: Selection) -> list[Variant]:
        variants = selection.able_to(self._request.needs, self._request.needed_for)
        self._has_selector = selection.has_selector
        if self.committed:
            return self._transcript.resume_candidates(variants, selection.has_selector)
        return await long_enough(variants, self._request)

    async def ticket(self, variants: list[Variant], state: RetryState) -> Ticket:
        self._variants = variants
        if self._fingerprint is None and self._is_worth_a_fingerprint(variants):
            self._fingerprint = await offload(self._request.size, PromptFingerprint.of, self._request)
        return Ticket(
            arrived=self._meter.arrived,
            variants=variants,
            avoided_workers=state.avoided_workers,
            fingerprint=self._fingerprint,
            alone=state.alone or all(variant.adapter.needs_worker_alone(self._request) for variant in variants),
            keep_alive=self._request.keep_alive,
            size=self._request.size,
            token_limit=self._request.token_limit,
            peer=self._sender.peer,
        )

    def _is_worth_a_fingerprint(self, variants: list[Variant]) -> bool:
        """Says whether the request has one conversation, and there are several workers or slots that it could go to."""
        if Ability.CHOICES in self._request.needs:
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

        request = await spell_infill(worker, request)
        await check_length(worker, request)
        asked_at = time.monotonic()
        claim = await worker.cache.admit(self._fingerprint, request, self._is_fragile(worker.variant))
        self._meter.add_wait(time.monotonic() - asked_at)
        try:
            async with worker.cache.use(self._fingerprint, request, self._sender.saves_cache) as slot:
                await self._pass_reply_on(worker, request, slot, splice)
                slot.usage = self.usage
        except UNREADABLE:
            # Some of a chunk's values are decoded only by the splice or the writer.
            raise not_a_reply(worker.id) from None
        finally:
            worker.cache.release(claim)
        # Of any other server, Hostler doesn't know what it has kept.
        if self._fingerprint and self.usage and worker.cache.is_engine:
            model = worker.variant.model
            layout = worker.cache.layout
            self._meter.cache = await self._seen.report(model, self._request, self._fingerprint, slot, layout)

    async def _pass_reply_on(self, worker: Worker, request: Request, slot: SlotUse, splice: Splice | None) -> None:
        sink = self._sink
        held_calls = HeldCalls() if self._holds_calls(worker.variant) else None
        can_move = partial(self._can_leave, worker.variant.machine)
        with Exchange(worker.upstream, request, self._sender, slot.number, can_move) as exchange:
            self._meter.on_worker = exchange.open
            while chunks := await exchange.read():
                slot.answered = True
                slot.reply_room -= len(chunks)
                if splice:
                    chunks = splice.join(chunks)
                for chunk in chunks:
                    self.usage = chunk.usage or self.usage
                self._meter.observe(chunks)
                if held_calls:
                    chunks = held_calls.filter(chunks)
                    if held_calls.is_holding:
                        sink.hold()
                if sink.streams:
                    self._transcript.record(chunks)
                await sink.write(chunks)
                if slot.reply_room <= 0:
                    await worker.cache.grow(slot)

    def _can_leave(self, machine: str) -> bool:
        """Says whether another machine could take the request over now."""
        variants = self._variants
        if self.committed:
            variants = (
                [] if self._transcript.obstacle else self._transcript.resume_candidates(variants, self._has_selector)
            )
        return any(variant.machine != machine for variant in variants)

    def _holds_calls(self, variant: Variant) -> bool:
        """Says whether tool calls are held back. A reply with several choices could not be resumed anyway."""
        request = self._request
        in_pieces = variant.settings.stream_tool_calls and not request.translated
        return self._sink.streams and not in_pieces and Ability.CHOICES not in request.needs

    def _is_fragile(self, variant: Variant) -> bool:
        """Says whether the reply may get to a point from which it can neither be resumed nor begun again."""
        if not self._sink.streams:
            return False
        sends_pieces_of_calls = bool(self._request.tools) and not self._holds_calls(variant)
        can_continue = Ability.CONTINUE in variant.adapter.abilities
        return sends_pieces_of_calls or not can_continue or obstacle_of(self._request, variant) is not None

    def failure(self, error: HostlerError, worker: Worker | None) -> Failure:
        limits = (self._request.max_tokens, self._request.max_completion_tokens)
        return Failure(
            error=error,
            worker=worker,
            committed=self.committed,
            obstacle=self._transcript.obstacle if self.committed else None,
            token_limits=[limit for limit in limits if limit],
        )
