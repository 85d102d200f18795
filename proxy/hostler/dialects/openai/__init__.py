"""The OpenAI dialect: chat, completions, embeddings and audio, and llama-server's routes for rerank and for editors."""

from ..dialect import Dialect, FormRoute, Route, View
from .audio import read_speech, read_transcription
from .editors import read_detokenize, read_infill, read_template, read_tokenize
from .listing import all_models, one_model
from .replies import error_body
from .requests import read_chat, read_chat_count, read_completion, read_embeddings, read_rerank

DIALECT = Dialect(
    error_body,
    routes={
        "/v1/chat/completions": Route("chat", read_chat),
        "/v1/chat/completions/input_tokens": Route("count_tokens", read_chat_count),
        "/v1/completions": Route("completions", read_completion),
        "/v1/embeddings": Route("embeddings", read_embeddings),
        "/v1/rerank": Route("rerank", read_rerank),
        "/v1/audio/transcriptions": FormRoute("transcriptions", read_transcription),
        "/v1/audio/speech": Route("speech", read_speech),
        "/infill": Route("infill", read_infill),
        "/tokenize": Route("tokenize", read_tokenize),
        "/detokenize": Route("detokenize", read_detokenize),
        "/apply-template": Route("apply_template", read_template),
    },
    views={"/v1/models": View(all_models), "/v1/models/{name:path}": View(one_model)},
)
