"""What a dialect can ask of the relay."""

from msgspec import Struct

from hostler_backends.protocol.request import Request


class Count(Struct, frozen=True):
    """Asks for the number of tokens in a chat's prompt, and for no reply."""

    request: Request


class Load(Struct, frozen=True):
    """Asks for a model to be loaded, or unloaded if `keep_alive` is 0."""

    model: str
    keep_alive: float | None


Call = Request | Count | Load
