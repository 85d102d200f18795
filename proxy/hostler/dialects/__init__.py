"""The client APIs. Each is a dialect, which translates to and from the OpenAI terms of the relay, and does no I/O."""

from collections.abc import Mapping

from . import anthropic, ollama, openai, responses
from .dialect import Dialect, FormRoute, NewWriter, Route, StreamingWriter, View, ViewContext, Writer

DIALECTS = (openai.DIALECT, responses.DIALECT, anthropic.DIALECT, ollama.DIALECT)
DEFAULT = openai.DIALECT

ROUTES = {path: route for dialect in DIALECTS for path, route in dialect.routes.items()}
_DIALECT_OF_ROUTE = {path: dialect for dialect in DIALECTS for path in dialect.routes}


def dialect_of(path: str, headers: Mapping[bytes, bytes]) -> Dialect:
    """Returns the dialect that a request speaks, going by its route, then its path's prefix, and then its headers."""
    if path in _DIALECT_OF_ROUTE:
        return _DIALECT_OF_ROUTE[path]
    for dialect in DIALECTS:
        if path.startswith(dialect.prefixes):
            return dialect
    for dialect in DIALECTS:
        if dialect.header in headers:
            return dialect
    return DEFAULT


__all__ = [
    "DEFAULT",
    "DIALECTS",
    "ROUTES",
    "Dialect",
    "FormRoute",
    "NewWriter",
    "Route",
    "StreamingWriter",
    "View",
    "ViewContext",
    "Writer",
    "dialect_of",
]
