"""The one queue of requests that wait for a worker, in order of arrival."""

import asyncio
from bisect import insort
from dataclasses import replace

from ..errors import Culprit, HostlerError
from .tickets import Grant, Waiter


class Queue:
    """The waiters, each with the future of its outcome. A waiter leaves once: admitted, rejected or withdrawn."""

    def __init__(self) -> None:
        self.waiters: list[Waiter] = []
        self._outcomes: dict[Waiter, asyncio.Future[Grant]] = {}

    def join(self, waiter: Waiter) -> asyncio.Future[Grant]:
        insort(self.waiters, waiter, key=lambda each: each.ticket.arrived)
        self._outcomes[waiter] = asyncio.get_running_loop().create_future()
        return self._outcomes[waiter]

    def withdraw(self, waiter: Waiter) -> asyncio.Future[Grant]:
        self.waiters.remove(waiter)
        return self._outcomes.pop(waiter)

    def admit(self, waiter: Waiter, grant: Grant) -> None:
        self.withdraw(waiter).set_result(grant)

    def reject(self, waiter: Waiter, error: HostlerError) -> None:
        # Each gets a copy, or one error would collect the tracebacks of all.
        self.withdraw(waiter).set_exception(replace(error))

    def reject_if_full(self, waiter: Waiter, limit: int) -> None:
        """Rejects a new waiter if more than `limit` wait for its model."""
        group = waiter.groups[0]
        model = group.variant.model
        # Requests that will run as soon as the model has loaded don't count, so a cold model takes as many as a warm.
        capacity = (group.variant.concurrency or 0) * group.variant.settings.replicas
        unused_capacity = max(capacity - sum(worker.in_flight for worker in group.workers), 0)
        # Each priority has the whole limit, so that a backlog in the background shuts no interactive request out.
        alike = [other for other in self.waiters if bool(other.ticket.background) == bool(waiter.ticket.background)]
        waiting = sum(1 for other in alike if other.groups[0].variant.model == model)
        if waiting > limit + unused_capacity:
            message = f"{limit} requests are waiting for {model}. Try again, or raise `max_queue`."
            self.reject(waiter, HostlerError(429, "queue_full", message, Culprit.NOBODY, retry_after=1))
