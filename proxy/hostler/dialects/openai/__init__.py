"""OpenAI's chat, completions and embeddings, and rerank as llama-server and Jina shape it."""

from ..dialect import Route
from .replies import error_body, error_event
from .requests import read_chat, read_completion, read_embeddings, read_rerank

ROUTES = {
    "/v1/chat/completions": Route("chat", read_chat, error_body, error_event),
    "/v1/completions": Route("completions", read_completion, error_body, error_event),
    "/v1/embeddings": Route("embeddings", read_embeddings, error_body, error_event),
    "/v1/rerank": Route("rerank", read_rerank, error_body, error_event),
}

__all__ = ["ROUTES", "error_body"]
