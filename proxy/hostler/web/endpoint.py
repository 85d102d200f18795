"""A relayed route, as plain ASGI: it reads the request, runs the relay, and publishes the request's record."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from starlette.types import Receive

from .. import descriptors
from ..config import Settings
from ..dialects import Route
from ..errors import HostlerError, bad_request, internal_error, out_of_descriptors, shutting_down
from ..records import Listener
from ..relay import Caller, Meter, Relay
from .responder import Responder

log = logging.getLogger("hostler")

MAX_BODY_BYTES = 64 * 2**20
_HEARTBEAT_SECONDS = 10
_UNWATCHED_SECONDS = 0.02


class Endpoint:
    def __init__(self, relay: Relay, listeners: Sequence[Listener], settings: Settings) -> None:
        self.settings = settings
        self._relay = relay
        self._listeners = listeners

    async def serve(self, route: Route, caller: Caller, responder: Responder, receive: Receive) -> None:
        meter = Meter(route.api, caller.request_id)
        watcher = _ClientWatcher(receive, responder, self.settings.heartbeat_after)
        failure = None
        try:
            call, new_writer = route.read(await read_body(receive))
            responder.use_writer(new_writer)
            with watcher:
                await self._relay.run(call, caller, responder, meter)
        except HostlerError as error:
            # The copy has no traceback, which would refer back to this frame and keep the request in memory.
            failure = replace(error)
        except asyncio.CancelledError:
            if not watcher.client_left:
                failure = shutting_down()
        except Exception:
            failure = unexpected_error(caller.request_id)
        record = meter.record(failure, watcher.client_left)
        for listener in self._listeners:
            listener(record)
        if failure:
            await responder.fail(failure)


def unexpected_error(request_id: str) -> HostlerError:
    """Returns the client's error for the exception that is being handled, and logs it if it is a bug."""
    if descriptors.are_exhausted():
        return out_of_descriptors()
    log.exception("request %s hit a bug", request_id)
    return internal_error()


async def read_body(receive: Receive) -> bytes:
    parts = []
    size = 0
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


class _ClientWatcher:
    """Inside its `with` block, a client that hangs up cancels the request, and one that waits gets heartbeats."""

    _watching: asyncio.TimerHandle | asyncio.Task[None]

    def __init__(self, receive: Receive, responder: Responder, heartbeat_after: float) -> None:
        self.client_left = False
        self._receive = receive
        self._responder = responder
        self._heartbeat_after = heartbeat_after

    def __enter__(self) -> None:
        # The task starts a moment later, so that it is not on the way to the first token. A timer costs less.
        loop = asyncio.get_running_loop()
        self._watching = loop.call_later(_UNWATCHED_SECONDS, self._start, asyncio.current_task())

    def __exit__(self, *exception: object) -> None:
        self._watching.cancel()
        # It refers back to this object, and the cycle would keep the request in memory.
        del self._watching

    def _start(self, request: asyncio.Task[object] | None) -> None:
        self._watching = asyncio.create_task(self._watch(request))

    async def _watch(self, request: asyncio.Task[object] | None) -> None:
        if self._responder.streams:
            await self._send_heartbeats_until_disconnect()
        else:
            # After the body, only a disconnect can come.
            await self._receive()
        self.client_left = True
        if request:
            request.cancel()

    async def _send_heartbeats_until_disconnect(self) -> None:
        responder = self._responder
        gap = min(self._heartbeat_after, _HEARTBEAT_SECONDS)
        headers_due = time.monotonic() + self._heartbeat_after
        while True:
            due = headers_due if responder.sent_at is None else responder.sent_at + gap
            wait = due - time.monotonic()
            if wait <= 0:
                await responder.heartbeat()
                continue
            try:
                # It looks again within one gap, because the first output makes a heartbeat due sooner.
                async with asyncio.timeout(min(wait, gap)):
                    await self._receive()
                return
            except TimeoutError:
                continue
