"""Whisper on mlx-audio, which comes with mlx-vlm."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import miniaudio
import mlx.core as mx
from mlx_audio import audio_io
from mlx_audio.stt.models.whisper.audio import SAMPLE_RATE
from mlx_audio.stt.models.whisper.tokenizer import LANGUAGES
from mlx_audio.stt.utils import load_model

from .model import RequestError
from .transcription import Transcript, TranscriptionRequest
from .vlm_thread import on_model_thread

LONGEST_SECONDS = 30 * 60  # A recording's whole spectrogram is in memory at once.

_FORMATS = "Send WAV, MP3 or FLAC, or install ffmpeg for M4A, Ogg and WebM."


class WhisperModel:
    @on_model_thread
    def __init__(self, folder: Path, lazy: bool = False) -> None:
        self.model = load_model(folder, lazy=lazy, strict=True, model_type="whisper")
        # This raises if the tokenizer's files are missing, of which the loader only warns.
        self.model.get_tokenizer()
        # mlx-audio loads it in float16, in which MLX's matrix products are many times slower on a CPU.
        if mx.default_device() == mx.cpu:
            self.model.set_dtype(mx.float32)
            self.model.dtype = mx.float32

    @on_model_thread
    def transcribe(self, request: TranscriptionRequest, is_cancelled: Callable[[], bool]) -> Transcript:
        self._check_language(request.language)
        samples = _decode_audio(request.audio)
        options: dict[str, Any] = {"fp16": self.model.dtype == mx.float16}
        # At 0, OpenAI's API raises the temperature by itself where a stretch comes out badly. So does mlx-audio.
        if request.temperature:
            options["temperature"] = request.temperature
        decode = self.model.decode

        def decode_unless_cancelled(*args: Any) -> Any:
            if is_cancelled():
                raise ConnectionAbortedError
            return decode(*args)

        # It is called for each 30 seconds of the recording.
        with patch.object(type(self.model), "decode", staticmethod(decode_unless_cancelled)):
            output = self.model.generate(
                samples,
                language=request.language,
                initial_prompt=request.prompt,
                word_timestamps=request.wants_words,
                **options,
            )
        language = LANGUAGES.get(output.language, output.language)
        return Transcript(output.text.strip(), language, len(samples) / SAMPLE_RATE, output.segments)

    def _check_language(self, language: str | None) -> None:
        known = list(LANGUAGES)[: self.model.num_languages] if self.model.is_multilingual else ["en"]
        if language and language not in known:
            raise RequestError(f"This model has no `language` {language!r}. Send a code such as `en`, or leave it out.")


def _decode_audio(data: bytes) -> Any:
    """Returns a recording's samples in mono, at Whisper's rate."""
    try:
        samples, _ = audio_io.read(
            io.BytesIO(data), dtype="float32", sample_rate=SAMPLE_RATE, nchannels=1, duration=LONGEST_SECONDS + 1
        )
    except (ValueError, RuntimeError, miniaudio.MiniaudioError):
        raise RequestError(f"The `file` can't be read as audio. {_FORMATS}") from None
    if not len(samples):
        raise RequestError("The `file` holds no sound. Send a recording.")
    if len(samples) > LONGEST_SECONDS * SAMPLE_RATE:
        raise RequestError(f"The recording is longer than {LONGEST_SECONDS // 60} minutes. Send it in parts.")
    return samples
