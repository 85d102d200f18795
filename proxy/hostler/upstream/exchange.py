"""One request to one worker, and its reply as chunks."""

import asyncio
import logging
import time
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace

import msgspec

from hostler_backends.engines.adapter import Adapter, Program, UnsupportedRequest
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.chunks import UNREADABLE, Chunk, Members, as_one_chunk, read_members
from hostler_backends.protocol.engine_api import EngineApi
from hostler_backends.protocol.request import GENERATING, Json, Kind, Request
from hostler_backends.protocol.usage import cached_tokens, token_count

from ..errors import Culprit, HostlerError, Retry, out_of_descriptors, worker_failed
from .activity import Activity, OpenRequest
from .client import Client
from .connection import Broken, Connection, Declined, Exhausted
from .refusals import refusal
from .sse import EventParser

log = logging.getLogger("hostler")

_COUNT_SECONDS = 5
_MAX_ERROR_BYTES = 16 * 2**20  # Some servers quote the whole request.
_MAX_REPLY_BYTES = 512 * 2**20
_LF, _CR = b"\n\r"
_BREAKS_TO_SPACES = bytes.maketrans(b"\n\r", b"  ")
_NO_ERROR = (b"null", b'""', b"{}", b"false")  # Some servers send an `error` with one of these values in every event.


@dataclass(eq=False)
class Upstream:
    """How to reach a worker, and how to speak to it."""

    name: str
    client: Client
    adapter: Adapter
    activity: Activity = field(default_factory=Activity)
    template_is_probed: bool = False
    _probing: asyncio.Task[Broken | None] | None = None

    @property
    def template_may_change(self) -> bool:
        """Whether it is an attached server whose template is probed. It can be restarted with another at any time."""
        return self.adapter.renders_prompts and not isinstance(self.adapter, Program)

    async def count_tokens(self, request: Request) -> int | None:
        """Has an engine count a prompt's tokens. It gives None if it doesn't, and for images, which none counts."""
        if Ability.IMAGES not in request.needs:
            with suppress(Broken, TimeoutError, UnsupportedRequest):
                async with asyncio.timeout(_COUNT_SECONDS):
                    return await EngineApi(self.client.ask).count_tokens(self.adapter.to_engine_request(request))
        return None

    async def probe_template(self) -> None:
        """Fits the adapter to the worker's chat template. It raises Broken.

        Callers that overlap share one run of the probes, which goes on if one of them is cancelled.
        """
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._run_probes())
        failure = await asyncio.shield(self._probing)
        if failure:
            raise copy(failure)

    async def _run_probes(self) -> Broken | None:
        """Returns its failure instead of raising it, because nobody may be waiting for it any more."""
        try:
            refused = await EngineApi(self.client.ask).refused_shapes(self.adapter.model)
        except Declined:
            # The worker is too busy to say. The chat gets its own answer, and the next one asks again.
            return None
        except Broken as broken:
            return broken
        self.template_is_probed = True
        if refused != self.adapter.refused_shapes:
            self.adapter = replace(self.adapter, refused_shapes=refused)
            shapes = "; ".join(sorted(refused)) or "nothing"
            log.info("%s: for its chat template, Hostler rewrites %s", self.name, shapes)
        return None


class Exchange:
    """Sends a request and reads its reply.

    Use it as a context manager, and call `read` until that returns no chunks. Every failure is a HostlerError.
    Leaving the block early hangs up, which tells the worker to stop.
    """

    def __init__(
        self,
        upstream: Upstream,
        request: Request,
        request_id: str,
        via: str = "",
        slot: int | None = None,
        may_save: bool = True,
    ) -> None:
        self._upstream = upstream
        self._request = request
        self._request_id = request_id
        self._via = via
        self._slot = slot
        self._may_save = may_save
        self._reader = upstream.adapter.reply_reader(request)
        self._open = OpenRequest(upstream.adapter.may_write_silently(request))
        self._connection: Connection | None = None
        self._events: EventParser | None = None  # It stays None for a reply that is one JSON document.
        self._sent_at = 0.0
        self._first_output_at = 0.0
        self._finished: dict[int | None, bool] = {}  # For each choice so far, whether it has a finish reason.
        self._has_ended = False  # The worker has sent all of a whole reply.
        self._error: HostlerError | None = None

    def __enter__(self) -> "Exchange":
        open_requests = self._upstream.activity.open_requests
        self._open.began_alone = not open_requests
        open_requests.add(self._open)
        return self

    def __exit__(self, *exception: object) -> None:
        self._upstream.activity.open_requests.remove(self._open)
        # The error's traceback refers back to this object, and the cycle would keep the request in memory.
        self._error = None
        if self._connection is None:
            return
        if self._has_ended:
            self._upstream.client.release(self._connection)
        else:
            self._connection.close()

    async def read(self) -> list[Chunk]:
        """Returns the chunks that have arrived. Those that came just ahead of a failure are returned before it."""
        if self._reader.has_all:
            return []
        name = self._upstream.name
        chunks: list[Chunk] = []
        self._open.awaited = True
        try:
            connection = self._connection or await self._send()
            while not (chunks or self._has_ended or self._error):
                if self._events:
                    self._take_events(self._events, await connection.read(), chunks)
                else:
                    self._take_document(await connection.read_all(_MAX_REPLY_BYTES), chunks)
        except Exhausted:
            self._error = out_of_descriptors()
        except Broken as broken:
            self._error = worker_failed(f"{name} {broken}.")
        except UnsupportedRequest as reason:
            self._error = HostlerError(400, "unsupported", f"{name} {reason}", retry=Retry.OTHER_VARIANT)
        except UNREADABLE:
            self._error = not_a_reply(name)
        except HostlerError as error:
            self._error = error
        if self._error and not chunks:
            if self._error.culprit is Culprit.WORKER and self._upstream.template_may_change:
                self._upstream.template_is_probed = False
            self._error.worker_status = self._connection.status if self._connection else None
            raise self._error
        self._open.awaited = False
        return chunks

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
        upstream = self._upstream
        body = msgspec.json.encode(upstream.adapter.to_engine_request(self._request, self._slot))
        self._open.unanswered_body = body
        self._sent_at = time.monotonic()
        connection = await upstream.client.post(self._request.kind, body, self._request_id, self._via, self._may_save)
        self._connection = connection
        if connection.status != 200:
            raise self._refusal(connection.status, await connection.read_all(_MAX_ERROR_BYTES))
        is_document = connection.headers.get(b"content-type", b"").lower().startswith(b"application/json")
        if self._request.kind in GENERATING and not is_document:
            self._events = EventParser()
        return connection

    def _take_document(self, body: bytes, chunks: list[Chunk]) -> None:
        members = self._members(body)
        if self._request.kind in GENERATING:
            members = as_one_chunk(members)
        self._take(members, chunks)
        self._end()

    def _take_events(self, parser: EventParser, data: bytes, chunks: list[Chunk]) -> None:
        if not data:
            # Not every server sends [DONE]. Without it, no choice may be missing.
            self._end(self._request.choice_count)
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
            self._upstream.activity.progress += 1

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
        self._upstream.activity.progress += 1
        chunk = self._reader.read(members)
        if chunk is None:
            return
        self._note(chunk)
        chunks.append(chunk)

    def _note(self, chunk: Chunk) -> None:
        """Takes note of the first output, the usage, and which choices have begun and finished."""
        if chunk.has_output and not self._first_output_at:
            self._first_output_at = time.monotonic()
            self._open.unanswered_body = b""
        if chunk.usage:
            self._measure(chunk.usage)
        for choice in chunk.choices:
            if choice.finish_reason in ("abort", "error"):
                raise Broken("gave the reply up")
            if choice.finish_reason or choice.index not in self._finished:
                self._finished[choice.index] = bool(choice.finish_reason)

    def _measure(self, usage: Json) -> None:
        """Tells the worker's activity how fast this request ran. Several choices share their time, and tell nothing."""
        if not self._first_output_at or self._request.choice_count > 1:
            return
        # A prefill's speed is known only where the worker says how much of the prompt it had cached.
        prefilled = 0
        if usage.get("prompt_tokens_details"):
            prefilled = token_count(usage, "prompt_tokens") - cached_tokens(usage)
        self._upstream.activity.measure(
            self._open,
            prefilled=prefilled,
            prefill_seconds=self._first_output_at - self._sent_at,
            generated=token_count(usage, "completion_tokens"),
            decode_seconds=time.monotonic() - self._first_output_at,
        )

    def _end(self, least_choices: int = 1) -> None:
        """Takes note that the worker has sent everything, and raises if that is not a whole reply."""
        # Only a finish reason shows that a reply is whole: some servers send [DONE] after cutting one short.
        is_whole = len(self._finished) >= least_choices and all(self._finished.values())
        if self._request.kind in GENERATING and not is_whole:
            raise Broken("ended its stream before the reply was finished")
        self._has_ended = True

    def _refusal(self, status: int | None, body: bytes) -> HostlerError:
        text = self._upstream.client.redact(body.decode(errors="replace"))
        return refusal(self._upstream.name, self._upstream.adapter, self._request.kind, status, text)


def not_a_reply(worker_name: str) -> HostlerError:
    return worker_failed(f"{worker_name} sent something that is not an OpenAI reply.")


def _is_ping(name: bytes, payload: bytes) -> bool:
    """Says whether an event is a server's own heartbeat: it has a name of its own, and neither choices nor an error."""
    return name not in (b"", b"message") and b'"choices"' not in payload and b'"error"' not in payload
