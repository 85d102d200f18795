"""Takes a call to a worker and its reply back. After a failure it starts again, or goes on from where it broke."""

import time
from dataclasses import replace
from typing import Any, Protocol

import msgspec

from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.chunks import UNREADABLE, Chunk
from hostler_backends.protocol.request import Request
from hostler_backends.protocol.usage import token_count

from ..caches import Trail
from ..catalog import Choice
from ..errors import Culprit, HostlerError, Retry, worker_failed
from ..fleet import Fleet, Ticket, Worker
from ..inventory import Inventory
from ..upstream.activity import BYTES_PER_TOKEN
from ..upstream.exchange import Exchange
from ..variants import Variant
from .calls import Call, Caller, Count, Load
from .count import count_tokens
from .meter import Meter
from .transcript import Transcript

TRIES = 3
_LARGE_LIMIT = 1024


class Sink(Protocol):
    """Where a reply goes."""

    streams: bool

    @property
    def committed(self) -> bool: ...

    def begin(self, worker: Worker) -> None:
        """Forgets any earlier try."""

    async def write(self, chunks: list[Chunk]) -> None: ...

    async def finish(self, usage: dict[str, Any] | None) -> None: ...


class Relay:
    def __init__(self, inventory: Inventory, fleet: Fleet) -> None:
        self._inventory, self._fleet = inventory, fleet

    async def run(self, call: Call, caller: Caller, sink: Sink, meter: Meter) -> None:
        if isinstance(call, Load):
            choice = await self._inventory.choose(call.model)
            meter.model = choice.model.name
            if call.keep_alive == 0:
                await self._fleet.unload(choice.variants)
            else:
                await self._fleet.load(choice.able_to(frozenset()), call.keep_alive)
            return await sink.finish(None)
        request = call.request if isinstance(call, Count) else call
        choice = await self._inventory.choose(request.model)
        meter.model = choice.model.name
        if request.images_optional and not choice.can(request.needs):
            request = msgspec.structs.replace(request, needs=request.needs - {Ability.IMAGES})
        if isinstance(call, Count):
            meter.listed = False
            tokens = await count_tokens(request, self._fleet.running(choice.variants))
            return await sink.finish({"prompt_tokens": tokens})
        return await self._generate(request, caller, sink, meter)

    async def _generate(self, call: Request, caller: Caller, sink: Sink, meter: Meter) -> None:
        course = _Course(call, caller, sink, meter)
        while True:
            choice = await self._inventory.choose(call.model)
            meter.model = choice.model.name
            course.ticket.variants = course.candidates(choice)
            worker, began = None, time.monotonic()
            try:
                async with self._fleet.lease(course.ticket) as worker:
                    meter.leased(worker, time.monotonic() - began, course.ticket.reason, resumes=sink.committed)
                    try:
                        await course.pass_on(worker)
                    except UNREADABLE:  # in a value that only the splice or the writer decodes
                        raise worker_failed(f"{worker.id} sent something that is not an OpenAI reply.") from None
            except HostlerError as error:
                if not course.is_whole:
                    course.failed(error, worker)
                    continue
            return await sink.finish(meter.usage)


class _Course:
    """One request's tries. A method raises the error for the client when no further try makes sense."""

    _transcript: Transcript

    def __init__(self, call: Request, caller: Caller, sink: Sink, meter: Meter) -> None:
        self._via = caller.via
        self.ticket = Ticket(meter.arrived, keep_alive=call.keep_alive, disposable=not caller.saves_cache)
        self._call, self._sink, self._meter = call, sink, meter
        self._refusals: list[tuple[Variant, Retry]] = []
        self._failure: HostlerError | None = None
        self._broke_off: set[Worker] = set()  # they began a reply, so they beat having nobody
        self._tries = 0

    @property
    def is_whole(self) -> bool:
        """A worker may die between its finish reason and its usage."""
        return self._sink.committed and self._transcript.is_whole

    def candidates(self, choice: Choice) -> list[Variant]:
        variants = choice.able_to(self._call.needs)
        if self._failure is None:
            self._prepare(variants)
            return variants
        if self._sink.committed and not (variants := self._transcript.resume_candidates(variants, choice.pinned)):
            raise self._unresumed(
                "no variant that may finish it is known to continue one. See `continues` and `resume`"
            )
        if variants := [variant for variant in variants if not _ruled_out(variant, self._refusals)]:
            return variants
        raise replace(self._failure)

    def _prepare(self, variants: list[Variant]) -> None:
        """A fingerprint is worth its cost only with a choice of workers or slots."""
        needs, first = self._call.needs, variants[0]
        has_choice = len(variants) > 1 or first.settings.replicas > 1 or first.info
        if has_choice and Ability.GENERATE in needs and Ability.CHOICES not in needs:
            self.ticket.trail = Trail.of(self._call)
        if all(each.adapter and each.adapter.needs_worker_alone(self._call) for each in variants):
            self.ticket.alone = True

    async def pass_on(self, worker: Worker) -> None:
        call, sink, meter = self._call, self._sink, self._meter
        splice = None
        if sink.committed:
            call, splice = self._transcript.resume(call)
        else:
            sink.begin(worker)
            self._transcript = Transcript(call, worker.variant)
        slot, trail, number = self.ticket.slot, self.ticket.trail, None
        if slot and trail and worker.saver:
            await worker.saver.warm(slot, trail)
            number, slot.tokens = slot.number, round(trail.size / BYTES_PER_TOKEN)
        with Exchange(worker.upstream, call, meter.request_id, self._via, number) as exchange:
            while chunks := await exchange.read():
                chunks = splice.join(chunks) if splice else chunks
                meter.observe(chunks)
                if sink.streams:
                    self._transcript.record(chunks)
                await sink.write(chunks)
        if slot:
            slot.tokens = token_count(meter.usage, "total_tokens")

    def failed(self, error: HostlerError, worker: Worker | None) -> None:
        if error.retry is Retry.AFRESH or (worker and not worker.variant.info and self._lift_limit(error)):
            return
        if worker is None and error.retry and self._broke_off & self.ticket.tried:
            self.ticket.tried -= self._broke_off  # nobody else is left
            return
        self._tries += 1
        if worker or self._failure is None:  # why a worker failed says more than that none is left
            self._failure = replace(error)  # with no traceback, which would keep the request in memory
        if error.retry is None:
            raise replace(self._failure)
        if self._sink.committed and (obstacle := self._transcript.obstacle):
            raise self._unresumed(obstacle)
        if self._tries == TRIES:
            raise self._unresumed(f"it has had {TRIES} tries") if self._sink.committed else replace(self._failure)
        if error.retry is Retry.ALONE:
            self.ticket.alone = True
        elif worker:
            self._avoid(worker, error, error.retry)

    def _lift_limit(self, error: HostlerError) -> bool:
        """Some servers refuse a limit that their context has no room for, and quote it. Without one they clamp."""
        if error.worker_status != 400 or Ability.GENERATE not in self._call.needs:
            return False
        limits = (self._call.max_tokens, self._call.max_completion_tokens)
        if not any(limit and limit >= _LARGE_LIMIT and str(limit) in error.message for limit in limits):
            return False
        self._call = msgspec.structs.replace(self._call, max_tokens=None, max_completion_tokens=None)
        return True

    def _avoid(self, worker: Worker, error: HostlerError, retry: Retry) -> None:
        self._refusals.append((worker.variant, retry))
        self.ticket.tried.add(worker)
        if error.worker_status == 200:
            self._broke_off.add(worker)
        # Either it kills workers or a neighbour does. Alone on its last try, it neither harms nor is harmed.
        if self._tries == TRIES - 1 and worker.pool.managed and error.culprit is Culprit.WORKER:
            self.ticket.alone = True

    def _unresumed(self, reason: str) -> HostlerError:
        assert self._failure is not None
        return replace(self._failure, message=f"{self._failure} The reply can't be resumed, because {reason}.")


def _ruled_out(variant: Variant, refusals: list[tuple[Variant, Retry]]) -> bool:
    """Only a worker can count a prompt's tokens, so its refusal is what rules out the variants no larger than it."""
    for refuser, retry in refusals:
        no_larger = variant.context and refuser.context and variant.context <= refuser.context
        if retry is not Retry.ELSEWHERE and (variant.runs_like(refuser) or (retry is Retry.LARGER and no_larger)):
            return True
    return False
