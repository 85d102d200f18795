"""uvicorn's HTTP/1.1 protocol, with limits on the headers' size and on clients that stop sending or reading.

A request's *head* is its request line and its headers. httptools calls the `on_` methods as it parses.
"""

import asyncio
import fcntl
import logging
import socket
import sys
import termios
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .. import descriptors
from ..dialects import DEFAULT
from ..errors import HostlerError, out_of_descriptors
from .responder import send_whole

log = logging.getLogger("hostler")

MAX_HEAD_BYTES = 64 * 2**10
_HEADER_PUNCTUATION_BYTES = len(": \r\n")
_SO_NWRITE = 0x1024  # macOS's socket option for the number of unsent bytes, which Python doesn't name

_TOO_LARGE = HostlerError(
    431, "headers_too_large", f"The URL and headers are over {MAX_HEAD_BYTES // 1024} KiB. Send less."
)
_NOT_HTTP = HostlerError(
    400, "invalid_request", "That is not an HTTP/1.1 request. Hostler speaks http://, not https://."
)


async def _turn_away(scope: Any, receive: Any, send: Any) -> None:
    """Answers on a connection that is one too many. It reads the request first, or the client would see a reset."""
    while (await receive()).get("more_body"):
        pass
    headers = [(b"content-type", b"application/json"), (b"retry-after", b"1"), (b"connection", b"close")]
    await send_whole(send, 503, headers, DEFAULT.error_body(out_of_descriptors()))


class LimitedProtocol(HttpToolsProtocol):
    """One client's connection."""

    # Whether the next bytes belong to a request's head, as opposed to its body.
    _in_head = True
    # The bytes that arrived while the head was being read. They may include the start of the body.
    _head_bytes = 0
    # How long the client has spent sending its current request. It is None between requests.
    _sending_seconds: float | None = 0
    # How much of the reply the client had not read at the last tick, and for how long that has not shrunk.
    _unread_bytes = 0
    _not_reading_seconds = 0.0

    def tick(self, seconds: float, timeout: float) -> None:
        """Counts `seconds` as having passed, and drops the client if it has stalled for longer than `timeout`.

        The server ticks all its connections in one sweep. That costs less than a timer for each request, and it
        doesn't count time for which the machine was asleep.
        """
        self._check_reading(seconds, timeout)
        self._check_sending(seconds, timeout)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        excess = len(self.connections) - descriptors.max_clients()
        if excess > descriptors.max_clients() // 4:
            transport.abort()
        elif excess > 0:
            self.app = _turn_away

    def data_received(self, data: bytes) -> None:
        if self._sending_seconds is None:
            self._sending_seconds = 0
        if self._in_head:
            self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(_NOT_HTTP)
        except httptools.HttpParserUpgrade as upgrade:
            end_of_head = upgrade.args[0]
            self._decline_upgrade(data[end_of_head:])
        if self._in_head and self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(_TOO_LARGE)

    def on_headers_complete(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:
            # That count may include some of the body, so the head is now measured exactly.
            self._head_bytes = self._exact_head_bytes()
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse(_TOO_LARGE)
                raise _TOO_LARGE.with_traceback(None)  # An exception is the only way to stop the parser.
        if self.parser.should_upgrade():
            return  # The parser raises HttpParserUpgrade next, and the request is then parsed again.
        # This raises for a bad URL, while the head still counts as unanswered.
        super().on_headers_complete()
        self._in_head = False
        self._head_bytes = 0

    def on_message_complete(self) -> None:
        if self._in_head:
            return  # This request offered an upgrade, so uvicorn has not seen it yet.
        self._in_head = True
        self._sending_seconds = None
        super().on_message_complete()

    def _check_reading(self, seconds: float, timeout: float) -> None:
        """Drops a client that has stopped reading its reply."""
        unread = self.transport.get_write_buffer_size()
        if unread:
            # A slow reader shrinks the kernel's queue long before it shrinks the transport's buffer.
            unread += self._bytes_queued_in_kernel()
        if 0 < self._unread_bytes <= unread:
            self._not_reading_seconds += seconds
        else:
            self._not_reading_seconds = 0
        self._unread_bytes = unread
        if self._not_reading_seconds > timeout:
            log.warning("dropped a client that read nothing for its `client_timeout` of %g s", timeout)
            self.transport.abort()

    def _check_sending(self, seconds: float, timeout: float) -> None:
        """Refuses a client that takes too long to send its request. Time spent waiting for a reply doesn't count."""
        if self._sending_seconds is None or self._owes_reply():
            return
        self._sending_seconds += seconds
        if self._sending_seconds > timeout:
            message = f"The request was not sent within {timeout:g} s. Send it faster, or raise `client_timeout`."
            self._refuse(HostlerError(408, "request_timeout", message))

    def _owes_reply(self) -> bool:
        """Whether a request has arrived in full and has not been answered in full."""
        if self.pipeline:
            return True
        return bool(self.cycle) and not self.cycle.more_body and not self.cycle.response_complete

    def _exact_head_bytes(self) -> int:
        header_bytes = sum(len(name) + len(value) + _HEADER_PUNCTUATION_BYTES for name, value in self.headers)
        return len(self.url) + header_bytes

    def _decline_upgrade(self, after_head: bytes) -> None:
        """Serves a request that offers another protocol as plain HTTP/1.1.

        Some clients offer HTTP/2 with every request. The parser would skip such a request's body, so a new parser
        reads the request again without the Connection header that makes the offer.
        """
        method = self.parser.get_method()
        if method == b"CONNECT":
            self._refuse(_NOT_HTTP)
            return
        lines = [b"%b %b HTTP/1.1\r\n" % (method, self.url)]
        for name, value in self.headers:
            if not name.endswith(b"connection"):  # The parser treats Proxy-Connection as Connection.
                lines.append(b"%b: %b\r\n" % (name, value))
        self.parser = httptools.HttpRequestParser(self)
        self._head_bytes = 0
        self.data_received(b"".join(lines) + b"\r\n" + after_head)

    def _bytes_queued_in_kernel(self) -> int:
        """Returns the size of the socket's send queue, or 0 if the system doesn't say."""
        connection = self.transport.get_extra_info("socket")
        try:
            if sys.platform == "darwin":
                return int(connection.getsockopt(socket.SOL_SOCKET, _SO_NWRITE))
            answer = fcntl.ioctl(connection.fileno(), termios.TIOCOUTQ, bytes(4))
            return int.from_bytes(answer, sys.byteorder)
        except (OSError, ValueError):
            return 0

    def _refuse(self, error: HostlerError) -> None:
        """Closes the connection. The error is sent first if the client has begun a request that has no reply yet."""
        awaits_reply = self._head_bytes > 0 if self._in_head else not self.cycle.response_started
        if awaits_reply and not self.transport.is_closing():
            self._send_error(error)
        self.transport.close()

    def _send_error(self, error: HostlerError) -> None:
        body = DEFAULT.error_body(error)
        lines = [
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}",
            "content-type: application/json",
            f"content-length: {len(body)}",
            "connection: close",
        ]
        self.transport.write("\r\n".join(lines).encode() + b"\r\n\r\n" + body)
