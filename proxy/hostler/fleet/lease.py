"""A request's hold on a worker."""

from typing import Protocol

from ..errors import Culprit, HostlerError
from .tickets import Grant, Ticket


class Lender(Protocol):
    """The part of the fleet that a lease uses."""

    async def acquire(self, ticket: Ticket) -> Grant: ...

    def release(self, grant: Grant, succeeded: bool | None) -> None: ...


class Lease:
    """Waits for a worker on entry, and releases it on exit. How the block ended counts for or against the worker."""

    def __init__(self, fleet: Lender, ticket: Ticket) -> None:
        self._fleet = fleet
        self._ticket = ticket

    async def __aenter__(self) -> Grant:
        grant = await self._fleet.acquire(self._ticket)
        self._grant = grant
        return grant

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # A client that left, or a request that was itself at fault, says nothing about the worker.
        succeeded = None
        if error is None:
            succeeded = True
        elif isinstance(error, HostlerError) and error.culprit is Culprit.WORKER:
            succeeded = False
        self._fleet.release(self._grant, succeeded)
