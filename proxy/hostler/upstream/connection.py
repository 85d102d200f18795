"""One HTTP/1.1 connection, parsed by llhttp. General clients cost several times more for each token."""

import asyncio
from collections.abc import Callable
from copy import copy
from typing import cast

import httptools

_HIGH_WATER = 256 * 1024  # unread bytes at which the worker is made to wait
_MAX_HEAD = 256 * 1024


class Broken(Exception):
    """The connection failed, or ended before the reply did. The text completes "the worker ..."."""


class Declined(Broken):
    """It answered, with something other than what was asked for."""


class Stalled(Broken):
    """Hostler gave up on the worker."""


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._wakeup: asyncio.Future[None] | None = None
        self._parts: list[bytes] = []
        self._unread = 0
        self._error: Broken | None = None
        self._on_complete: Callable[[], None] | None = None
        self._complete = True  # no reply is due yet
        self._keep_alive = False
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.received = 0  # bytes of the current reply

    @property
    def reusable(self) -> bool:
        return self._complete and self._keep_alive and not self._transport.is_closing()

    async def exchange(self, head: bytes, body: bytes) -> None:
        """Sends a request, and returns when the reply's status and headers are in."""
        self._parts, self._unread, self._complete = [], 0, False
        self.status, self.headers, self.received = 0, {}, 0
        if self._transport.is_closing():
            raise Broken("closed the connection")
        self._transport.writelines((head, body))
        while not self.status:
            await self._wait()

    async def read(self) -> bytes:
        """All of the body that has arrived and is unread; nothing at its end."""
        while not self._parts:
            if self._complete:
                return b""
            await self._wait()
        data = b"".join(self._parts)
        self._parts.clear()
        if self._unread > _HIGH_WATER and not self._transport.is_closing():
            self._transport.resume_reading()
        self._unread = 0
        return data

    async def read_all(self, limit: int) -> bytes:
        body = bytearray()
        while data := await self.read():
            body += data
            if len(body) > limit:
                raise Broken(f"sent a reply of over {limit:,} bytes")
        return bytes(body)

    def when_complete(self, callback: Callable[[], None], patience: float) -> None:
        """A stream's last event often comes just ahead of the end of its body."""
        if self._complete or self._error:
            return callback()
        timer = self._loop.call_later(patience, self.close)

        def completed() -> None:
            timer.cancel()
            callback()

        self._on_complete = completed
        return None

    def close(self) -> None:
        self._transport.abort()

    def fail(self, error: Broken) -> None:
        self._error = self._error or error
        self._keep_alive = False
        self.close()

    def _wait(self) -> asyncio.Future[None]:
        if self._error:
            raise copy(self._error)  # the one that is kept must not hold a traceback, and so the request
        self._wakeup = self._loop.create_future()
        return self._wakeup

    def _wake(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail(Broken("sent something that is not HTTP"))
        if not self.status and self.received > _MAX_HEAD:
            self.fail(Broken("sent endless headers"))
        if self._complete and self._on_complete:
            callback, self._on_complete = self._on_complete, None
            callback()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        framed = b"content-length" in self.headers or b"chunked" in self.headers.get(b"transfer-encoding", b"").lower()
        if self.status and not framed and exc is None and self._error is None:
            self._complete = True  # the close is this reply's end
        self._error = self._error or Broken(
            "closed the connection mid-reply" if self.status else "closed the connection"
        )
        self._keep_alive, self._on_complete = False, None
        del self._parser  # it refers back to this
        self._wake()

    # llhttp's callbacks

    def on_message_begin(self) -> None:
        if self._complete:
            raise Broken("a reply that nobody asked for")  # stops the parser, and data_received hangs up

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # else it is a trailer
            self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:
            self.status = status
        else:
            self.headers = {}

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)
        self._unread += len(part)
        if self._unread > _HIGH_WATER >= self._unread - len(part):
            self._transport.pause_reading()

    def on_message_complete(self) -> None:
        if self.status:
            self._complete, self._keep_alive = True, self._parser.should_keep_alive()
            if self._unread > _HIGH_WATER:
                self._transport.resume_reading()
