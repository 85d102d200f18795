"""One HTTP/1.1 connection to a worker, parsed by llhttp. A general client costs several times more for each token."""

import asyncio
from collections.abc import Callable
from copy import copy
from typing import cast

import httptools

from hostler_backends.protocol.attachments import Parts
from hostler_backends.protocol.engine_api import Refused

_HIGH_WATER = 256 * 1024  # With more unread bytes than this, reading pauses, which makes the worker wait.
_MAX_HEADER_BYTES = 256 * 1024
_SLICE_BYTES = 2**20  # A larger body is written in slices, because TLS would encrypt all of it in one go.


class Broken(Exception):
    """The connection failed, or ended before the reply did. The text completes "the worker ..."."""


class Declined(Broken, Refused):
    """The worker answered, but with something other than what was asked for."""


class Stalled(Broken):
    """Hostler gave up on the worker."""


class Stuck(Stalled):
    """Hostler gave up on one request, though the worker serves others."""


class Unreachable(Broken):
    """No connection could be made, so the worker never had the request."""


class WrongCertificate(Unreachable):
    """What answered at a paired machine's address is not that machine, or it has a new certificate."""


class Exhausted(Broken):
    """Hostler had no descriptor for the connection, which says nothing about the worker."""


class Connection(asyncio.Protocol):
    """A connection that carries one request at a time.

    Call `exchange` to send a request, and then `read` until it returns no bytes. Meanwhile asyncio passes what arrives
    to the parser, whose callbacks store the headers and the body here, and the waiting reader is woken.
    """

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._wakeup: asyncio.Future[None] | None = None  # What the reader waits on.
        self._parts: list[bytes] = []  # The unread parts of the body.
        self._unread = 0  # Their size in bytes.
        self._error: Broken | None = None
        self._on_complete: Callable[[], None] | None = None
        self._complete = True  # No reply is due: the last one has fully arrived, or no request has been sent.
        self._keep_alive = False
        self._is_writing_paused = False
        self._has_sent_all = True
        self.status = 0  # It is 0 until all of the reply's headers are in.
        self.headers: dict[bytes, bytes] = {}
        self.received = 0  # How many bytes of the current reply have arrived, its headers included.

    @property
    def reusable(self) -> bool:
        """Whether another request can be sent on it."""
        return self._complete and self._keep_alive and self._has_sent_all and not self._transport.is_closing()

    async def exchange(self, head: bytes, body: Parts) -> None:
        """Sends a request, and returns when the reply's status and headers are in."""
        self._parts = []
        self._unread = 0
        self._complete = False
        self.status = 0
        self.headers = {}
        self.received = 0
        if self._transport.is_closing():
            raise Broken("closed the connection")
        if sum(map(len, body)) <= _SLICE_BYTES:
            self._transport.writelines((head, *body))
        else:
            await self._write_slices((head, *body))
        while not self.status:
            await self._wait()

    async def _write_slices(self, parts: Parts) -> None:
        """Writes as fast as the worker reads, and stops if it answers before it has read all."""
        self._has_sent_all = False
        for part in parts:
            for start in range(0, len(part), _SLICE_BYTES):
                while self._is_writing_paused and not self.status:
                    await self._wait()
                if self.status or self._transport.is_closing():
                    return
                self._transport.write(memoryview(part)[start : start + _SLICE_BYTES])
                await asyncio.sleep(0)
        self._has_sent_all = True

    async def read(self) -> bytes:
        """Returns all of the body that has arrived and is unread, waiting for some if need be. At its end it is b""."""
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
        """Returns the rest of the body, or raises Broken if that has more than `limit` bytes."""
        body = bytearray()
        while data := await self.read():
            body += data
            if len(body) > limit:
                raise Broken(f"sent a reply of over {limit:,} bytes")
        return bytes(body)

    def when_complete(self, callback: Callable[[], None], timeout: float) -> None:
        """Calls back once the whole reply has arrived, or closes the connection if that takes too long.

        A stream's last event often comes just ahead of the end of the HTTP body, and the connection can't be reused
        before that.
        """
        if self._complete or self._error:
            callback()
            return
        timer = self._loop.call_later(timeout, self.close)

        def completed() -> None:
            timer.cancel()
            callback()

        self._on_complete = completed

    def close(self) -> None:
        self._transport.abort()

    def fail(self, error: Broken) -> None:
        """Closes the connection. The reader gets this error, unless there was an earlier one."""
        self._error = self._error or error
        self._keep_alive = False
        self.close()

    def _wait(self) -> asyncio.Future[None]:
        """Returns a future that is done when more has arrived or the connection is lost. Raises if it has failed."""
        if self._error:
            # A copy is raised, because a traceback on the stored error would keep the request in memory.
            raise copy(self._error)
        self._wakeup = self._loop.create_future()
        return self._wakeup

    def _wake(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._is_writing_paused = True

    def resume_writing(self) -> None:
        self._is_writing_paused = False
        self._wake()

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail(Broken("sent something that is not HTTP"))
        if not self.status and self.received > _MAX_HEADER_BYTES:
            self.fail(Broken("sent endless headers"))
        if self._complete and self._on_complete:
            callback = self._on_complete
            self._on_complete = None
            callback()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        is_chunked = b"chunked" in self.headers.get(b"transfer-encoding", b"").lower()
        ends_at_close = not is_chunked and b"content-length" not in self.headers
        closed_cleanly = exc is None and self._error is None
        if self.status and ends_at_close and closed_cleanly:
            self._complete = True
        if self._error is None:
            self._error = Broken("closed the connection mid-reply" if self.status else "closed the connection")
        self._keep_alive = False
        self._on_complete = None
        # The parser refers back to this object, and the cycle would keep both in memory.
        del self._parser
        self._wake()

    # llhttp's callbacks

    def on_message_begin(self) -> None:
        if self._complete:
            # Raising stops the parser, and `data_received` then closes the connection.
            raise Broken("a reply that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        # A header that comes after the status is set is a trailer, and is ignored.
        if not self.status:
            self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:
            self.status = status
        else:
            # This was an interim reply, such as 100 Continue. The real one follows.
            self.headers = {}

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)
        self._unread += len(part)
        # Only the part that crosses the mark pauses reading.
        if self._unread > _HIGH_WATER and self._unread - len(part) <= _HIGH_WATER:
            self._transport.pause_reading()

    def on_message_complete(self) -> None:
        if not self.status:
            # Only an interim reply has ended.
            return
        self._complete = True
        self._keep_alive = self._parser.should_keep_alive()
        if self._unread > _HIGH_WATER:
            # No more of this reply can pile up, and a paused connection would not notice the worker closing it.
            self._transport.resume_reading()
