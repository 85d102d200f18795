"""A request in OpenAI's terms, whichever dialect it came in."""

from dataclasses import dataclass

from hostler_backends.engines.adapter import Ability, Fields


@dataclass(slots=True)
class Call:
    route: str
    model: str  # as the client wrote it
    fields: Fields
    needs: frozenset[Ability]
    via: str = ""  # the Hostlers that it has come through
