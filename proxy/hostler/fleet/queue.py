"""The requests that wait for a worker, first come first."""

import asyncio
from bisect import insort
from dataclasses import replace

from ..errors import Culprit, HostlerError
from .states import Waiter, Worker


class Queue:
    """Each waiter leaves it exactly once: granted, rejected or withdrawn."""

    def __init__(self) -> None:
        self.waiters: list[Waiter] = []
        self._outcomes: dict[Waiter, asyncio.Future[Worker]] = {}

    def join(self, waiter: Waiter) -> asyncio.Future[Worker]:
        insort(self.waiters, waiter, key=lambda each: each.ticket.arrived)
        self._outcomes[waiter] = asyncio.get_running_loop().create_future()
        return self._outcomes[waiter]

    def withdraw(self, waiter: Waiter) -> asyncio.Future[Worker]:
        self.waiters.remove(waiter)
        return self._outcomes.pop(waiter)

    def grant(self, waiter: Waiter, worker: Worker) -> None:
        self.withdraw(waiter).set_result(worker)

    def reject(self, waiter: Waiter, error: HostlerError) -> None:
        self.withdraw(waiter).set_exception(replace(error))  # a copy, or one error would collect every traceback

    def reject_if_full(self, waiter: Waiter, limit: int) -> None:
        pool = waiter.pools[0]
        model, slots = pool.variant.model, (pool.variant.parallel or 0) * pool.variant.settings.replicas
        # A cold model takes as many as a warm one.
        unused = max(slots - sum(worker.in_flight for worker in pool.workers), 0)
        if sum(other.pools[0].variant.model == model for other in self.waiters) > limit + unused:
            message = f"{limit} requests are waiting for {model}. Try again, or raise `max_queue`."
            self.reject(waiter, HostlerError(429, "queue_full", message, Culprit.NOBODY, retry_after=1))
