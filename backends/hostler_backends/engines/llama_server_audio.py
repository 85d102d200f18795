"""Spells a transcription or speech for llama-server.

It copies every field of a transcription into a chat, and allocates memory by some of those of speech. So it is sent
only the fields that are listed here, whose values are either checked by the dialect or harmless.
"""

import msgspec

from ..protocol.audio import transcript_format
from ..protocol.request import Json, Kind, Request
from .adapter import UnsupportedRequest

_TRANSCRIPTION_FIELDS = ("model", "language", "prompt", "temperature", "stream")
_SPEECH_FIELDS = (
    *("model", "input", "voice", "response_format", "speed"),
    *("lang", "seed", "temperature", "top_k", "top_p", "speaker_ref_b64", "speaker_ref_text"),
)


def spell_audio(request: Request, body: Json) -> Json:
    if request.kind is Kind.TRANSCRIPTION:
        return _transcription(request, body)
    return _speech(request, body)


def _transcription(request: Request, body: Json) -> Json:
    # It has only JSON, from which Hostler takes the text.
    wanted = transcript_format(request)
    if wanted not in ("json", "text"):
        raise UnsupportedRequest(f"has no `{wanted}` transcripts. Ask for the `response_format` json or text.")
    # Without a temperature it would sample as it does for a chat.
    return {"temperature": "0"} | {name: body[name] for name in _TRANSCRIPTION_FIELDS if name in body}


def _speech(request: Request, body: Json) -> Json:
    wanted = msgspec.json.decode(request.other.get("response_format", b'"wav"'))
    if wanted not in ("wav", "pcm"):
        raise UnsupportedRequest("makes speech only as WAV or PCM. Ask for the `response_format` wav or pcm.")
    spelled = {name: body[name] for name in _SPEECH_FIELDS if name in body}
    # A WAV file that is streamed can't state its length, so one is streamed only for a client that asks for that.
    if wanted == "pcm" or "stream_format" in body:
        spelled["stream_format"] = "audio"
    return spelled
