"""What Hostler knows of a request to transcribe or to speak: how long its audio is, and the shape of its reply."""

import io
import wave

from .form import Upload
from .request import Request

JSON_TRANSCRIPTS = ("json", "verbose_json", "diarized_json")
TEXT_TRANSCRIPTS = ("text", "srt", "vtt")

# A compressed recording's length is a guess. Few have less than these 32 kbit/s, so it errs on the long side.
_COMPRESSED_BYTES_PER_SECOND = 4000
_WAV_BYTE_RATE = slice(28, 32)
_SPOKEN_BYTES_PER_SECOND = 12
_SAMPLE_RATE = 16_000


def audio_seconds(request: Request) -> float:
    """Estimates the length of the recording that a request brings, or of the speech that it asks for."""
    if request.form is None:
        return len(request.other["input"]) / _SPOKEN_BYTES_PER_SECOND
    file = request.form.file
    header = bytes(file.content[0][: _WAV_BYTE_RATE.stop])
    byte_rate = int.from_bytes(header[_WAV_BYTE_RATE], "little") if header[8:16] == b"WAVEfmt " else 0
    return file.size / max(byte_rate, _COMPRESSED_BYTES_PER_SECOND)


def transcript_format(request: Request) -> str:
    assert request.form is not None
    return request.form.fields.get("response_format", ("json",))[0]


def second_of_silence() -> Upload:
    """Returns the recording for a probe. Whisper refuses a much shorter one."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(_SAMPLE_RATE)
        writer.writeframes(bytes(2 * _SAMPLE_RATE))
    return Upload("silence.wav", "audio/wav", [file.getvalue()])
