"""Leaves the oldest turns out of a chat that is too long, for clients that count on that, as Ollama's do."""

import msgspec
from msgspec.structs import replace

from hostler_backends.protocol.request import Request

from ..errors import HostlerError

# The cut moves in steps of this share of the context. So it stays in one place for several turns, which are then
# cached, and the reply has at least one step of room.
_STEP = 1 / 8
_INSTRUCTIONS = ("system", "developer")


def without_old_turns(request: Request, error: HostlerError) -> Request | None:
    """Returns a chat that should fit, given the error that it didn't. It gives None if no turn can go."""
    messages = request.messages
    sizes = [len(msgspec.json.encode(message)) for message in messages]
    if error.sizes:
        tokens, context = error.sizes
        steps = max(tokens - context, 0) // (context * _STEP) + 2
        excess_bytes = steps * context * _STEP * sum(sizes) / tokens
    else:
        excess_bytes = sum(sizes) / 2
    cut = 0
    dropped_bytes = 0
    for position, message in enumerate(messages):
        # A turn begins with the user's message, so no tool's result loses its call.
        if message["role"] == "user" and dropped_bytes:
            cut = position
            if dropped_bytes >= excess_bytes:
                break
        if message["role"] not in _INSTRUCTIONS:
            dropped_bytes += sizes[position]
    if not cut:
        return None
    instructions = [message for message in messages[:cut] if message["role"] in _INSTRUCTIONS]
    return replace(request, messages=[*instructions, *messages[cut:]])
