"""The OpenAI dialect: chat, completions and embeddings, and also rerank in the shape of llama-server and Jina."""

from ..dialect import Dialect, Route, View
from .listing import all_models, one_model
from .replies import error_body
from .requests import read_chat, read_completion, read_embeddings, read_rerank

DIALECT = Dialect(
    error_body,
    routes={
        "/v1/chat/completions": Route("chat", read_chat),
        "/v1/completions": Route("completions", read_completion),
        "/v1/embeddings": Route("embeddings", read_embeddings),
        "/v1/rerank": Route("rerank", read_rerank),
    },
    views={"/v1/models": View(all_models), "/v1/models/{name:path}": View(one_model)},
)
