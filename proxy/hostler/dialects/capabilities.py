"""What the model lists say that a model can do and hold. Each dialect words these facts in its own way."""

from collections.abc import Sequence

from hostler_backends.engines.peer import PeerEngine
from hostler_backends.models.info import Task
from hostler_backends.protocol.abilities import Ability

from ..variants import AnyVariant, Variant, as_planned

# These are Ollama's words, which apps already know, and three for the tasks that Ollama lacks.
_WORDS = {
    Ability.GENERATE: "completion",
    Ability.TOOLS: "tools",
    Ability.IMAGES: "vision",
    Ability.EMBED: "embedding",
    Ability.RERANK: "rerank",
    Ability.TRANSCRIBE: "transcription",
    Ability.SPEAK: "speech",
}
# Nothing says what a command or a server runs, and a client that saw "embedding" might not offer it for chat.
_ASSUMED_ABILITIES = frozenset({Ability.GENERATE, Ability.TOOLS})


def capabilities_of(variants: Sequence[AnyVariant]) -> list[str]:
    """Lists what any of the variants can do, because a request goes to one that has what it needs."""
    abilities = {ability for variant in variants for ability in _known_abilities(variant)}
    capabilities = [word for ability, word in _WORDS.items() if ability in abilities]
    if any(variant.info and variant.info.thinks for variant in variants):
        capabilities.append("thinking")
    return capabilities


def context_of(variants: Sequence[Variant]) -> int | None:
    """Returns the longest known context, because a prompt that is too long for one variant goes to a larger one."""
    return max((variant.context for variant in variants if variant.context), default=None)


def _has_own_task(variant: Variant) -> bool:
    """Says whether the config has given a command a `task` other than chatting."""
    return variant.managed and variant.settings.task not in (None, Task.CHAT)


def _known_abilities(variant: AnyVariant) -> frozenset[Ability]:
    planned = as_planned(variant)
    if planned and (planned.info or isinstance(planned.adapter, PeerEngine) or _has_own_task(planned)):
        return planned.adapter.abilities
    return _ASSUMED_ABILITIES
