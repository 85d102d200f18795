"""The ASGI application, which checks each request and passes it to its route.

Routes that go to a worker bypass Starlette, whose cost would be paid on every token.
"""

import asyncio
import re
import secrets
from collections.abc import Mapping
from itertools import count

from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from ..config import Rights
from ..dialects import ROUTES, Dialect, dialect_of
from ..errors import HostlerError, bad_request, shutting_down
from ..relay import Sender
from ..upstream import feed
from .admin import Admin
from .bodies import Bodies, Body
from .endpoint import Endpoint, unexpected_error
from .feed import Feeds
from .guards import Guards, peer_of, preflight_headers, read_via, with_cors
from .refusals import Refusals
from .responder import Responder, send_whole

_PLAIN_ID = re.compile(rb"[\w.:-]{1,128}")  # A client's request id is used only if it is safe in a header or a log.
# A base URL may lack /v1. These are the starts of the paths that belong under it.
_WITHOUT_V1 = ("/chat/completions", "/completions", "/embeddings", "/rerank", "/responses", "/models", "/audio/")
_PRODUCT = re.compile(rb"[!-~]{0,64}")  # The first word of a User-Agent, such as claude-cli/2.1.
_MAX_QUOTED_PATH = 200  # An error quotes at most this many characters of a path.
_NOBODY = Rights(models=(), is_admin=False)


class App:
    """Runs the guards on a request, and then gives it to the endpoint, if it needs a worker, or to an admin route."""

    def __init__(self, guards: Guards, endpoint: Endpoint, admin: Admin, feeds: Feeds, refusals: Refusals) -> None:
        self.guards = guards
        self.refusals = refusals
        self._endpoint = endpoint
        self._admin = admin
        self._feeds = feeds
        self._bodies = Bodies()
        # A request id is a random prefix, which differs between runs, and a counter.
        prefix = f"req_{secrets.token_hex(4)}"
        self._request_ids = (f"{prefix}{number:08x}" for number in count())

    async def __call__(self, scope: Scope, receive: Receive, send: Send, guest: str = "") -> None:
        """`guest` is the name of the paired machine that has sent the request, whose key has been checked."""
        headers = dict(scope["headers"])
        if scope["path"].startswith(_WITHOUT_V1):
            scope["path"] = f"/v1{scope['path']}"
        path = scope["path"]
        method = scope["method"]
        given_id = headers.get(b"x-request-id")
        request_id = given_id.decode() if given_id and _PLAIN_ID.fullmatch(given_id) else next(self._request_ids)
        dialect = dialect_of(path, headers)
        route = ROUTES.get(path)
        rights = Rights(name=f"machine:{guest}", is_admin=False) if guest else _NOBODY
        try:
            if not guest:
                self.guards.check_source(headers)
            if b"origin" in headers:
                send = with_cors(send, headers[b"origin"])
                if method == "OPTIONS":
                    # A browser sends no key with a preflight, so this is answered before the key is checked.
                    await send_whole(send, 200, preflight_headers(headers), b"")
                    return
            via = read_via(headers[b"via"]) if b"via" in headers else ""
            if not guest:
                rights = self.guards.check_key(path, headers)
            peer = peer_of(headers) or guest
            if path == feed.PATH:
                await self._feeds.serve(peer, receive, send, lambda: self.guards.rights_of(headers))
                return
            announced_bytes = int(headers.get(b"content-length", 0))
            with Body(self._bodies, receive, announced_bytes, headers.get(b"content-type", b"")) as body:
                if route is None:
                    await self._serve_admin(
                        dialect, {**scope, "body": body, "peer": peer, "rights": rights}, receive, send
                    )
                    return
                _check_transport(path, method, headers)
                sender = _sender(request_id, via, peer, rights, headers)
                failure = await self._endpoint.serve(route, sender, Responder(send, dialect, request_id), body)
            if failure:
                self.refusals.note(failure, rights.name, scope)
        except HostlerError as error:
            self.refusals.note(error, rights.name, scope)
            await Responder(send, dialect, request_id).fail(error)
        except asyncio.CancelledError:
            await Responder(send, dialect, request_id).fail(shutting_down())
        except Exception:
            await Responder(send, dialect, request_id).fail(unexpected_error(request_id))

    async def _serve_admin(self, dialect: Dialect, scope: Scope, receive: Receive, send: Send) -> None:
        """Serves a route that needs no worker, such as a model list or the live page. A trailing slash is ignored."""
        path = scope["path"]
        scope["path"] = path.rstrip("/") or "/"
        for route in self._admin.routes[dialect]:
            match, route_scope = route.matches(scope)
            if match is Match.FULL:
                await route.handle({**scope, **route_scope}, receive, send)
                return
            if match is Match.PARTIAL:
                # The path matches and the method doesn't. Of GET and HEAD, `min` names GET.
                raise _wrong_method(path, min(route.methods or ()))
        raise _not_found(path, dialect)


def _sender(request_id: str, via: str, peer: str, rights: Rights, headers: Mapping[bytes, bytes]) -> Sender:
    priority = headers.get(b"x-hostler-priority", b"interactive").strip().lower()
    if priority not in (b"interactive", b"background"):
        raise bad_request("The header X-Hostler-Priority must be `background` or `interactive`.")
    product = _PRODUCT.match(headers.get(b"user-agent", b""))
    return Sender(
        request_id,
        via,
        saves_cache=headers.get(b"x-hostler-cache") != b"no-save",
        peer=peer,
        variant_id=headers.get(b"x-hostler-variant", b"").decode("latin-1"),
        rights=rights,
        # A client can lower its key's priority, and never raise it.
        is_background=rights.is_background or priority == b"background",
        client=product[0].decode() if product else "",
    )


def _check_transport(path: str, method: str, headers: Mapping[bytes, bytes]) -> None:
    """Refuses a request for a model that doesn't come as a plain POST."""
    if headers.get(b"upgrade", b"").lower() == b"websocket":
        # This status makes Codex fall back to HTTP.
        raise HostlerError(426, "no_websocket", "Hostler has no WebSocket API. Send a POST.")
    if method != "POST":
        raise _wrong_method(path, "POST")
    if headers.get(b"content-encoding", b"identity").lower() != b"identity":
        raise HostlerError(415, "unsupported_encoding", "Hostler takes no compressed bodies. Send plain JSON.")


def _not_found(path: str, dialect: Dialect) -> HostlerError:
    """Returns the error for an unknown path. It suggests a route if the path has only the wrong prefix for it."""
    quoted_path = repr(path[:_MAX_QUOTED_PATH])
    if dialect.not_found:
        return HostlerError(404, "route_not_found", dialect.not_found.format(quoted_path))
    fix = f"The API has {', '.join(ROUTES)} and /v1/models."
    for known in (*ROUTES, "/v1/models"):
        if path.rstrip("/").endswith(known.removeprefix("/v1")):
            fix = f"Did you mean {known}?"
            break
    return HostlerError(404, "route_not_found", f"There is no route {quoted_path}. {fix}")


def _wrong_method(path: str, method: str) -> HostlerError:
    return HostlerError(405, "method_not_allowed", f"{path[:_MAX_QUOTED_PATH]} takes {method} requests.")
