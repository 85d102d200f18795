"""The ASGI application on the port for paired machines. They may use this machine's models, and nothing else."""

from functools import partial

import msgspec
from starlette.types import Receive, Scope, Send

from ..config import Rights
from ..dialects import DEFAULT
from ..dialects.body import read_as
from ..errors import HostlerError
from ..upstream import feed
from .app import App
from .bodies import Bodies, Body
from .feed import Feeds
from .guards import peer_of
from .guests import Guests, JoinRequest
from .responder import Responder, send_whole

JOIN_PATH = "/hostler/join"

_MAX_JOIN_BYTES = 4096
# The other dialects can load and unload models, and a Hostler speaks only this one to another.
_ALLOWED_PATHS = {*DEFAULT.routes, "/v1/models"}


class GuestApp:
    def __init__(self, app: App, guests: Guests, feeds: Feeds) -> None:
        self._app = app
        self._guests = guests
        self._feeds = feeds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        path = scope["path"]
        key = headers.get(b"authorization", b"").decode("latin-1").removeprefix("Bearer ")
        guest = self._guests.guest_with(key)
        try:
            if path == JOIN_PATH:
                await self._join(int(headers.get(b"content-length", _MAX_JOIN_BYTES + 1)), receive, send)
            elif guest is None:
                raise HostlerError(401, "invalid_api_key", "This port is only for paired machines. See `hostler pair`.")
            elif path == feed.PATH:
                await self._feeds.serve(peer_of(headers), receive, send, partial(self._rights_of, key))
            elif path in _ALLOWED_PATHS:
                await self._app(scope, receive, send, guest=guest.name)
            else:
                raise HostlerError(403, "not_allowed", "A paired machine may use this one's models, and nothing else.")
        except HostlerError as error:
            self._app.refusals.note(error, f"machine:{guest.name}" if guest else "", scope)
            await Responder(send, DEFAULT, "pairing").fail(error)

    def _rights_of(self, key: str) -> Rights | None:
        return Rights(is_admin=False) if self._guests.guest_with(key) else None

    async def _join(self, announced_bytes: int, receive: Receive, send: Send) -> None:
        # Anybody on the network can send this, so it doesn't count towards the total that requests share.
        if announced_bytes > _MAX_JOIN_BYTES:
            raise HostlerError(413, "request_too_large", "That is not what `hostler join` sends.")
        with Body(Bodies(), receive, announced_bytes) as body:
            answer = await self._guests.admit(read_as(await body.read(), JoinRequest))
        await send_whole(send, 200, [(b"content-type", b"application/json")], msgspec.json.encode(answer))
