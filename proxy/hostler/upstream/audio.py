"""One request to transcribe or to speak, whose reply is passed on as bytes.

Servers differ in the shapes of reply that they have, so each piece is put into the one that the client asked for:

| the client asked for | the worker sends | the client gets |
|---|---|---|
| a whole transcript | JSON, or text | the same, or for the format `text` only the JSON's `text` |
| a transcript as events | events, or JSON | the same, or the JSON as two events |
| speech | audio | the same, as it comes |
| speech as events | events, or audio | the same, or the audio in events |
"""

import time
from base64 import b64encode

import msgspec

from hostler_backends.engines.adapter import UnsupportedRequest
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.attachments import Parts, attach
from hostler_backends.protocol.audio import JSON_TRANSCRIPTS, audio_seconds, transcript_format
from hostler_backends.protocol.chunks import Chunk, Members, Piece
from hostler_backends.protocol.form import encode_form
from hostler_backends.protocol.request import Json, Kind, Request
from hostler_backends.protocol.usage import cached_tokens, token_count, usage_of

from ..errors import Culprit, HostlerError
from .connection import Broken, Connection
from .sse import EventParser
from .transfer import JSON, MAX_REPLY_BYTES, START_BYTES, Transfer, is_ping

_TOKENS_PER_SECOND = 25  # Audio is weighed as a prompt of so many tokens for each second, where requests are placed.
_SLOWEST = 10  # A worker may take so many seconds for one second of audio before its silence counts as a hang.
_MAX_TRANSCRIPT_BYTES = 8 * 2**20  # It is decoded in one step.
_EVENTS = b"text/event-stream"
_TEXT = b"text/plain; charset=utf-8"
_ANY_BYTES = b"application/octet-stream"
_NOT_AUDIO = (b"text/", b"application/json", b"application/problem")
_LAST_EVENTS = (b'"transcript.text.done"', b'"speech.audio.done"')


def audio_tokens(request: Request) -> int:
    """Returns the length of the prompt that a request's audio is weighed as."""
    return 1 + round(audio_seconds(request) * _TOKENS_PER_SECOND)


class AudioExchange(Transfer):
    """Reads a reply as chunks that each have a `piece`. Only the first has output, since a piece is not a token."""

    _events: EventParser | None = None
    _has_output = False

    def _encode(self) -> tuple[str, Parts]:
        request = self._request
        self.open.unread_tokens = audio_tokens(request)
        self.open.own_seconds = audio_seconds(request) * _SLOWEST
        body = self._upstream.adapter.to_engine_request(request)
        if request.form:
            return encode_form(body, request.form.file)
        return JSON, attach(msgspec.json.encode(body), request.attachments)

    async def _read_into(self, chunks: list[Chunk]) -> None:
        connection = self._connection or await self._send()
        while not (chunks or self._has_ended or self._error):
            if connection.received > MAX_REPLY_BYTES:
                message = f"{self._upstream.name} sent over {MAX_REPLY_BYTES >> 20} MiB. Ask for less at a time."
                raise HostlerError(502, "worker_failed", message, Culprit.WORKER)
            if self._events:
                self._take_events(self._events, await connection.read(), chunks)
            elif self._request.kind is Kind.TRANSCRIPTION:
                self._take_transcript(await connection.read_all(_MAX_TRANSCRIPT_BYTES), chunks)
            elif self._content_type.lower().startswith(_NOT_AUDIO):
                # Some servers send an error with the status 200.
                self._document(await connection.read_all(_MAX_TRANSCRIPT_BYTES))
                raise self._not_a_reply()
            else:
                self._take_audio(await connection.read(), chunks)

    async def _send(self) -> Connection:
        connection = await self._post()
        if self._content_type.lower().startswith(_EVENTS):
            if not self._request.stream:
                raise UnsupportedRequest("answers only with events. Ask for a stream of them.")
            self._events = EventParser()
        return connection

    # The three shapes of a worker's reply

    def _take_events(self, parser: EventParser, data: bytes, chunks: list[Chunk]) -> None:
        if not data:
            raise Broken("ended its stream before the reply was finished")
        for name, payload in parser.feed(data):
            if name == b"error":
                raise self._refusal(None, payload)
            if payload.startswith(b"[DONE]"):
                self._end()
                return
            if not payload.strip() or (is_ping(name, payload) and b'"type"' not in payload):
                continue
            members = self._members(payload)
            self._add_event(members, _usage_in(members), chunks)
            if bytes(members.get("type", b"")) in _LAST_EVENTS:
                self._end()
                return
        # Our own workers send this comment for a step without output.
        if b": keepalive" in data:
            self._upstream.activity.note_progress(self.open)

    def _take_transcript(self, body: bytes, chunks: list[Chunk]) -> None:
        wanted = transcript_format(self._request)
        says_json = self._content_type.lower().startswith(JSON.encode())
        if wanted in JSON_TRANSCRIPTS or (says_json and body.lstrip().startswith(b"{")):
            self._take_json_transcript(self._document(body), wanted, chunks)
        else:
            text = msgspec.json.decode(body, type=str) if says_json and body.startswith(b'"') else None
            self._take_text(body.decode(errors="replace") if text is None else text, None, chunks)
        self._end()

    def _take_json_transcript(self, members: Members, wanted: str, chunks: list[Chunk]) -> None:
        text = msgspec.json.decode(members.get("text", b""), type=str)
        usage = _usage_in(members)
        if wanted in JSON_TRANSCRIPTS and not self._request.stream:
            # llama-server answers with the last event of a stream.
            members.pop("type", None)
            self._add(Piece(JSON.encode(), msgspec.json.encode(members)), usage, chunks)
        elif wanted in (*JSON_TRANSCRIPTS, "text"):
            self._take_text(text, usage, chunks)
        else:
            raise UnsupportedRequest(f"has no `{wanted}` transcripts. Ask for the `response_format` json or text.")

    def _take_text(self, text: str, usage: Json | None, chunks: list[Chunk]) -> None:
        if self._request.stream:
            self._add_event({"type": "transcript.text.delta", "delta": text}, None, chunks)
            self._add_event({"type": "transcript.text.done", "text": text}, usage, chunks)
        else:
            # The worker's own type is not used, because whisper-server calls plain text HTML.
            self._add(Piece(_TEXT, text.encode()), usage, chunks)

    def _take_audio(self, data: bytes, chunks: list[Chunk]) -> None:
        if not data:
            self._end()
            if self._request.stream:
                self._add_event({"type": "speech.audio.done"}, None, chunks)
        elif self._request.stream:
            self._add_event({"type": "speech.audio.delta", "audio": b64encode(data).decode()}, None, chunks)
        else:
            self._add(Piece(self._content_type or _ANY_BYTES, data), None, chunks)

    # What they share

    def _document(self, body: bytes) -> Members:
        self._start = body[:START_BYTES]
        return self._members(body)

    def _add_event(self, members: Members, usage: Json | None, chunks: list[Chunk]) -> None:
        self._add(Piece(_EVENTS, b"data: %b\n\n" % msgspec.json.encode(members)), usage, chunks)

    def _add(self, piece: Piece, usage: Json | None, chunks: list[Chunk]) -> None:
        chunks.append(Chunk({}, [], usage, has_output=not self._has_output, piece=piece))
        self._has_output = True
        self.open.unread_tokens = 0
        self._upstream.activity.note_progress(self.open)

    def _end(self) -> None:
        if not self._has_output:
            raise Broken("answered without producing anything")
        self._has_ended = True
        activity = self._upstream.activity
        activity.note_served(self.open)
        # The speed of a model that also chats is kept in real tokens.
        if Ability.GENERATE not in self._upstream.adapter.abilities:
            activity.measure(self.open, audio_tokens(self._request), time.monotonic() - self._sent_at, 0, 0)


def _usage_in(members: Members) -> Json | None:
    """Returns a reply's token counts in a chat's terms. It is None if it has none, or counts only seconds."""
    usage = msgspec.json.decode(members.get("usage", b"null"))
    prompt = token_count(usage, "input_tokens")
    if not prompt:
        return None
    cached = cached_tokens({"prompt_tokens_details": usage.get("input_tokens_details")})
    return usage_of(prompt, cached, token_count(usage, "output_tokens"))
