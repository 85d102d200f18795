"""An HTTP client for one worker, over a Unix socket, TCP or TLS."""

import asyncio
import errno
import hashlib
import os
import secrets
import ssl
import sys
import time
from contextlib import closing, suppress
from functools import cache
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakSet

import msgspec

from hostler_backends.protocol.attachments import Parts
from hostler_backends.protocol.request import OUTSIDE_V1

from .. import descriptors
from ..variants import Pin
from .activity import OpenRequest
from .connection import Broken, Connection, Declined, Exhausted, Stalled, Unreachable, WrongCertificate

# This process's name in the Via header. A request that arrives with it has been sent round in a loop.
SELF = f"hostler-{secrets.token_hex(8)}"

_CONNECT_SECONDS = 5
_DRAIN_SECONDS = 1  # How long a released connection may take to receive the end of its reply.
_MAX_IDLE_CONNECTIONS = 64
_MAX_IDLE_SECONDS = 60  # Routers forget idle connections without telling either end.
_MAX_ANSWER_BYTES = 256 * 2**20  # The limit on what `ask` reads.


class Client:
    """Sends requests to one worker, and keeps idle connections to it for reuse.

    `get` and `post` return the connection once the reply's headers are in. The caller reads the body from it, and then
    either closes it or passes it to `release`. A failure to connect or to get a reply raises Broken.
    """

    def __init__(
        self, base_url: str, *, socket: str | None = None, api_key: str | None = None, pin: Pin | None = None
    ) -> None:
        self._url = urlsplit(base_url)
        self._socket = socket
        self._pin = pin
        self._headers = f"host: {self._url.netloc}\r\nuser-agent: hostler\r\naccept-encoding: identity\r\n"
        self._api_key = api_key
        if api_key:
            self._headers += f"authorization: Bearer {api_key}\r\n"
        self._idle: list[tuple[Connection, float]] = []  # Each with the time at which it became idle.
        self._connections: WeakSet[Connection] = WeakSet()  # All of them, idle or not.
        self._closed = False

    async def get(self, path: str) -> Connection:
        """Sends a GET. The path starts at the server's root, and not at the base URL."""
        return await self._request(f"GET {path} HTTP/1.1\r\n{self._headers}via: 1.1 {SELF}\r\n\r\n", [])

    async def post(
        self, route: str, body: Parts, headers: str, via: str = "", watched: OpenRequest | None = None
    ) -> Connection:
        """Sends a POST to a route under the base URL, or beside it for those that llama-server has there.

        `via` is the start of the Via header, for earlier proxies. `watched` is told its connection before any reply.
        """
        base = self._url.path.removesuffix("/v1") if route in OUTSIDE_V1 else self._url.path
        return await self._post(base + route, body, headers, via, watched)

    async def ask(self, path: str, body: object = None) -> Any:
        """Calls one of an engine's own routes, and returns the JSON that it answers with.

        It sends a GET, or a POST if there is a body. Any other answer raises Declined.
        """
        if body is None:
            connection = await self.get(path)
        else:
            headers = "x-request-id: hostler\r\ncontent-type: application/json\r\n"
            connection = await self._post(path, [msgspec.json.encode(body)], headers)
        with closing(connection):
            answer = await connection.read_all(_MAX_ANSWER_BYTES)
        with suppress(ValueError, RecursionError):
            if connection.status == 200:
                return msgspec.json.decode(answer)
        raise Declined(f"answered {connection.status} to {path}", connection.status)

    async def connect_and_close(self) -> None:
        """Raises Broken unless the worker can be reached."""
        (await self._connect()).close()

    def release(self, connection: Connection) -> None:
        """Takes back a connection whose reply has been read, and keeps it for reuse if it can.

        A caller that abandons a reply closes the connection instead, which tells the worker to stop.
        """

        def keep_or_close() -> None:
            if connection.reusable and not self._closed and len(self._idle) < _MAX_IDLE_CONNECTIONS:
                self._idle.append((connection, time.time()))
            else:
                connection.close()

        connection.when_complete(keep_or_close, timeout=_DRAIN_SECONDS)

    def redact(self, text: str) -> str:
        """Hides the worker's API key in a text, because some servers quote it in their errors."""
        return text.replace(self._api_key, "[key]") if self._api_key else text

    def give_up(self, reason: str) -> None:
        """Fails every open request with Stalled."""
        for connection in list(self._connections):
            connection.fail(Stalled(reason))

    def close(self) -> None:
        """Closes the idle connections. Those in use are closed when they are released."""
        self._closed = True
        self.close_idle()

    def close_idle(self) -> None:
        while self._idle:
            connection, _ = self._idle.pop()
            connection.close()

    async def _post(
        self, path: str, body: Parts, headers: str, via: str = "", watched: OpenRequest | None = None
    ) -> Connection:
        head = (
            f"POST {path} HTTP/1.1\r\n{self._headers}via: {via}1.1 {SELF}\r\n"
            f"{headers}content-length: {sum(map(len, body))}\r\n\r\n"
        )
        return await self._request(head, body, watched)

    async def _request(self, head: str, body: Parts, watched: OpenRequest | None = None) -> Connection:
        """Sends a request on an idle connection if there is one, and otherwise on a new one."""
        connection = self._take_idle()
        if connection:
            try:
                return await _exchange_or_close(connection, head, body, watched)
            except Broken as broken:
                if connection.received or isinstance(broken, Stalled):
                    raise
                # No byte came back, so the worker had probably closed the idle connection. A new one is tried.
        connection = await self._connect()
        self._connections.add(connection)
        return await _exchange_or_close(connection, head, body, watched)

    def _take_idle(self) -> Connection | None:
        """Returns the most recently used connection that is still good, and closes any stale ones on the way."""
        while self._idle:
            connection, idle_since = self._idle.pop()
            # This is the wall clock, because a router goes on counting while this machine sleeps.
            if connection.reusable and time.time() - idle_since < _MAX_IDLE_SECONDS:
                return connection
            connection.close()
        return None

    async def _connect(self) -> Connection:
        """Opens a new connection, and turns any failure into Broken."""
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                return await self._open()
        except ssl.SSLCertVerificationError as error:
            fix = "If a private authority signed it, name that authority's file in SSL_CERT_FILE"
            raise Broken(f"has a certificate that can't be trusted ({error.verify_message}). {fix}") from None
        except ssl.SSLError as error:
            raise Broken(f"doesn't speak TLS ({error.reason}). Try http://") from None
        except (OSError, UnicodeError) as error:
            # A timeout is an OSError too. A host name that can't be encoded raises UnicodeError.
            raise _unreachable(error) from None

    async def _open(self) -> Connection:
        loop = asyncio.get_running_loop()
        if self._socket:
            _, connection = await loop.create_unix_connection(Connection, self._socket)
            return connection
        uses_tls = self._url.scheme == "https"
        host = self._url.hostname or ""
        port = self._url.port or (443 if uses_tls else 80)
        if self._pin:
            return await _open_pinned(self._pin, port)
        _, connection = await loop.create_connection(Connection, host, port, ssl=_tls_context() if uses_tls else None)
        return connection


async def _open_pinned(pin: Pin, port: int) -> Connection:
    """Connects to a paired machine, and makes sure of its certificate before anything is sent."""
    loop = asyncio.get_running_loop()
    transport, connection = await loop.create_connection(Connection, pin.address, port, ssl=_pinned_context())
    certificate = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
    if hashlib.sha256(certificate).hexdigest() != pin.fingerprint:
        connection.close()
        fix = "If it has been set up anew, run `hostler pair` there again"
        raise WrongCertificate(f"has another certificate at {pin.address} than the one in its token. {fix}")
    return connection


def _unreachable(error: OSError | UnicodeError) -> Broken:
    """Returns the error for a failure to connect, with the system's own words for the cause."""
    number = getattr(error, "errno", None) or 0
    if number in (errno.EMFILE, errno.ENFILE) or descriptors.are_exhausted():
        return Exhausted("can't be asked, because Hostler is out of file descriptors")
    # The resolver's error numbers may be negative, and a timeout has neither a number nor a text.
    reason = os.strerror(number) if number > 0 else str(error)
    message = f"can't be reached ({reason or 'no answer'})"
    if sys.platform == "darwin" and number == errno.EHOSTUNREACH:
        # macOS reports a missing permission for the local network as an unreachable host.
        message += ". If it is up, allow Python under System Settings, Privacy & Security, Local Network"
    return Unreachable(message)


async def _exchange_or_close(connection: Connection, head: str, body: Parts, watched: OpenRequest | None) -> Connection:
    """Sends a request and waits for the reply's headers. A failure or a cancellation closes the connection."""
    if watched:
        watched.connection = connection
    try:
        await connection.exchange(head.encode(), body)
    except BaseException:
        connection.close()
        raise
    return connection


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


@cache
def _pinned_context() -> ssl.SSLContext:
    """Returns a context that trusts no authority. The certificate's fingerprint is checked in the place of that."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context
