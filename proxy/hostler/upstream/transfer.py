"""What every exchange with a worker does: it posts a request, is watched meanwhile, and words each failure."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

from hostler_backends.engines.adapter import Program, UnsupportedRequest
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.attachments import Parts
from hostler_backends.protocol.chunks import UNREADABLE, Chunk, Members, read_members
from hostler_backends.protocol.request import GENERATING, Request

from ..errors import Culprit, HostlerError, Retry, out_of_descriptors, worker_failed
from ..offload import offload
from .activity import OpenRequest
from .connection import Broken, Connection, Exhausted, Stuck, Unreachable
from .refusals import describe_body, redirection, refusal, with_quote
from .upstream import Sender, Upstream

JSON = "application/json"
MAX_REPLY_BYTES = 256 * 2**20
START_BYTES = 2000  # So much of a reply is kept, to say what it was if it has no event.

_MAX_ERROR_BYTES = 16 * 2**20  # Some servers quote the whole request.
_LF, _CR = b"\n\r"
_BREAKS_TO_SPACES = bytes.maketrans(b"\n\r", b"  ")
_NO_ERROR = (b"null", b'""', b"{}", b"false")  # Some servers send an `error` with one of these values in every event.


class Transfer(ABC):
    """Sends a request and reads its reply. A subclass knows the body and the shape of the reply.

    Use it as a context manager, and call `read` until that returns no chunks. Every failure is a HostlerError.
    Leaving the block early hangs up, which tells the worker to stop.
    """

    def __init__(
        self,
        upstream: Upstream,
        request: Request,
        sender: Sender,
        slot: int | None = None,
        can_move: Callable[[], bool] | None = None,
    ) -> None:
        self._upstream = upstream
        self._request = request
        self._sender = sender
        adapter = upstream.adapter
        # An image is encoded in one step of its own, which may be very long.
        reports_steps = adapter.reports_steps and request.kind in GENERATING and Ability.IMAGES not in request.needs
        self.open = OpenRequest(
            adapter.may_write_silently(request), reports_steps, slot, id=sender.request_id, can_move=can_move
        )
        self._connection: Connection | None = None
        self._content_type = b""  # That of the reply.
        self._start = b""
        self._sent_at = 0.0
        self._first_output_at = 0.0
        self._has_ended = False  # The worker has sent all of a whole reply.
        self._error: HostlerError | None = None

    def __enter__(self) -> Self:
        self._upstream.activity.open(self.open)
        return self

    def __exit__(self, *exception: object) -> None:
        self._upstream.activity.open_requests.remove(self.open)
        # The error's traceback refers back to this object, and the cycle would keep the request in memory.
        self._error = None
        self.open.connection = None
        self.open.can_move = None
        if self._connection is None:
            return
        if self._has_ended:
            self._upstream.client.release(self._connection)
        else:
            self._connection.close()

    async def read(self) -> list[Chunk]:
        """Returns the chunks that have arrived. Those that came just ahead of a failure are returned before it."""
        name = self._upstream.name
        chunks: list[Chunk] = []
        self.open.awaited = True
        try:
            await self._read_into(chunks)
        except Exhausted:
            self._error = out_of_descriptors()
        except Broken as broken:
            self._error = self._failure(broken)
        except UnsupportedRequest as reason:
            self._error = HostlerError(400, "unsupported", f"{name} {reason}", retry=Retry.OTHER_VARIANT)
        except UNREADABLE:
            self._error = self._not_a_reply()
        except HostlerError as error:
            self._error = error
        if self._error and not chunks:
            if self._error.culprit is Culprit.WORKER and self._upstream.template_may_change:
                self._upstream.template_is_probed = False
            self._error.worker_status = self._connection.status if self._connection else None
            raise self._error
        self.open.awaited = False
        return chunks

    @abstractmethod
    def _encode(self) -> tuple[str, Parts]:
        """Returns the content type and the body to send. For a large request it runs in a thread."""

    @abstractmethod
    async def _read_into(self, chunks: list[Chunk]) -> None:
        """Sends the request if that is yet to be done, and waits for more chunks or for the end."""

    async def _post(self) -> Connection:
        """Sends the request, and returns once the worker has accepted it."""
        request = self._request
        sender = self._sender
        # Until the body has gone, the worker owes nothing.
        self.open.awaited = False
        content_type, parts = await offload(request.size, self._encode)
        self.open.awaited = True
        self._sent_at = time.monotonic()
        headers = f"x-request-id: {sender.request_id}\r\ncontent-type: {content_type}\r\n"
        headers += self._upstream.adapter.headers
        if not sender.saves_cache:
            # The server may be another Hostler, which would save the conversation on its own disk.
            headers += "x-hostler-cache: no-save\r\n"
        if sender.is_background:
            headers += "x-hostler-priority: background\r\n"
        connection = await self._upstream.client.post(request.kind, parts, headers, sender.via, self.open)
        self._connection = connection
        if 300 <= connection.status < 400:
            raise worker_failed(self._upstream.client.redact(f"{self._upstream.name} {redirection(connection)}."))
        if connection.status != 200:
            raise self._refusal(connection.status, await connection.read_all(_MAX_ERROR_BYTES))
        self._content_type = connection.headers.get(b"content-type", b"").strip()
        return connection

    def _members(self, data: bytes) -> Members:
        """Splits an event or a document into its members, which must be safe to pass on undecoded."""
        if not data.isascii():
            data = data.decode(errors="replace").encode()
        if _LF in data or _CR in data:
            # In JSON a line break is only white space, but in the client's stream it would end the event's line.
            data = data.translate(_BREAKS_TO_SPACES)
        members = read_members(data)
        if "error" in members and bytes(members["error"]) not in _NO_ERROR:
            raise self._refusal(None, data)
        return members

    def _failure(self, broken: Broken) -> HostlerError:
        error = worker_failed(f"{self._upstream.name} {broken}.")
        if isinstance(broken, Stuck):
            error.retry = Retry.ANYWHERE
        elif isinstance(broken, Unreachable) and isinstance(self._upstream.adapter, Program):
            # It had died before this request came, and it will be replaced.
            error.retry = Retry.AFRESH
        return error

    def _refusal(self, status: int | None, body: bytes) -> HostlerError:
        upstream = self._upstream
        is_alone = upstream.activity.is_alone(self.open)
        error = refusal(upstream.name, upstream.adapter, self._request.kind, status, body, is_alone)
        error.message = upstream.client.redact(error.message)
        if self._first_output_at or upstream.adapter.knows_its_faults:
            error.in_doubt = False
        return error

    def _not_a_reply(self) -> HostlerError:
        if self.open.progress or not self._start:
            return not_a_reply(self._upstream.name)
        came = self._upstream.client.redact(describe_body(self._start))
        error = worker_failed(f"{self._upstream.name} sent something that is not an OpenAI reply: {came}")
        error.quotes_reply = True
        return with_quote(error, came)


def not_a_reply(worker_name: str) -> HostlerError:
    return worker_failed(f"{worker_name} sent something that is not an OpenAI reply.")


def is_ping(name: bytes, payload: bytes) -> bool:
    """Says whether an event is a server's own heartbeat: it has a name of its own, and neither choices nor an error."""
    return name not in (b"", b"message") and b'"choices"' not in payload and b'"error"' not in payload
