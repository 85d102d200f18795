"""OpenAI's audio routes: a transcription, whose request is a form, and speech. Their replies are only copied."""

import re
from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec import Raw

from hostler_backends.protocol import fields
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.chunks import Chunk
from hostler_backends.protocol.form import Form
from hostler_backends.protocol.request import Json, Kind, Request

from ...errors import HostlerError, bad_request
from ..body import read_object
from ..dialect import Parsed, StreamingWriter, Usage, Writer
from ..multipart import read_form
from .checks import check_fields
from .media import check_for_urls, is_media_field
from .replies import error_body
from .requests import require

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_NUMBER = re.compile(r"-?(?:\d{1,9}\.?\d{0,20}|\.\d{1,20})(?:e-?\d{1,2})?", re.ASCII | re.IGNORECASE)
_PATH = re.compile(r"\s*[/~\\]|.*\.\.[/\\]", re.DOTALL)
_SAMPLES = ("ref_audio", "reference_audio", "speaker_wav", "audio_prompt_path")  # Of a voice, for cloning it.


def read_transcription(body: bytes, content_type: bytes) -> Parsed:
    form = read_form(body, content_type)
    texts = dict(form.fields)
    values = _check_form(texts)
    require(values, "model")
    check_for_urls(texts)
    stream = values.get("stream", False)
    if stream and values.get("response_format") in ("verbose_json", "srt", "vtt"):
        raise bad_request(
            f"A `{values['response_format']}` transcript can't be streamed. Leave `stream` out.", "stream"
        )
    # Servers differ in the spellings of a flag that they take.
    texts.pop("stream", None)
    if stream:
        texts["stream"] = ["true"]
    request = Request(
        kind=Kind.TRANSCRIPTION,
        model=values["model"],
        needs=frozenset({Ability.TRANSCRIBE}),
        form=Form(texts, form.file),
        size=len(body) - form.file.size,
        stream=stream,
    )
    return request, EventWriter if stream else partial(PieceWriter, holds_back=True)


def read_speech(body: bytes) -> Parsed:
    members = read_object(body)
    values = check_fields(members, fields.SPEECH)
    require(values, "model", "input")
    if not values["input"].strip():
        raise bad_request("`input` has no words. Send the text to speak.", "input")
    _check_for_files(values.get("voice"), members)
    stream = values.get("stream_format") == "sse"
    needs = frozenset({Ability.SPEAK})
    request = Request(kind=Kind.SPEECH, model=values["model"], needs=needs, other=members, stream=stream)
    return request, EventWriter if stream else partial(PieceWriter, holds_back=False)


def _check_form(texts: dict[str, Sequence[str]]) -> Json:
    """Returns the values of the known fields. One that is empty counts as left out, and is removed from `texts`."""
    members = {}
    for name in texts.keys() & fields.TRANSCRIPTION.keys():
        text, *further = texts[name]
        if further:
            raise bad_request(f"The form has `{name}` more than once. Send one.", name)
        if text:
            members[name] = Raw(msgspec.json.encode(_typed(name, text)))
        else:
            del texts[name]
    return check_fields(members, fields.TRANSCRIPTION)


def _typed(name: str, text: str) -> object:
    """Returns what a form's text would be in JSON."""
    if name == "stream":
        return _BOOLEANS.get(text.lower(), text)
    if name == "temperature" and _NUMBER.fullmatch(text):
        return float(text)
    return text


def _check_for_files(voice: str | Json | None, members: Json) -> None:
    """Refuses a voice or a sample of one that a server would fetch, or read from its disk."""
    name = voice.get("id") if isinstance(voice, dict) else voice
    if isinstance(name, str) and (_PATH.match(name) or "://" in name):
        raise bad_request("`voice` must be a voice's name, and not a path or a URL.", "voice")
    names = [name for name in members if name in _SAMPLES or is_media_field(name)]
    try:
        media = {name: msgspec.json.decode(members[name]) for name in names}
    except msgspec.DecodeError as error:
        raise bad_request(f"The request is not valid: {error}.") from None
    check_for_urls(media)
    for sample in media.keys() & _SAMPLES:
        if media[sample] and not str(media[sample]).startswith("data:"):
            raise bad_request(f"Hostler lets no request name a file. Send `{sample}` as a base64 `data:` URL.", sample)


class PieceWriter(Writer):
    """Passes on audio as it comes. With `holds_back` it keeps a transcript for `finish`, which gives it a length."""

    def __init__(self, holds_back: bool) -> None:
        self._holds_back = holds_back
        self._held = b""

    def feed(self, chunks: list[Chunk]) -> bytes:
        pieces = [chunk.piece for chunk in chunks if chunk.piece]
        self.content_type = pieces[0].content_type
        data = b"".join(piece.data for piece in pieces)
        if self._holds_back:
            self._held += data
            return b""
        self.committed = True
        return data

    def finish(self, usage: Usage) -> bytes:
        return self._held


class EventWriter(StreamingWriter):
    """Passes on the events of a transcript or of speech."""

    def feed(self, chunks: list[Chunk]) -> bytes:
        self.committed = True
        return b"".join(chunk.piece.data for chunk in chunks if chunk.piece)

    def finish(self, usage: Usage) -> bytes:
        return b"data: [DONE]\n\n"

    def heartbeat(self) -> bytes:
        return b": keepalive\n\n"

    def fail(self, error: HostlerError) -> bytes:
        return b"data: %b\n\n" % error_body(error)
