"""Takes a call to a worker and its reply back, and tries again elsewhere while the client has seen nothing."""

import time
from dataclasses import dataclass
from typing import Any, Protocol

from hostler_backends.engines.adapter import Ability, Fields

from ..errors import HostlerError, Retry
from ..fleet import Fleet, Ticket, Worker
from ..fleet.scheduler import NO_WORKER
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
        too_small: list[Variant] = []
        failure: HostlerError | None = None
        for _ in range(TRIES):
            choice = await self._inventory.choose(call.model)
            meter.model = choice.model.name
            ticket.variants = [variant for variant in choice.able_to(call.needs) if _may_fit(variant, too_small)]
            if not ticket.variants:
                break
            try:
                await self._try(call, ticket, sink, meter)
            except HostlerError as error:
                if sink.committed or error.retry is None:
                    raise
                if error.code == NO_WORKER or meter.worker is None:
                    failure = failure or error  # why the last worker failed says more
                    continue
                failure = error
                if error.retry is Retry.ALONE:
                    ticket.alone = True
                elif error.retry is Retry.LARGER:
                    too_small.append(meter.worker.variant)
                else:
                    ticket.tried.add(meter.worker)
            else:
                return await sink.finish(meter.usage)
        assert failure is not None
        raise failure

    async def _try(self, call: Call, ticket: Ticket, sink: Sink, meter: Meter) -> None:
        began = time.monotonic()
        async with self._fleet.lease(ticket) as worker:
            meter.leased(worker, waited=time.monotonic() - began)
            sink.begin(worker)
            with Exchange(worker.upstream, call.route, call.fields, meter.request_id) as exchange:
                while chunks := await exchange.read():
                    meter.observe(chunks)
                    await sink.write(chunks)


def _may_fit(variant: Variant, too_small: list[Variant]) -> bool:
    """Only a worker can count a prompt's tokens, so its refusal is what rules out the variants no larger than it."""
    for small in too_small:
        if variant.runs_like(small) or (variant.context and small.context and variant.context <= small.context):
            return False
    return True
