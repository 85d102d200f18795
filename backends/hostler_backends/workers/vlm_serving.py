"""The HTTP handlers for mlx-vlm's models that don't chat. Each reply is sent whole."""

import json
from typing import Any

from .documents import detokenize_reply, embeddings_reply, rerank_reply, tokenize_reply
from .handler import BaseHandler
from .model import unsupported
from .transcription import read_form, write_reply
from .vlm_encoders import EmbeddingModel, Encoder, RerankModel
from .vlm_whisper import WhisperModel


class EncoderHandler(BaseHandler):
    """Answers one request to an embedding or rerank model."""

    def __init__(self, model: Encoder, *args: Any) -> None:
        self._model = model
        super().__init__(*args)  # this handles the request, so it comes last

    def _answer(self, data: bytes) -> None:
        body = json.loads(data)
        model = self._model
        if self.path == "/tokenize":
            reply = tokenize_reply(model, body)
        elif self.path == "/detokenize":
            reply = detokenize_reply(model, body)
        elif self.path == "/v1/embeddings" and isinstance(model, EmbeddingModel):
            reply = embeddings_reply(model, body)
        elif self.path == "/v1/rerank" and isinstance(model, RerankModel):
            reply = rerank_reply(model, body)
        else:
            raise unsupported(f"This model has no route {self.path}.")
        self._send_json(200, reply)


class WhisperHandler(BaseHandler):
    """Answers one request for a transcription."""

    def __init__(self, model: WhisperModel, *args: Any) -> None:
        self._model = model
        super().__init__(*args)  # this handles the request, so it comes last

    def _answer(self, data: bytes) -> None:
        if self.path != "/v1/audio/transcriptions":
            raise unsupported(f"This model has no route {self.path}.")
        request = read_form(self.headers.get("Content-Type", ""), data)
        content_type, text = write_reply(request, self._model.transcribe(request, self._has_hung_up))
        self._send(200, content_type, text.encode())
