"""Sends one reply to a client."""

import logging
import math
import time
from collections.abc import Sequence
from urllib.parse import quote

from starlette.types import Send

from hostler_backends.protocol.attachments import Attachment, attach
from hostler_backends.protocol.chunks import Chunk
from hostler_backends.protocol.request import Json

from ..dialects import Dialect, NewWriter, StreamingWriter, Writer
from ..errors import HostlerError
from ..fleet import Worker
from ..offload import offload

Headers = list[tuple[bytes, bytes]]

# Leaving a reply unfinished is ASGI's only way to break its connection, and uvicorn would log that as a bug.
logging.getLogger("uvicorn.error").addFilter(lambda record: "without completing response" not in str(record.msg))


class Responder:
    """The relay's sink for one HTTP request. A writer words the reply, and this sends it.

    The status and the headers go out with the writer's first bytes, so an error before then keeps its own status.
    """

    _new_writer: NewWriter
    _writer: Writer

    def __init__(self, send: Send, dialect: Dialect, request_id: str) -> None:
        self.streams = False
        self.sent_at: float | None = None  # When bytes were last sent. It is None until the headers have gone.
        self.held_since = math.inf  # When the model began to write output that the client can't have yet.
        self._attachments: Sequence[Attachment] = ()
        self._send = send
        self._dialect = dialect
        self._request_id = request_id
        self._worker: Worker | None = None

    def use_writer(self, new_writer: NewWriter, attachments: Sequence[Attachment]) -> None:
        """Sets the writer, once the request has been read. Only `fail` may be called before."""
        self._attachments = attachments
        self._new_writer = new_writer
        self._writer = new_writer()
        self.streams = isinstance(self._writer, StreamingWriter)

    @property
    def committed(self) -> bool:
        return self._writer.committed

    def begin(self, worker: Worker) -> None:
        is_retry = self._worker is not None
        if is_retry and not self.streams:
            self._writer = self._new_writer()
        self._worker = worker
        self._writer.begin(worker.variant.context)

    async def write(self, chunks: list[Chunk]) -> None:
        data = self._writer.feed(chunks)
        if data:
            await self._stream(data)

    def hold(self) -> None:
        self.held_since = min(self.held_since, time.monotonic())
        self._writer.hold()

    async def heartbeat(self) -> None:
        """Keeps a stream's client waiting. A JSON reply is never padded."""
        if isinstance(self._writer, StreamingWriter):
            await self._stream(self._writer.heartbeat())

    async def finish(self, usage: Json | None) -> None:
        body = self._with_attachments(await offload(self._writer.size, self._writer.finish, usage))
        if self.sent_at:
            await self._send({"type": "http.response.body", "body": body})
        else:
            await send_whole(self._send, 200, self._headers(self._writer.content_type), body)

    async def fail(self, error: HostlerError) -> None:
        """Ends the reply with an error: as the last event if the stream has begun, and otherwise as the reply."""
        if self.sent_at:
            # Audio has no place for an error. Its body is left without an end, so that it can't pass for whole.
            if isinstance(self._writer, StreamingWriter):
                await self._send({"type": "http.response.body", "body": self._writer.fail(error)})
            return
        headers = self._headers(b"application/json")
        if error.retry_after is not None:
            headers.append((b"retry-after", b"%d" % error.retry_after))
        if error.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        await send_whole(self._send, error.status, headers, self._dialect.error_body(error))

    def _with_attachments(self, data: bytes) -> bytes:
        """Puts back any medium that a reply repeats from its request, as the Responses API does with `metadata`."""
        return b"".join(attach(data, self._attachments)) if self._attachments else data

    def _headers(self, content_type: bytes, names_worker: bool = True) -> Headers:
        headers = [(b"content-type", content_type), (b"x-request-id", self._request_id.encode())]
        if self._worker and names_worker:
            worker_id = quote(self._worker.id, safe="@:/+", errors="replace")
            headers.append((b"x-hostler-worker", worker_id.encode()))
            headers.append((b"x-hostler-machine", quote(self._worker.variant.machine, errors="replace").encode()))
            headers.append((b"x-hostler-format", self._worker.variant.format.encode()))
        return headers

    async def _stream(self, data: bytes) -> None:
        has_started = self.sent_at is not None
        self.sent_at = time.monotonic()
        if not has_started:
            # Before its first output, another worker may still be the one that answers.
            headers = [*self._headers(self._writer.content_type, self.committed), (b"cache-control", b"no-cache")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": self._with_attachments(data), "more_body": True})


async def send_whole(send: Send, status: int, headers: Headers, body: bytes) -> None:
    headers = [*headers, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
