"""The attempt that reads a worker's reply as chunks and passes them to the sink. This is the path of every token."""

import time
from functools import partial

from msgspec.structs import replace

from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.chunks import UNREADABLE
from hostler_backends.protocol.request import Json, Request
from hostler_backends.protocol.usage import cached_tokens

from ..background import Background, Paused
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

    def __init__(
        self,
        request: Request,
        sender: Sender,
        sink: Sink,
        meter: Meter,
        seen: Conversations,
        background: Background | None,
    ) -> None:
        self.kind = request.kind
        self.usage: Json | None = None
        # A reply that may be paused needs the running token counts that a stream gets.
        self._request = replace(request, stream=True) if background else request
        self._sender = sender
        self._sink = sink
        self._meter = meter
        self._seen = seen
        self._background = background
        self._fingerprint: PromptFingerprint | None = None
        self._is_paused_midway = False  # The last try was paused after some output, which the sink has kept.
        self._paused_fingerprint: PromptFingerprint | None = None  # That of the prompt together with that output.
        self._held_calls: HeldCalls | None = None
        self._has_tried = False
        self._variants: list[Variant] = []  # Those that could run the current try.
        self._has_selector = False

    @property
    def committed(self) -> bool:
        return self._sink.committed

    @property
    def resumes(self) -> bool:
        return self.committed or self._is_paused_midway

    @property
    def is_whole(self) -> bool:
        # A worker may die between its finish reason and its usage.
        return self._has_tried and self._transcript.is_whole

    async def candidates(self, selection: Selection) -> list[Variant]:
        variants = selection.able_to(self._request.needs, self._request.needed_for)
        self._has_selector = selection.has_selector
        if self.resumes:
            candidates = self._transcript.resume_candidates(variants, selection.has_selector)
            if candidates or self.committed:
                return candidates
            # The variant has gone during the pause. The client has been sent nothing, so another can begin anew.
            self._is_paused_midway = False
        return await long_enough(variants, self._request)

    async def ticket(self, variants: list[Variant], state: RetryState) -> Ticket:
        self._variants = variants
        if self._fingerprint is None and self._is_worth_a_fingerprint(variants):
            self._fingerprint = await offload(self._request.size, PromptFingerprint.of, self._request)
        return Ticket(
            arrived=self._meter.arrived,
            variants=variants,
            avoided_workers=state.avoided_workers,
            fingerprint=self._paused_fingerprint or self._fingerprint,
            alone=state.alone or all(variant.adapter.needs_worker_alone(self._request) for variant in variants),
            keep_alive=self._request.keep_alive,
            size=self._request.size,
            token_limit=self._request.token_limit,
            peer=self._sender.peer,
            background=self._background,
            was_paused=state.was_paused,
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
        if self.resumes:
            request, splice = self._transcript.resume(request)
        else:
            self.usage = None
            self._sink.begin(worker)
            self._transcript = Transcript(request, worker.variant)
            self._has_tried = True
            self._paused_fingerprint = None
        self._is_paused_midway = False
        self._held_calls = HeldCalls() if self._holds_calls(worker.variant) else None
        if self._background is None:
            await self._run(worker, request, splice)
            return
        try:
            with self._background.running(self._can_pause):
                await self._run(worker, request, splice)
        except Paused:
            self._is_paused_midway = self._transcript.has_text
            raise

    async def _run(self, worker: Worker, request: Request, splice: Splice | None) -> None:
        request = await spell_infill(worker, request)
        await check_length(worker, request)
        asked_at = time.monotonic()
        background = self._background
        prompt = self._paused_fingerprint or self._fingerprint
        admit = partial(worker.cache.admit, prompt, request, self._is_fragile(worker.variant), background)
        try:
            claim = await (background.unless_paused(admit) if background else admit())
        finally:
            self._meter.add_wait(time.monotonic() - asked_at)
        try:
            async with worker.cache.use(prompt, request, self._sender.saves_cache) as slot:
                try:
                    await self._pass_reply_on(worker, request, slot, splice)
                except Paused:
                    await self._keep_slot_for_resume(slot)
                    raise
                slot.usage = self.usage
                # The conversation's next turn goes on from the client's own prompt.
                slot.leaves = self._fingerprint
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
        held_calls = self._held_calls
        can_move = partial(self._can_leave, worker.variant.machine)
        with Exchange(worker.upstream, request, self._sender, slot.number, can_move) as exchange:
            self._meter.on_worker = exchange.open
            read = partial(self._background.unless_paused, exchange.read) if self._background else exchange.read
            while chunks := await read():
                slot.answered = True
                slot.reply_room -= len(chunks)
                if chunks[-1].usage:
                    self._meter.note_cached(cached_tokens(chunks[-1].usage))
                if splice:
                    chunks = splice.join(chunks)
                for chunk in chunks:
                    self.usage = chunk.usage or self.usage
                self._meter.observe(chunks)
                if held_calls:
                    chunks = held_calls.filter(chunks)
                    if held_calls.is_holding:
                        sink.hold()
                if sink.streams or self._background:
                    self._transcript.record(chunks)
                await sink.write(chunks)
                if slot.reply_room <= 0:
                    await worker.cache.grow(slot)

    def _can_pause(self) -> bool:
        """Says whether the reply could go on after a pause now, with nothing lost."""
        transcript = self._transcript
        if transcript.is_whole or (self._held_calls and self._held_calls.is_holding) or transcript.obstacle:
            return False
        return bool(transcript.resume_candidates(self._variants, self._has_selector))

    async def _keep_slot_for_resume(self, slot: SlotUse) -> None:
        """Files the slot under the request that will resume it, so that the reply so far is not read again either."""
        slot.is_paused = True
        if self._fingerprint and self._transcript.has_text:
            rest, _ = self._transcript.resume(self._request)
            self._paused_fingerprint = await offload(rest.size, PromptFingerprint.of, rest)
            slot.leaves = self._paused_fingerprint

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
