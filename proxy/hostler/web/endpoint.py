"""A relayed route, as plain ASGI: read the request, run the relay, and record how it went."""

import asyncio
import logging

from starlette.types import Receive, Send

from ..dialects import Route
from ..errors import Culprit, HostlerError, bad_request, unavailable
from ..metrics import Metrics
from ..relay import Meter, Relay
from .responder import Responder

log = logging.getLogger("hostler")

MAX_BODY_BYTES = 64 * 2**20
_UNWATCHED_SECONDS = 0.02  # a timer is cheaper than a task, and keeps the task off the way to the first token


class Endpoint:
    def __init__(self, relay: Relay, metrics: Metrics) -> None:
        self._relay, self._metrics = relay, metrics

    async def serve(self, route: Route, request_id: str, receive: Receive, send: Send) -> None:
        meter = Meter(self._metrics, route.api, request_id)
        responder = Responder(send, route, request_id)
        client = _Client(receive)
        failure = None
        try:
            call, responder.new_writer = route.read(await read_body(receive))
            with client:
                await self._relay.run(call, responder, meter)
        except HostlerError as error:
            failure = error
        except asyncio.CancelledError:
            failure = (
                None if client.left else unavailable("shutting_down", "Hostler shut down before the reply was done.")
            )
        except Exception:
            log.exception("request %s hit a bug", request_id)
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
        if size > MAX_BODY_BYTES:
            raise HostlerError(413, "request_too_large", f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less.")
        if not message["more_body"]:
            return b"".join(parts)


class _Client:
    """Inside its `with` block, a client that hangs up cancels the request, wherever that is waiting."""

    _watcher: asyncio.TimerHandle | asyncio.Task[None]

    def __init__(self, receive: Receive) -> None:
        self.left = False
        self._receive = receive

    def __enter__(self) -> None:
        self._watcher = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, self._begin, asyncio.current_task())

    def __exit__(self, *exception: object) -> None:
        self._watcher.cancel()

    def _begin(self, request: asyncio.Task[object] | None) -> None:
        self._watcher = asyncio.create_task(self._watch(request))

    async def _watch(self, request: asyncio.Task[object] | None) -> None:
        await self._receive()  # after the body, only a disconnect can come
        self.left = True
        if request:
            request.cancel()
