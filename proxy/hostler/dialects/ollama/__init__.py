"""The dialect of Ollama's API."""

from ..dialect import Dialect, Route, View
from . import listing
from .replies import error_body
from .requests import read_chat, read_embed, read_generate, read_one_embedding

DIALECT = Dialect(
    error_body,
    routes={
        "/api/chat": Route("ollama_chat", read_chat),
        "/api/generate": Route("ollama_generate", read_generate),
        "/api/embed": Route("ollama_embed", read_embed),
        "/api/embeddings": Route("ollama_embed", read_one_embedding),
    },
    views={
        "/api/tags": View(listing.tags),
        "/api/show": View(listing.show, "POST"),
        "/api/ps": View(listing.processes, rescans=False),
        "/api/version": View(listing.version, rescans=False),
    },
    prefixes=("/api/",),
    not_found="Hostler doesn't offer Ollama's {}. It has chat, generate, embed, tags, show, ps and version. "
    "Get models with `hostler pull`.",
)
