"""Finds out whose fault a 500 is. Many servers answer with one for a field that they can't parse.

The request is at fault if the worker then answers the plainest request of the same kind, and fails this one again in
the same words. That costs the worker no strike, and the client gets a 400.
"""

import asyncio
import re
from dataclasses import replace

from hostler_backends.engines.adapter import PROBES

from ..errors import Culprit, HostlerError, Retry
from ..fleet import Worker, health
from .attempt import Attempt
from .retry import RetryState

# A long prompt may run a worker out of memory each time, and it is still the worker that has failed.
_OUT_OF_MEMORY = re.compile("memory|alloc", re.IGNORECASE)


async def run_and_assign_blame(attempt: Attempt, worker: Worker, state: RetryState) -> None:
    try:
        await attempt.run(worker, state)
        return
    except HostlerError as error:
        if not _is_in_doubt(error, worker):
            raise
        first = replace(error)
    if not await _answers_a_probe(attempt, worker):
        raise first
    try:
        await attempt.run(worker, state)
    except HostlerError as error:
        if error.message != first.message:
            raise
        message = f"{error} It answers other requests, so change this one."
        raise HostlerError(400, "invalid_request", message, retry=Retry.OTHER_VARIANT) from None


def _is_in_doubt(error: HostlerError, worker: Worker) -> bool:
    if error.worker_status != 500 or error.culprit is not Culprit.WORKER:
        return False
    return not (worker.variant.adapter.knows_its_faults or _OUT_OF_MEMORY.search(error.message))


async def _answers_a_probe(attempt: Attempt, worker: Worker) -> bool:
    try:
        async with asyncio.timeout(worker.variant.settings.probe_timeout):
            await health.produce(worker.upstream, PROBES[attempt.kind])
    except (HostlerError, TimeoutError):
        return False
    return True
