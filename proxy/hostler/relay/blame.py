"""Finds out whose fault a 500 is. Many servers answer with one for a field that they can't parse.

The request is at fault if the worker then answers the plainest request of the same kind, and fails this one again in
the same words. That costs the worker no strike, and the client gets a 400.
"""

import asyncio
import re
from dataclasses import replace

from hostler_backends.engines.adapter import PROBES

from ..errors import HostlerError, Retry
from ..fleet import Worker, health
from .attempt import Attempt
from .retry import RetryState

_NUMBER_OR_ID = re.compile(r"[\w-]*\d[\w-]*")  # Such as a time or a request's id, which differs in each error.


async def run_and_assign_blame(attempt: Attempt, worker: Worker, state: RetryState) -> None:
    try:
        await attempt.run(worker, state)
        return
    except HostlerError as error:
        if not error.in_doubt or attempt.committed:
            raise
        first = replace(error)
    if not await _answers_a_probe(attempt, worker):
        raise first
    try:
        await attempt.run(worker, state)
    except HostlerError as error:
        if _NUMBER_OR_ID.sub("", error.message) != _NUMBER_OR_ID.sub("", first.message):
            raise
        message = f"{error.message.rstrip('.')}. It answers other requests, so change this one."
        refusal = HostlerError(400, "invalid_request", message, retry=Retry.OTHER_VARIANT)
        raise replace(refusal, quote_start=error.quote_start) from None


async def _answers_a_probe(attempt: Attempt, worker: Worker) -> bool:
    try:
        async with asyncio.timeout(worker.variant.settings.probe_timeout):
            await health.produce(worker.upstream, PROBES[attempt.kind])
    except (HostlerError, TimeoutError):
        return False
    return True
