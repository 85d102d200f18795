"""A request's place on a worker."""

from typing import Protocol

from ..errors import Culprit, HostlerError
from .states import Ticket, Worker


class Lender(Protocol):
    async def acquire(self, ticket: Ticket) -> Worker: ...
    def release(self, worker: Worker, succeeded: bool | None) -> None: ...


class Lease:
    """It is released exactly once, and the way that its block ends is the worker's verdict."""

    def __init__(self, fleet: Lender, ticket: Ticket) -> None:
        self._fleet, self._ticket = fleet, ticket

    async def __aenter__(self) -> Worker:
        ticket = self._ticket
        self._worker = await self._fleet.acquire(ticket)
        ticket.slot = self._worker.slots.take(ticket.trail) if ticket.trail else None
        return self._worker

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        slot, trail, refused = self._ticket.slot, self._ticket.trail, isinstance(error, HostlerError)
        if slot and trail:
            slot.busy = False
            if not refused:  # what a cancelled request has read is there too
                slot.trail, slot.unsaved = trail, not self._ticket.disposable
        at_fault = isinstance(error, HostlerError) and error.culprit is Culprit.WORKER
        self._fleet.release(self._worker, True if error is None else False if at_fault else None)
