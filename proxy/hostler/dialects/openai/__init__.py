"""OpenAI's chat, completions and embeddings, and rerank as llama-server and Jina shape it."""

from ..dialect import Route
from .replies import error_body
from .requests import read_chat, read_completion, read_embeddings, read_rerank

ROUTES = {
    "/v1/chat/completions": Route("chat", read_chat, error_body),
    "/v1/completions": Route("completions", read_completion, error_body),
    "/v1/embeddings": Route("embeddings", read_embeddings, error_body),
    "/v1/rerank": Route("rerank", read_rerank, error_body),
}

__all__ = ["ROUTES", "error_body"]
