"""Finds the places in a prompt where later prompts are likely to differ from it, which are worth a checkpoint.

- A new session has the same system prompt and tools, and another first user message.
- At a user's turn, many templates drop the reasoning of all the replies since the last user message.
- The next turn's template may write the start of the reply in another way than this prompt's end does.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from .model import Body

_EMPTY_USER_MESSAGE = {"role": "user", "content": ""}
_UNSETTLED_TOKENS = 4  # The last tokens of a text may be cut in another way once more text follows.


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the start that two texts, or two lists of tokens, have in common."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def forks_of_text(prompt_tokens: int) -> list[int]:
    """Returns the fork of a text completion's prompt, as a count of the tokens before it."""
    return [prompt_tokens - _UNSETTLED_TOKENS] if prompt_tokens > _UNSETTLED_TOKENS else []


def forks_of_chat(
    messages: Sequence[Body],
    prompt: str,
    prompt_tokens: int,
    render: Callable[[list[Body]], str],
    tokenize: Callable[[str], list[int]],
) -> list[int]:
    """Returns the forks of a chat's prompt, in order, each as a count of the tokens before it.

    `render` applies the chat template without starting a reply.
    """
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    histories = [[*messages[:index], _EMPTY_USER_MESSAGE] for index in {*users[:1], *users[-1:]}]
    forks = set()
    for history in [*histories, list(messages)]:
        # A template may refuse a part of a history, with an error of any kind. That costs only a checkpoint.
        with suppress(Exception):
            shared = shared_length(prompt, render(history))
            # One token less is safe even if a token spans the fork.
            forks.add(prompt_tokens - len(tokenize(prompt[shared:])) - 1)
    return sorted(fork for fork in forks if fork > 0)
