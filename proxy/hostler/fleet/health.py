"""Asking a worker that Hostler started whether it works."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from hostler_backends.protocol.request import Request
from hostler_backends.protocol.usage import token_count

from ..errors import HostlerError, worker_failed
from ..upstream.connection import Broken
from ..upstream.exchange import Exchange, Upstream

_REFUSING_SECONDS = 10  # some servers answer with errors while they load
_LOADING = (None, 503)


async def produce(upstream: Upstream, probe: Request) -> None:
    """Raises unless the worker really produces something. A health route can say yes while every request fails."""
    produced = False
    with Exchange(upstream, probe, "hostler-probe") as exchange:
        while chunks := await exchange.read():
            for chunk in chunks:
                results = (bytes(chunk.members.get(key, b"")).strip(b"[] ") for key in ("data", "results"))
                produced |= chunk.has_output or token_count(chunk.usage, "completion_tokens") > 0 or any(results)
    if not produced:
        raise replace(worker_failed(f"{upstream.name} answered without producing anything."), worker_status=200)


async def answers(upstream: Upstream, seconds: float) -> bool:
    """The probe for an idle worker. A token would push a conversation out of its cache."""
    try:
        async with asyncio.timeout(seconds):
            with closing(await upstream.client.get("/health")) as connection:
                await connection.read_all(2**20)
    except (Broken, TimeoutError):
        return False
    return connection.status < 500 or connection.status == 501  # a program may have no such route


async def first_result(upstream: Upstream, probes: Sequence[Request]) -> Request:
    """Waits until one of the probes gets a result, and returns that one."""
    began = refusing_since = time.monotonic()
    while True:
        errors = []
        for probe in probes:
            try:
                await produce(upstream, probe)
            except HostlerError as error:
                errors.append(error)
                if error.worker_status in (*_LOADING, 200):  # else it may just be another kind of model
                    break
            else:
                return probe
        now = time.monotonic()
        if errors[-1].worker_status in _LOADING:
            refusing_since = now
        elif now - refusing_since > _REFUSING_SECONDS:
            raise errors[0]
        await asyncio.sleep(min(0.02 + (now - began) / 50, 0.5))
