"""A relayed route, as plain ASGI: it reads the request, runs the relay, and publishes the request's record."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import replace

import msgspec
from starlette.types import Receive

from hostler_backends.protocol.attachments import detach
from hostler_backends.protocol.request import Request

from .. import descriptors
from ..config import Settings
from ..dialects import FormRoute, NewWriter, Route
from ..dialects.presets import with_preset
from ..errors import HostlerError, internal_error, out_of_descriptors, shutting_down
from ..offload import offload
from ..records import Listener
from ..relay import Call, Count, Load, Meter, OpenMeters, Relay, Sender
from ..relay.quotes import message_for_record
from .bodies import Body
from .responder import Responder

log = logging.getLogger("hostler")

_HEARTBEAT_SECONDS = 10
_UNWATCHED_SECONDS = 0.02
_LONGEST_NAME = 200
_FLEX = msgspec.Raw(b'"flex"')


class Endpoint:
    def __init__(self, relay: Relay, listeners: Sequence[Listener], settings: Settings) -> None:
        self.settings = settings
        self.open_meters: OpenMeters = set()
        self._relay = relay
        self._listeners = listeners

    async def serve(
        self, route: Route | FormRoute, sender: Sender, responder: Responder, body: Body
    ) -> HostlerError | None:
        """Answers a request, and returns the error that it ended in, if any."""
        meter = Meter(route.api, sender)
        self.open_meters.add(meter)
        watcher = _ClientWatcher(body.receive, responder, self.settings.heartbeat_after)
        failure = None
        call = None
        try:
            call, new_writer = await _receive_call(route, body)
            responder.use_writer(new_writer, call.attachments if isinstance(call, Request) else ())
            # A client may have put its key in the place of the model's name.
            asked_name = self.settings.redact((call.request if isinstance(call, Count) else call).model)
            meter.asked_name = asked_name[:_LONGEST_NAME]
            with watcher:
                call = await self._with_preset(call, sender, meter)
                if isinstance(call, Request) and call.other.get("service_tier") == _FLEX:
                    meter.sender = msgspec.structs.replace(sender, is_background=True)
                await self._relay.run(call, meter.sender, responder, meter)
        except HostlerError as error:
            # The copy has no traceback, which would refer back to this frame and keep the request in memory.
            failure = replace(error)
        except asyncio.CancelledError:
            if not watcher.client_left:
                failure = shutting_down()
        except Exception:
            failure = unexpected_error(sender.request_id)
        self.open_meters.remove(meter)
        message = None
        if failure:
            message = self.settings.redact(message_for_record(failure, call if isinstance(call, Request) else None))
        record = meter.record(failure, watcher.client_left, message)
        for listener in self._listeners:
            listener(record)
        if failure:
            await responder.fail(failure)
        return failure

    async def _with_preset(self, call: Call, sender: Sender, meter: Meter) -> Call:
        if isinstance(call, Load):
            return call
        request = call.request if isinstance(call, Count) else call
        preset = (await self._relay.select(request.model, sender, meter)).model.preset
        if not preset:
            return call
        request = await offload(request.size, with_preset, request, preset)
        return Count(request) if isinstance(call, Count) else request


def unexpected_error(request_id: str) -> HostlerError:
    """Returns the client's error for the exception that is being handled, and logs it if it is a bug."""
    if descriptors.are_exhausted():
        return out_of_descriptors()
    log.exception("request %s hit a bug", request_id)
    return internal_error()


async def _receive_call(route: Route | FormRoute, body: Body) -> tuple[Call, NewWriter]:
    content = await body.read()
    if isinstance(route, FormRoute):
        return await offload(len(content), route.read, content, body.content_type)
    return await offload(len(content), _read, route, content)


def _read(route: Route, body: bytes) -> tuple[Call, NewWriter]:
    text, attachments = detach(body)
    call, new_writer = route.read(text)
    if isinstance(call, Count):
        call = Count(msgspec.structs.replace(call.request, size=len(text), attachments=attachments))
    elif isinstance(call, Request):
        call = msgspec.structs.replace(call, size=len(text), attachments=attachments)
    return call, new_writer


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
            # Once the model is writing a call that is held back, the client is not left in silence for as long.
            first_due = min(headers_due, responder.held_since + gap)
            due = first_due if responder.sent_at is None else responder.sent_at + gap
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
