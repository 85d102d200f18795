"""One request to one worker, and its reply as chunks."""

import time
from collections.abc import Callable

import msgspec
from msgspec import Raw

from hostler_backends.engines.adapter import UnsupportedRequest
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.attachments import Parts, attach
from hostler_backends.protocol.chunks import Chunk, Members, as_one_chunk
from hostler_backends.protocol.request import GENERATING, Json, Kind, Request
from hostler_backends.protocol.usage import cached_tokens, token_count

from ..errors import Culprit, HostlerError
from .activity import BYTES_PER_TOKEN, estimate_tokens
from .connection import Broken, Connection
from .sse import EventParser
from .transfer import JSON, MAX_REPLY_BYTES, START_BYTES, Transfer, is_ping
from .upstream import Sender, Upstream

# A server may split a token over several chunks. One that sends more than this is ignoring the token limit.
_CHUNKS_PER_TOKEN = 4
_SPARE_CHUNKS = 256


class Exchange(Transfer):
    """Sends a request in JSON, and reads its reply as a stream's events or as one document."""

    def __init__(
        self,
        upstream: Upstream,
        request: Request,
        sender: Sender,
        slot: int | None = None,
        can_move: Callable[[], bool] | None = None,
    ) -> None:
        super().__init__(upstream, request, sender, slot, can_move)
        self._reader = upstream.adapter.reply_reader(request)
        self._events: EventParser | None = None  # It stays None for a reply that is one JSON document.
        limit = request.token_limit
        self._chunks_left = limit * request.choice_count * _CHUNKS_PER_TOKEN + _SPARE_CHUNKS if limit else float("inf")
        self._finished: dict[int | None, bool] = {}  # For each choice so far, whether it has a finish reason.
        self._is_cut_off = False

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
        connection = await super()._post()
        is_document = self._content_type.lower().startswith(b"application/json")
        if self._request.kind in GENERATING and not is_document:
            self._events = EventParser()
        return connection

    def _encode(self) -> tuple[str, Parts]:
        body = msgspec.json.encode(self._upstream.adapter.to_engine_request(self._request, self.open.slot))
        has_images = Ability.IMAGES in self._request.needs
        self.open.unread_tokens = estimate_tokens(body) if has_images else round(len(body) / BYTES_PER_TOKEN)
        return JSON, attach(body, self._request.attachments)

    # Reading

    async def _read_into(self, chunks: list[Chunk]) -> None:
        if self._reader.has_all or self._is_cut_off:
            # The reply is whole, so a failure that came after it no longer matters.
            self._error = None
            return
        connection = self._connection or await self._send()
        while not (chunks or self._has_ended or self._error):
            if connection.received > MAX_REPLY_BYTES:
                raise _endless(self._upstream.name)
            if self._events:
                self._take_events(self._events, await connection.read(), chunks)
            else:
                self._take_document(await connection.read_all(MAX_REPLY_BYTES), chunks)
        if self._chunks_left < 0 and chunks and not self._has_ended:
            self._cut_off(chunks)

    def _take_document(self, body: bytes, chunks: list[Chunk]) -> None:
        self._start = body[:START_BYTES]
        members = self._members(body)
        if self._request.kind in GENERATING:
            members = as_one_chunk(members)
        self._take(members, chunks)
        self._end()

    def _take_events(self, parser: EventParser, data: bytes, chunks: list[Chunk]) -> None:
        if not self.open.progress and len(self._start) < START_BYTES:
            self._start += data[:START_BYTES]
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
            elif payload.strip() and not is_ping(name, payload):
                self._take(self._members(payload), chunks)
        # Our own workers send this comment for a step without text. Other comments come from a mere timer.
        if not chunks and b": keepalive" in data:
            self._upstream.activity.note_progress(self.open)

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


def _endless(worker_name: str) -> HostlerError:
    """Returns an error that causes no further try, which would only go on in the same way."""
    message = f"{worker_name} sent over {MAX_REPLY_BYTES >> 20} MiB without ending its reply. Set `max_tokens`."
    return HostlerError(502, "worker_failed", message, Culprit.WORKER)
