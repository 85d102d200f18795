"""Pure translators between a client's API and the relay's OpenAI terms."""

from . import openai
from .dialect import Route, StreamingWriter, Writer

ROUTES: dict[str, Route] = {**openai.ROUTES}

__all__ = ["ROUTES", "Route", "StreamingWriter", "Writer"]
