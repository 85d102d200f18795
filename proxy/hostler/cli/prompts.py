"""The prompts that `hostler bench` sends. Each is new, so that neither a prompt cache nor an earlier reply helps."""

import random
from collections.abc import Callable
from typing import Any

Prompt = Callable[[int], dict[str, Any]]
"""Makes a chat request's messages and sampling fields, for a prompt of roughly that many tokens."""

# Each of these words is one token in the usual vocabularies.
_WORDS = "horse river stone light night house water field road tree wind door fire bird town hill rain ship king bread"
_INSTRUCTION = "Write a very long story with these words."
_INSTRUCTION_TOKENS = 12
_MIN_WORDS = 4

_FUNCTION = """def {0}_{1}({2}, {3}):
    {4} = load_{5}({2}, limit={number})
    if {3} not in {4}:
        raise KeyError("no {3} for this {2}")
    return {4}[{3}]

"""
_FUNCTION_TOKENS = 45


def random_words(tokens: int) -> dict[str, Any]:
    """A prompt that is random from its first word on."""
    word_count = max(tokens - _INSTRUCTION_TOKENS, _MIN_WORDS)
    words = " ".join(random.choices(_WORDS.split(), k=word_count))
    return {"messages": [{"role": "user", "content": f"{words}\n{_INSTRUCTION}"}], "temperature": 0}


def prose(tokens: int) -> dict[str, Any]:
    """A short request for new text, whatever `tokens` is. It is sampled, since greedy prose soon repeats itself."""
    hero, place, weather = random.sample(_WORDS.split(), k=3)
    request = f"Write a very long story about a {hero}, a {place} and a {weather}."
    return {"messages": [{"role": "user", "content": request}], "temperature": 0.8}


def edit(tokens: int) -> dict[str, Any]:
    """A source file to be written out again with one small change, which is most of what a coding agent writes."""
    functions = []
    for _ in range(tokens // _FUNCTION_TOKENS + 1):
        functions.append(_FUNCTION.format(*random.sample(_WORDS.split(), k=6), number=random.randrange(100)))
    request = f"```python\n{''.join(functions)}```\nAdd a comment at the top of this file, and write all of it again."
    # The reply is begun for the model, so that even a small one copies, and none reasons first.
    begun = f"```python\n# Lookups.\n{functions[0].splitlines()[0]}"
    messages = [{"role": "user", "content": request}, {"role": "assistant", "content": begun}]
    return {"messages": messages, "temperature": 0}
