"""OpenAI's form for a transcription, and the formats of its reply."""

import json
import math
from dataclasses import dataclass

from python_multipart.multipart import Field, File, create_form_parser

from .model import Body, RequestError

_JSON = "application/json"
_TEXT = "text/plain; charset=utf-8"
_FORMATS = ("json", "text", "verbose_json", "srt", "vtt")


@dataclass(frozen=True)
class TranscriptionRequest:
    audio: bytes
    language: str | None
    prompt: str | None
    temperature: float
    response_format: str
    wants_words: bool  # Each word is to have its own times.


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str
    seconds: float
    segments: list[Body]  # Whisper's, each with its `start`, `end` and `text`, and any `words`.


def read_form(content_type: str, data: bytes) -> TranscriptionRequest:
    """Reads a multipart form. The file's name is ignored: its first bytes tell its format."""
    parts: list[Field] = []
    files: list[File] = []
    in_memory = {"MAX_MEMORY_FILE_SIZE": len(data)}
    parser = create_form_parser({"Content-Type": content_type.encode()}, parts.append, files.append, config=in_memory)
    parser.write(data)
    parser.finalize()
    # Hostler has checked that the form has one file, and that its fields are text.
    (file,) = files
    file.file_object.seek(0)
    pairs = [((part.field_name or b"").decode(), (part.value or b"").decode()) for part in parts]
    fields = dict(pairs)

    response_format = fields.get("response_format") or "json"
    if response_format not in _FORMATS:
        raise RequestError(f"`response_format` must be one of {', '.join(_FORMATS)}.")
    return TranscriptionRequest(
        audio=file.file_object.read(),
        language=fields.get("language") or None,
        prompt=fields.get("prompt") or None,
        temperature=_temperature(fields.get("temperature") or "0"),
        response_format=response_format,
        wants_words=any(name.startswith("timestamp_granularities") and value == "word" for name, value in pairs),
    )


def _temperature(text: str) -> float:
    try:
        temperature = float(text)
    except ValueError:
        temperature = math.nan
    if not 0 <= temperature <= 1:
        raise RequestError("`temperature` must be a number from 0 to 1.")
    return temperature


def write_reply(request: TranscriptionRequest, transcript: Transcript) -> tuple[str, str]:
    """Returns the content type and the text of the reply, in the format that was asked for."""
    if request.response_format == "text":
        return _TEXT, f"{transcript.text}\n"
    if request.response_format == "srt":
        cues = _cues(transcript, decimal_mark=",")
        return _TEXT, "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, start=1))
    if request.response_format == "vtt":
        return _TEXT, "WEBVTT\n\n" + "".join(_cues(transcript, decimal_mark="."))
    reply: Body = {"text": transcript.text, "usage": {"type": "duration", "seconds": math.ceil(transcript.seconds)}}
    if request.response_format == "verbose_json":
        reply |= _details(transcript, request.wants_words)
    return _JSON, json.dumps(reply)


def _details(transcript: Transcript, wants_words: bool) -> Body:
    segments = []
    words = []
    for segment in transcript.segments:
        segments.append({name: value for name, value in segment.items() if name != "words"})
        for word in segment.get("words", ()):
            words.append({"word": word["word"].strip(), "start": float(word["start"]), "end": float(word["end"])})
    details = {"task": "transcribe", "language": transcript.language, "duration": transcript.seconds}
    details["segments"] = segments
    if wants_words:
        details["words"] = words
    return details


def _cues(transcript: Transcript, decimal_mark: str) -> list[str]:
    """Returns a subtitle for each segment that has any text."""
    cues = []
    for segment in transcript.segments:
        if text := segment["text"].strip():
            start = _clock_time(segment["start"], decimal_mark)
            end = _clock_time(segment["end"], decimal_mark)
            cues.append(f"{start} --> {end}\n{text}\n\n")
    return cues


def _clock_time(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
