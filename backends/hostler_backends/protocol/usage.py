"""A reply's token counts. They stay in OpenAI's `usage` object, so that a worker's further counts reach the client."""

from collections.abc import Sequence

from .request import Json


def usage_of(prompt: int, cached: int, generated: int) -> Json:
    """Builds a `usage` object. The prompt's tokens include the cached ones."""
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def token_count(usage: object, key: str) -> int:
    """Reads one count, and gives 0 where a worker sent none or nonsense."""
    value = usage.get(key) if isinstance(usage, dict) else None
    return value if type(value) is int and 0 < value < 2**53 else 0


def cached_tokens(usage: Json | None) -> int:
    if not usage:
        return 0
    return token_count(usage.get("prompt_tokens_details"), "cached_tokens")


def add_usages(usages: Sequence[tuple[int, Json]]) -> Json:
    """Adds up the choices' usages, each given with its prompt's number. A prompt counts once for all its choices."""
    if len(usages) == 1:
        return usages[0][1]
    first_of_prompt: dict[int, Json] = {}
    for prompt_number, usage in usages:
        first_of_prompt.setdefault(prompt_number, usage)
    prompt = sum(token_count(usage, "prompt_tokens") for usage in first_of_prompt.values())
    cached = sum(cached_tokens(usage) for usage in first_of_prompt.values())
    generated = sum(token_count(usage, "completion_tokens") for _, usage in usages)
    return usage_of(prompt, cached, generated)
