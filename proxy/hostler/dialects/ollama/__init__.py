"""Ollama's API."""

from ..dialect import Route
from .replies import error_body
from .requests import read_chat, read_embed, read_generate, read_one_embedding

ROUTES = {
    "/api/chat": Route("ollama_chat", read_chat, error_body),
    "/api/generate": Route("ollama_generate", read_generate, error_body),
    "/api/embed": Route("ollama_embed", read_embed, error_body),
    "/api/embeddings": Route("ollama_embed", read_one_embedding, error_body),
}

__all__ = ["ROUTES", "error_body"]
