"""What a dialect can ask of the relay, and who is asking."""

from dataclasses import dataclass

from hostler_backends.protocol.request import Request


@dataclass(frozen=True)
class Count:
    """Asks for the number of tokens in a chat's prompt, and for no reply."""

    request: Request


@dataclass(frozen=True)
class Load:
    """Asks for a model to be loaded, or unloaded if `keep_alive` is 0."""

    model: str
    keep_alive: float | None


Call = Request | Count | Load


@dataclass(frozen=True, slots=True)
class Caller:
    """What the HTTP request says about a call, beyond its body."""

    request_id: str
    via: str = ""  # The Hostlers that it has come through, as a Via header lists them.
    saves_cache: bool = True  # Whether its conversation may be saved to the disk.
