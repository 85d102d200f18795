"""Takes a call to a worker and its reply back, and tries again elsewhere while the client has seen nothing."""

import time
from dataclasses import dataclass
from typing import Any, Protocol

from hostler_backends.engines.adapter import Ability, Fields

from ..errors import HostlerError, Retry
from ..fleet import Fleet, Ticket, Worker
from ..inventory import Inventory
from ..upstream.chunks import Chunk
from ..upstream.exchange import Exchange
from ..variants import Variant
from .meter import Meter

TRIES = 3


@dataclass(slots=True)
class Call:
    """A request in OpenAI's terms, whichever dialect it came in."""

    route: str
    model: str  # as the client wrote it
    fields: Fields
    needs: frozenset[Ability]


class Sink(Protocol):
    """Where a reply goes."""

    committed: bool  # the client has been sent something, so there is no starting again

    def begin(self, worker: Worker) -> None:
        """Forgets any earlier try."""

    async def write(self, chunks: list[Chunk]) -> None: ...

    async def finish(self, usage: dict[str, Any] | None) -> None: ...


class Relay:
    def __init__(self, inventory: Inventory, fleet: Fleet) -> None:
        self._inventory, self._fleet = inventory, fleet

    async def run(self, call: Call, sink: Sink, meter: Meter) -> None:
        ticket = Ticket(meter.arrived)
        refusals: list[tuple[Variant, Retry]] = []
        failure: HostlerError | None = None
        for _ in range(TRIES):
            choice = await self._inventory.choose(call.model)
            meter.model = choice.model.name
            ticket.variants = [variant for variant in choice.able_to(call.needs) if not _ruled_out(variant, refusals)]
            if not ticket.variants:
                break
            worker, began = None, time.monotonic()
            try:
                async with self._fleet.lease(ticket) as worker:
                    meter.leased(worker, waited=time.monotonic() - began)
                    await _pass_on(call, worker, sink, meter)
            except HostlerError as error:
                failure = error if worker else failure or error  # why a worker failed says more than that none is left
                if sink.committed or error.retry is None:
                    break
                if error.retry is Retry.ALONE:
                    ticket.alone = True
                elif worker:
                    ticket.tried.add(worker)
                    refusals.append((worker.variant, error.retry))
            else:
                return await sink.finish(meter.usage)
        assert failure is not None
        raise failure


async def _pass_on(call: Call, worker: Worker, sink: Sink, meter: Meter) -> None:
    sink.begin(worker)
    with Exchange(worker.upstream, call.route, call.fields, meter.request_id) as exchange:
        while chunks := await exchange.read():
            meter.observe(chunks)
            await sink.write(chunks)


def _ruled_out(variant: Variant, refusals: list[tuple[Variant, Retry]]) -> bool:
    """Only a worker can count a prompt's tokens, so its refusal is what rules out the variants no larger than it."""
    for refuser, retry in refusals:
        no_larger = variant.context and refuser.context and variant.context <= refuser.context
        if retry is not Retry.ELSEWHERE and (variant.runs_like(refuser) or (retry is Retry.LARGER and no_larger)):
            return True
    return False
