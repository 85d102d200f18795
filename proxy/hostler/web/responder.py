"""Sends one reply to a client. Nothing goes out before the first output, so that errors keep their HTTP status."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from starlette.types import Send

from ..dialects import Route, Writer
from ..errors import HostlerError
from ..fleet import Worker
from ..upstream.chunks import Chunk

Headers = list[tuple[bytes, bytes]]

_MAX_HELD = 2**20


class Responder:
    new_writer: Callable[[], Writer]
    _writer: Writer

    def __init__(self, send: Send, route: Route, request_id: str) -> None:
        self.committed = False
        self._send, self._route = send, route
        self._headers = [(b"x-request-id", request_id.encode())]
        self._held = b""

    def begin(self, worker: Worker) -> None:
        self._writer, self._held = self.new_writer(), b""
        self._headers[1:] = _worker_headers(worker.id, worker.variant.format)

    async def write(self, chunks: list[Chunk]) -> None:
        data = self._writer.feed(chunks)
        if data and not self.committed:
            self._held += data
            if not any(chunk.has_output for chunk in chunks) and len(self._held) < _MAX_HELD:
                return
            data, self._held = self._held, b""
            headers = [(b"content-type", self._writer.content_type), (b"cache-control", b"no-cache"), *self._headers]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self.committed = True
        if data:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def finish(self, usage: dict[str, Any] | None) -> None:
        body = self._held + self._writer.finish(usage)
        if self.committed:
            await self._send({"type": "http.response.body", "body": body})
        else:
            await send_whole(self._send, 200, [(b"content-type", self._writer.content_type), *self._headers], body)

    async def fail(self, error: HostlerError) -> None:
        if self.committed:
            await self._send({"type": "http.response.body", "body": self._route.error_event(error)})
        else:
            await send_error(self._send, error, self._route.error_body(error), self._headers)


async def send_error(send: Send, error: HostlerError, body: bytes, headers: Headers) -> None:
    headers = [(b"content-type", b"application/json"), *headers]
    if error.retry_after is not None:
        headers.append((b"retry-after", b"%d" % error.retry_after))
    if error.status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    await send_whole(send, error.status, headers, body)


async def send_whole(send: Send, status: int, headers: Headers, body: bytes) -> None:
    await send(
        {"type": "http.response.start", "status": status, "headers": [*headers, (b"content-length", b"%d" % len(body))]}
    )
    await send({"type": "http.response.body", "body": body})


@lru_cache(maxsize=1024)
def _worker_headers(worker_id: str, kind: str) -> Headers:
    name = quote(worker_id, safe="@:/+", errors="replace")
    return [(b"x-hostler-worker", name.encode()), (b"x-hostler-format", kind.encode())]
