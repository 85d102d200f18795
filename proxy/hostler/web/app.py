"""The ASGI application. Relayed routes skip the framework, whose cost would be paid on every token."""

import re
import secrets
from itertools import count

from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from ..dialects import ROUTES, Dialect, dialect_of
from ..errors import HostlerError
from ..relay import Caller
from .admin import Admin
from .endpoint import Endpoint, check_size
from .guards import Guards, preflight_headers, read_via, with_cors
from .responder import Responder, send_whole

_PLAIN_ID = re.compile(rb"[\w.:-]{1,128}")


class App:
    def __init__(self, guards: Guards, endpoint: Endpoint, admin: Admin) -> None:
        self.guards, self._endpoint, self._admin = guards, endpoint, admin
        self._ids = map(f"req_{secrets.token_hex(4)}{{:08x}}".format, count())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path, method = dict(scope["headers"]), scope["path"], scope["method"]
        given = headers.get(b"x-request-id")
        request_id = given.decode() if given and _PLAIN_ID.fullmatch(given) else next(self._ids)
        dialect, route = dialect_of(path, headers), ROUTES.get(path)
        try:
            self.guards.check_source(headers)
            if b"origin" in headers:
                send = with_cors(send, headers[b"origin"])
                if method == "OPTIONS":  # a browser sends no key with it
                    return await send_whole(send, 200, preflight_headers(headers), b"")
            via = read_via(headers[b"via"]) if b"via" in headers else ""
            self.guards.check_key(path, headers)
            check_size(int(headers.get(b"content-length", 0)))
            if route is None:
                return await self._answer(dialect, scope, receive, send)
            if headers.get(b"upgrade", b"").lower() == b"websocket":  # Codex falls back to HTTP on this status
                raise HostlerError(426, "no_websocket", "Hostler has no WebSocket API. Send a POST.")
            if method != "POST":
                raise _wrong_method(path, "POST")
            if headers.get(b"content-encoding", b"identity").lower() != b"identity":
                raise HostlerError(415, "unsupported_encoding", "Hostler takes no compressed bodies. Send plain JSON.")
            caller = Caller(request_id, via, saves_cache=headers.get(b"x-hostler-cache") != b"no-save")
            return await self._endpoint.serve(route, caller, Responder(send, dialect, request_id), receive)
        except HostlerError as error:
            return await Responder(send, dialect, request_id).fail(error)

    async def _answer(self, dialect: Dialect, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        scope["path"] = path.rstrip("/") or "/"
        for route in self._admin.routes[dialect]:
            match, child = route.matches(scope)
            if match is Match.FULL:
                return await route.handle({**scope, **child}, receive, send)
            if match is Match.PARTIAL:
                raise _wrong_method(path, min(route.methods or ()))
        if dialect.not_found:
            raise HostlerError(404, "route_not_found", dialect.not_found.format(repr(path[:200])))
        near = [known for known in (*ROUTES, "/v1/models") if path.rstrip("/").endswith(known.removeprefix("/v1"))]
        fix = f"Did you mean {near[0]}?" if near else f"The API has {', '.join(ROUTES)} and /v1/models."
        raise HostlerError(404, "route_not_found", f"There is no route {path[:200]!r}. {fix}")


def _wrong_method(path: str, method: str) -> HostlerError:
    return HostlerError(405, "method_not_allowed", f"{path[:200]} takes {method} requests.")
