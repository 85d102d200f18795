"""Pure translators between a client's API and the relay's OpenAI terms."""

from ..errors import HostlerError
from . import anthropic, ollama, openai, responses
from .dialect import Route, StreamingWriter, Writer

ROUTES: dict[str, Route] = {**openai.ROUTES, **responses.ROUTES, **anthropic.ROUTES, **ollama.ROUTES}


def error_body(path: str, error: HostlerError) -> bytes:
    """In the dialect whose routes the path is among, or would be."""
    near = (
        route for known, route in ROUTES.items() if path.startswith("/api/" if known.startswith("/api/") else known)
    )
    return next((route.error_body for route in near), openai.error_body)(error)


__all__ = ["ROUTES", "Route", "StreamingWriter", "Writer", "error_body"]
