"""Access control: API keys, the Host and Origin checks that keep foreign web pages out, CORS, and loop detection."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping
from fnmatch import fnmatchcase

from starlette.types import Message, Send

from ..config import ALL_RIGHTS, Rights, Settings
from ..errors import Culprit, HostlerError
from ..upstream.client import SELF
from . import page
from .responder import Headers

_NO_KEY_NEEDED = {"/", "/health", *page.FILES}
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")

# The origins of desktop and mobile apps. A page from the web can't have one of these.
_APP_SCHEMES = ("app", "file", "tauri", "vscode-webview", "vscode-file", "capacitor")

_HOSTLER_NAME = re.compile(r"hostler-[0-9a-f]{16}")


class Guards:
    """The checks that a request must pass before it is routed. Each raises a `HostlerError` to refuse it."""

    def __init__(self, settings: Settings) -> None:
        hosts = (*_own_host_names(), settings.listen.host, *settings.allowed_hosts)
        self._host_patterns = [_host_name(host) for host in hosts]
        self._origin_patterns = [origin.lower() for origin in settings.allowed_origins]
        self._keys = {key.encode(): rights for key, rights in settings.rights.items()}

    def check_source(self, headers: Mapping[bytes, bytes]) -> None:
        """Refuses a request whose Host or Origin is not allowed.

        The Host check stops DNS rebinding, in which a web page reaches localhost through a DNS name of its own.
        """
        host = headers.get(b"host", b"localhost").decode("latin-1")
        if not self._is_allowed_host(host):
            message = f"The host {host[:200]!r} is not allowed. If it is yours, add it to `allowed_hosts`."
            raise HostlerError(403, "host_not_allowed", message)
        if b"origin" not in headers:
            return
        origin = headers[b"origin"].decode("latin-1")
        if not self._is_allowed_origin(origin, host):
            message = f"The origin {origin[:200]!r} is not allowed. If it is yours, add it to `allowed_origins`."
            raise HostlerError(403, "origin_not_allowed", message)

    def check_key(self, path: str, headers: Mapping[bytes, bytes]) -> Rights:
        """Returns a request's rights. It refuses one that needs a key, and has no valid one."""
        rights = ALL_RIGHTS if path in _NO_KEY_NEEDED else self.rights_of(headers)
        if rights is None:
            message = "A valid key is needed. Send one of `api_keys` as `Authorization: Bearer KEY` or `x-api-key`."
            raise HostlerError(401, "invalid_api_key", message)
        return rights

    def rights_of(self, headers: Mapping[bytes, bytes]) -> Rights | None:
        """Returns the rights of a request's bearer token, or else of its `x-api-key`."""
        if not self._keys:
            return ALL_RIGHTS
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer_token = token.strip() if scheme.lower() == b"bearer" else b""
        # Every comparison is made, even after a match, so that the time taken says nothing about the keys.
        found = None
        for offered in (headers.get(b"x-api-key", b""), bearer_token):
            for key, rights in self._keys.items():
                if hmac.compare_digest(key, offered):
                    found = rights
        return found

    def _is_allowed_host(self, host: str) -> bool:
        """Whether a Host header is allowed. Any IP address is, because DNS rebinding needs a name."""
        name = _host_name(host)
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return any(fnmatchcase(name, pattern) for pattern in self._host_patterns)
        return True

    def _is_allowed_origin(self, origin: str, host: str) -> bool:
        """Whether an origin is Hostler's own, a page on the client's machine, an app, or one that the config allows."""
        origin = origin.lower()
        scheme, _, authority = origin.partition("://")
        if authority == host.lower() or scheme in _APP_SCHEMES:
            return True
        name = _host_name(authority)
        if name in _LOCAL_HOSTS or name.endswith(".localhost"):
            return True
        return any(fnmatchcase(origin, pattern) for pattern in self._origin_patterns)


def _own_host_names() -> tuple[str, ...]:
    """Returns the names and patterns by which clients usually reach this machine."""
    full_name = socket.gethostname().lower()
    short_name = full_name.partition(".")[0]
    return ("localhost", "*.localhost", "host.docker.internal", full_name, short_name, f"{short_name}.local")


def _host_name(host: str) -> str:
    """Returns a host in lower case, without its port, its IPv6 brackets or its final dot."""
    host = host.lower()
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0].removesuffix(".")


def read_via(header: bytes) -> str:
    """Reads the Hostlers that a request has passed through from its Via header, and refuses a loop.

    Returns them as the start of a new Via header, to which this Hostler's name can be appended.
    """
    names = _HOSTLER_NAME.findall(header.decode("latin-1"))
    if SELF in names:
        message = "The request came back to a Hostler that had passed it on. Break the ring in their `servers`."
        raise HostlerError(508, "loop_detected", message, Culprit.NOBODY)
    return "".join(f"1.1 {name}, " for name in names)


def peer_of(headers: Mapping[bytes, bytes]) -> str:
    """Returns the name of the Hostler that has sent a request, or an empty one if a client has."""
    names = _HOSTLER_NAME.findall(headers[b"via"].decode("latin-1")) if b"via" in headers else []
    return names[-1] if names else ""


def with_cors(send: Send, origin: bytes) -> Send:
    """Wraps an ASGI `send`, so that the reply has the CORS headers that let `origin` read it."""
    cors_headers = [
        (b"access-control-allow-origin", origin),
        (b"access-control-expose-headers", b"*"),
        (b"vary", b"origin"),
    ]

    async def send_with_cors(message: Message) -> None:
        if "headers" in message:
            message = {**message, "headers": [*message["headers"], *cors_headers]}
        await send(message)

    return send_with_cors


def preflight_headers(headers: Mapping[bytes, bytes]) -> Headers:
    """Returns the headers of the reply to a CORS preflight. They allow whichever request headers it asks for."""
    return [
        (b"access-control-allow-methods", b"GET, HEAD, POST"),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
        (b"access-control-max-age", b"600"),
    ]
