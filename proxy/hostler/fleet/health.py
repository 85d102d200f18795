"""The questions that show whether a worker works."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace

from hostler_backends.protocol.chunks import Chunk
from hostler_backends.protocol.request import AUDIO, Request
from hostler_backends.protocol.usage import token_count

from ..errors import HostlerError, worker_failed
from ..upstream.audio import AudioExchange
from ..upstream.connection import Broken, Exhausted
from ..upstream.exchange import Exchange
from ..upstream.upstream import Sender, Upstream

_REFUSING_SECONDS = 10  # Some servers answer with errors while they load, so a refusal counts only after this long.
_STILL_LOADING = (None, 503)  # The worker's status: it doesn't answer yet, or says that it is loading.


async def produce(upstream: Upstream, probe: Request) -> None:
    """Sends a probe, and raises unless it gets a result. A health route can say yes while every request fails."""
    produced = False
    exchange_class = AudioExchange if probe.kind in AUDIO else Exchange
    with exchange_class(upstream, probe, Sender("hostler-probe")) as exchange:
        while chunks := await exchange.read():
            if any(_holds_result(chunk) for chunk in chunks):
                produced = True
    if not produced:
        raise replace(worker_failed(f"{upstream.name} answered without producing anything."), worker_status=200)


async def time_probe(upstream: Upstream, probe: Request) -> float:
    """Returns the seconds that a worker takes for one token, now that its first has warmed it up."""
    began = time.monotonic()
    await produce(upstream, probe)
    return time.monotonic() - began


def _holds_result(chunk: Chunk) -> bool:
    if chunk.has_output or token_count(chunk.usage, "completion_tokens"):
        return True
    # Embeddings are listed in `data`, scores in `results`, and tokens in `tokens`.
    return any(bytes(chunk.members.get(name, b"")).strip(b"[] ") for name in ("data", "results", "tokens"))


async def answers(upstream: Upstream, timeout: float, ready_path: str | None = None) -> bool:
    """Says whether a worker answers GET /health, or its `ready` path with a 200.

    Unlike a token, that pushes no conversation out of its cache.
    """
    try:
        async with asyncio.timeout(timeout):
            status = await _status_of(upstream, ready_path or "/health")
    except Exhausted:
        return True
    except (Broken, TimeoutError):
        return False
    if ready_path:
        return status == 200
    # A program may have no such route, and a 404 or a 501 is an answer too.
    return status < 500 or status == 501


async def _status_of(upstream: Upstream, path: str) -> int:
    with closing(await upstream.client.get(path)) as connection:
        await connection.read_all(2**20)
    return connection.status


async def wait_until_ready(upstream: Upstream, ready_path: str) -> None:
    """Waits until a new worker answers its `ready` path with a 200. It raises if that path is seen to be wrong."""
    began = time.monotonic()
    refusing_since = began
    while True:
        status = None
        with suppress(Broken):
            status = await _status_of(upstream, ready_path)
        if status == 200:
            return
        now = time.monotonic()
        if status is None or status >= 500:
            refusing_since = now
        elif now - refusing_since > _REFUSING_SECONDS:
            raise worker_failed(f"it answers {status} for {ready_path}. Correct its `ready`")
        await _pause(now - began)


async def first_result(upstream: Upstream, probes: Sequence[Request]) -> Request:
    """Waits until a new worker gives a result for one of the probes, and returns that probe."""
    began = time.monotonic()
    refusing_since = began
    while True:
        errors = []
        for probe in probes:
            try:
                await produce(upstream, probe)
                return probe
            except HostlerError as error:
                errors.append(error)
            # Only a refusal may mean that it runs another kind of model, for which a later probe is the right one.
            if errors[-1].worker_status in (*_STILL_LOADING, 200):
                break
        now = time.monotonic()
        if errors[-1].worker_status in _STILL_LOADING:
            refusing_since = now
        elif now - refusing_since > _REFUSING_SECONDS:
            raise errors[0]
        await _pause(now - began)


async def _pause(loading_seconds: float) -> None:
    """Waits briefly at first, so that a small model is ready at once, and longer as a load goes on."""
    await asyncio.sleep(min(0.02 + loading_seconds / 50, 0.5))
