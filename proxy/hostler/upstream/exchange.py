"""One request to one worker, and its reply as chunks."""

import time
from collections.abc import Callable

import msgspec
from msgspec import Raw

from hostler_backends.engines.adapter import Program, UnsupportedRequest
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.attachments import attach
from hostler_backends.protocol.chunks import UNREADABLE, Chunk, Members, as_one_chunk, read_members
from hostler_backends.protocol.request import GENERATING, Json, Kind, Request
from hostler_backends.protocol.usage import cached_tokens, token_count

from ..errors import Culprit, HostlerError, Retry, out_of_descriptors, worker_failed
from ..offload import offload
from .activity import BYTES_PER_TOKEN, OpenRequest, estimate_tokens
from .connection import Broken, Connection, Exhausted, Stuck, Unreachable
from .refusals import describe_body, redirection, refusal
from .sse import EventParser
from .upstream import Sender, Upstream

_MAX_ERROR_BYTES = 16 * 2**20  # Some servers quote the whole request.
_MAX_REPLY_BYTES = 256 * 2**20
_START_BYTES = 2000  # So much of a reply is kept, to say what it was if it has no event.
# A server may split a token over several chunks. One that sends more than this is ignoring the token limit.
_CHUNKS_PER_TOKEN = 4
_SPARE_CHUNKS = 256
_LF, _CR = b"\n\r"
_BREAKS_TO_SPACES = bytes.maketrans(b"\n\r", b"  ")
_NO_ERROR = (b"null", b'""', b"{}", b"false")  # Some servers send an `error` with one of these values in every event.


class Exchange:
    """Sends a request and reads its reply.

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
        self._reader = adapter.reply_reader(request)
        # An image is encoded in one step of its own, which may be very long.
        reports_steps = adapter.reports_steps and request.kind in GENERATING and Ability.IMAGES not in request.needs
        self.open = OpenRequest(
            adapter.may_write_silently(request), reports_steps, slot, id=sender.request_id, can_move=can_move
        )
        self._connection: Connection | None = None
        self._events: EventParser | None = None  # It stays None for a reply that is one JSON document.
        self._start = b""
        self._sent_at = 0.0
        self._first_output_at = 0.0
        limit = request.token_limit
        self._chunks_left = limit * request.choice_count * _CHUNKS_PER_TOKEN + _SPARE_CHUNKS if limit else float("inf")
        self._finished: dict[int | None, bool] = {}  # For each choice so far, whether it has a finish reason.
        self._has_ended = False  # The worker has sent all of a whole reply.
        self._is_cut_off = False
        self._error: HostlerError | None = None

    def __enter__(self) -> "Exchange":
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
        if self._reader.has_all or self._is_cut_off:
            return []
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

    # Sending

    async def _send(self) -> Connection:
        """Sends the request, a chat as its template takes it, and returns once the worker has accepted it."""
        upstream = self._upstream
        if self._request.kind is not Kind.CHAT or not upstream.adapter.renders_prompts:
            return await self._post()
        if not upstream.template_is_probed:
            await upstream.probe_template()
            return await self._post()
        adapter = upstream.adapter
        try:
            return await self._post()
        except HostlerError as error:
            if error.code != "invalid_request" or not upstream.template_may_change:
                raise
            # The server may have come back with a stricter template. Only then is the chat worth sending again.
            await upstream.probe_template()
            if upstream.adapter is adapter:
                raise
        assert self._connection is not None
        self._connection.close()
        return await self._post()

    async def _post(self) -> Connection:
        request = self._request
        sender = self._sender
        # Until the body has gone, the worker owes nothing.
        self.open.awaited = False
        body = await offload(request.size, self._encode)
        self.open.awaited = True
        self._sent_at = time.monotonic()
        headers = f"x-request-id: {sender.request_id}\r\ncontent-type: application/json\r\n"
        headers += self._upstream.adapter.headers
        if not sender.saves_cache:
            # The server may be another Hostler, which would save the conversation on its own disk.
            headers += "x-hostler-cache: no-save\r\n"
        parts = attach(body, request.attachments)
        connection = await self._upstream.client.post(request.kind, parts, headers, sender.via, self.open)
        self._connection = connection
        if 300 <= connection.status < 400:
            raise worker_failed(self._upstream.client.redact(f"{self._upstream.name} {redirection(connection)}."))
        if connection.status != 200:
            raise self._refusal(connection.status, await connection.read_all(_MAX_ERROR_BYTES))
        is_document = connection.headers.get(b"content-type", b"").lower().startswith(b"application/json")
        if request.kind in GENERATING and not is_document:
            self._events = EventParser()
        return connection

    def _encode(self) -> bytes:
        body = msgspec.json.encode(self._upstream.adapter.to_engine_request(self._request, self.open.slot))
        has_images = Ability.IMAGES in self._request.needs
        self.open.unread_tokens = estimate_tokens(body) if has_images else round(len(body) / BYTES_PER_TOKEN)
        return body

    # Reading

    async def _read_into(self, chunks: list[Chunk]) -> None:
        connection = self._connection or await self._send()
        while not (chunks or self._has_ended or self._error):
            if connection.received > _MAX_REPLY_BYTES:
                raise _endless(self._upstream.name)
            if self._events:
                self._take_events(self._events, await connection.read(), chunks)
            else:
                self._take_document(await connection.read_all(_MAX_REPLY_BYTES), chunks)
        if self._chunks_left < 0 and chunks and not self._has_ended:
            self._cut_off(chunks)

    def _take_document(self, body: bytes, chunks: list[Chunk]) -> None:
        self._start = body[:_START_BYTES]
        members = self._members(body)
        if self._request.kind in GENERATING:
            members = as_one_chunk(members)
        self._take(members, chunks)
        self._end()

    def _take_events(self, parser: EventParser, data: bytes, chunks: list[Chunk]) -> None:
        if not self.open.progress and len(self._start) < _START_BYTES:
            self._start += data[:_START_BYTES]
        if not data:
            if self._start.strip() and not self.open.progress:
                raise self._not_a_reply()
            # Not every server sends [DONE]. Without it, a missing choice may be one that it never got to.
            self._end(is_on_purpose=False)
            return
        for name, payload in parser.feed(data):
            if not name and payload[:1] == b"{":
                self._take(self._members(payload), chunks)
            elif name == b"error":
                raise self._refusal(None, payload)
            elif payload.startswith(b"[DONE]"):
                self._end()
                return
            elif payload.strip() and not _is_ping(name, payload):
                self._take(self._members(payload), chunks)
        # Our own workers send this comment for a step without text. Other comments come from a mere timer.
        if not chunks and b": keepalive" in data:
            self._upstream.activity.note_progress(self.open)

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

    def _take(self, members: Members, chunks: list[Chunk]) -> None:
        self._upstream.activity.note_progress(self.open)
        chunk = self._reader.read(members)
        if chunk is None:
            self.open.share = self._reader.prefill_share
            return
        self._note(chunk)
        chunks.append(chunk)

    def _note(self, chunk: Chunk) -> None:
        """Takes note of the output, the usage, and which choices have begun and finished."""
        if chunk.has_output:
            self._chunks_left -= 1
            if not self._first_output_at:
                self._first_output_at = time.monotonic()
                self.open.unread_tokens = 0
        if chunk.usage:
            self._measure(chunk.usage)
        for choice in chunk.choices:
            if choice.finish_reason in ("abort", "error"):
                raise Broken("gave the reply up")
            if choice.finish_reason or (choice.index not in self._finished and choice.has_output):
                self._finished[choice.index] = bool(choice.finish_reason)

    def _measure(self, usage: Json) -> None:
        """Tells the worker's activity how fast this request ran. Several choices share their time, and tell nothing."""
        if self._request.kind not in GENERATING:
            seconds = time.monotonic() - self._sent_at
            self._upstream.activity.measure(self.open, token_count(usage, "prompt_tokens"), seconds, 0, 0)
        if not self._first_output_at or self._request.choice_count > 1:
            return
        # A prefill's speed is known only where the worker says how much of the prompt it had cached.
        prefilled = 0
        if usage.get("prompt_tokens_details"):
            prefilled = token_count(usage, "prompt_tokens") - cached_tokens(usage)
        self._upstream.activity.measure(
            self.open,
            prefilled=prefilled,
            prefill_seconds=self._first_output_at - self._sent_at,
            generated=token_count(usage, "completion_tokens"),
            decode_seconds=time.monotonic() - self._first_output_at,
        )

    # Ending

    def _cut_off(self, chunks: list[Chunk]) -> None:
        """Ends a reply that has outrun its token limit, as the worker should have."""
        no_output: Json = {"delta": {}} if self._request.kind is Kind.CHAT else {"text": ""}
        unfinished = [index for index, is_finished in self._finished.items() if not is_finished]
        choices = [{"index": index, **no_output, "finish_reason": "length"} for index in unfinished]
        self._take({**chunks[-1].members, "choices": Raw(msgspec.json.encode(choices))}, chunks)
        self._is_cut_off = True

    def _end(self, is_on_purpose: bool = True) -> None:
        """Takes note that the worker has sent everything, and raises if that is not a whole reply."""
        if self._request.kind in GENERATING:
            wanted = self._request.choice_count
            lacks_choices = len(self._finished) < wanted
            # Only a finish reason shows that a reply is whole: some servers send [DONE] after cutting one short.
            if not (self._finished and all(self._finished.values())) or (lacks_choices and not is_on_purpose):
                raise Broken("ended its stream before the reply was finished")
            if lacks_choices:
                raise UnsupportedRequest(f"gave {len(self._finished)} of {wanted} choices. Ask for one at a time.")
        self._has_ended = True
        self._upstream.activity.note_served(self.open)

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
        return worker_failed(f"{self._upstream.name} sent something that is not an OpenAI reply: {came}")


def not_a_reply(worker_name: str) -> HostlerError:
    return worker_failed(f"{worker_name} sent something that is not an OpenAI reply.")


def _endless(worker_name: str) -> HostlerError:
    """Returns an error that causes no further try, which would only go on in the same way."""
    message = f"{worker_name} sent over {_MAX_REPLY_BYTES >> 20} MiB without ending its reply. Set `max_tokens`."
    return HostlerError(502, "worker_failed", message, Culprit.WORKER)


def _is_ping(name: bytes, payload: bytes) -> bool:
    """Says whether an event is a server's own heartbeat: it has a name of its own, and neither choices nor an error."""
    return name not in (b"", b"message") and b'"choices"' not in payload and b'"error"' not in payload
