"""The questions that show whether a worker works."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from hostler_backends.protocol.chunks import Chunk
from hostler_backends.protocol.request import Request
from hostler_backends.protocol.usage import token_count

from ..errors import HostlerError, worker_failed
from ..upstream.connection import Broken, Exhausted
from ..upstream.exchange import Exchange
from ..upstream.upstream import Sender, Upstream

_REFUSING_SECONDS = 10  # Some servers answer with errors while they load, so a refusal counts only after this long.
_STILL_LOADING = (None, 503)  # The worker's status: it doesn't answer yet, or says that it is loading.


async def produce(upstream: Upstream, probe: Request) -> None:
    """Sends a probe, and raises unless it gets a result. A health route can say yes while every request fails."""
    produced = False
    with Exchange(upstream, probe, Sender("hostler-probe")) as exchange:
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


async def answers(upstream: Upstream, timeout: float) -> bool:
    """Says whether a worker answers GET /health. Unlike a token, that pushes no conversation out of its cache."""
    try:
        async with asyncio.timeout(timeout):
            with closing(await upstream.client.get("/health")) as connection:
                await connection.read_all(2**20)
    except Exhausted:
        return True
    except (Broken, TimeoutError):
        return False
    # A program may have no such route, and a 404 or a 501 is an answer too.
    return connection.status < 500 or connection.status == 501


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
        # It asks often at first, so that a small model is ready at once, and less often as a load goes on.
        await asyncio.sleep(min(0.02 + (now - began) / 50, 0.5))
