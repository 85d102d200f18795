"""Pure translators between a client's API and the relay's OpenAI terms."""

from collections.abc import Mapping

from . import anthropic, ollama, openai, responses
from .dialect import Dialect, NewWriter, Route, StreamingWriter, View, ViewContext, Writer

DIALECTS = (openai.DIALECT, responses.DIALECT, anthropic.DIALECT, ollama.DIALECT)
DEFAULT = openai.DIALECT

ROUTES = {path: route for dialect in DIALECTS for path, route in dialect.routes.items()}
_OWNERS = {path: dialect for dialect in DIALECTS for path in dialect.routes}


def dialect_of(path: str, headers: Mapping[bytes, bytes]) -> Dialect:
    if path in _OWNERS:
        return _OWNERS[path]
    by_path = [each for each in DIALECTS if path.startswith(each.prefixes)]
    return next(iter(by_path or [each for each in DIALECTS if each.header in headers]), DEFAULT)


__all__ = [
    "DEFAULT",
    "DIALECTS",
    "ROUTES",
    "Dialect",
    "NewWriter",
    "Route",
    "StreamingWriter",
    "View",
    "ViewContext",
    "Writer",
    "dialect_of",
]
