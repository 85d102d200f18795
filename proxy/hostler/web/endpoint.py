"""A relayed route, as plain ASGI: read the request, run the relay, and record how it went."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import replace

from starlette.types import Receive

from ..config import Settings
from ..dialects import Route
from ..errors import Culprit, HostlerError, bad_request, unavailable
from ..metrics import Metrics
from ..relay import Caller, Meter, Relay
from .responder import Responder

log = logging.getLogger("hostler")

MAX_BODY_BYTES = 64 * 2**20
_SHUT_DOWN = unavailable("shutting_down", "Hostler shut down before the reply was done.")
_HEARTBEAT_SECONDS = 10
_UNWATCHED_SECONDS = 0.02  # a timer is cheaper than a task, and keeps the task off the way to the first token


class Endpoint:
    def __init__(self, relay: Relay, metrics: Metrics, settings: Settings) -> None:
        self.settings = settings
        self._relay, self._metrics = relay, metrics

    async def serve(self, route: Route, caller: Caller, responder: Responder, receive: Receive) -> None:
        meter = Meter(self._metrics, route.api, caller.request_id)
        client = _Client(receive, responder, self.settings.heartbeat_after)
        failure = None
        try:
            call, new_writer = route.read(await read_body(receive))
            responder.use_writer(new_writer)
            with client:
                await self._relay.run(call, caller, responder, meter)
        except HostlerError as error:
            failure = replace(error)  # with no traceback, which would refer back to this frame
        except asyncio.CancelledError:
            failure = None if client.left else _SHUT_DOWN
        except Exception:
            log.exception("request %s hit a bug", caller.request_id)
            failure = HostlerError(500, "internal_error", "Hostler hit a bug; its log has more.", Culprit.NOBODY)
        meter.record(failure, client.left)
        if failure:
            await responder.fail(failure)


async def read_body(receive: Receive) -> bytes:
    parts, size = [], 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise bad_request("The client left before it had sent its request.")
        parts.append(message["body"])
        size += len(message["body"])
        check_size(size)
        if not message["more_body"]:
            return b"".join(parts)


def check_size(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        raise HostlerError(413, "request_too_large", f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less.")


class _Client:
    """Inside its `with` block, a client that hangs up cancels the request, and one that waits gets heartbeats."""

    _watcher: asyncio.TimerHandle | asyncio.Task[None]

    def __init__(self, receive: Receive, responder: Responder, heartbeat_after: float) -> None:
        self.left = False
        self._receive, self._responder, self._heartbeat_after = receive, responder, heartbeat_after

    def __enter__(self) -> None:
        self._watcher = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, self._begin, asyncio.current_task())

    def __exit__(self, *exception: object) -> None:
        self._watcher.cancel()
        del self._watcher  # it refers back to this

    def _begin(self, request: asyncio.Task[object] | None) -> None:
        self._watcher = asyncio.create_task(self._watch(request))

    async def _watch(self, request: asyncio.Task[object] | None) -> None:
        responder, gap = self._responder, min(self._heartbeat_after, _HEARTBEAT_SECONDS)
        headers_due = time.monotonic() + self._heartbeat_after if responder.streams else math.inf
        while not self.left:
            wait = (responder.sent_at + gap if responder.sent_at else headers_due) - time.monotonic()
            if wait <= 0:
                await responder.heartbeat()
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(min(wait, gap) if responder.streams else None):
                    await self._receive()  # after the body, only a disconnect can come
                    self.left = True
        if request:
            request.cancel()
