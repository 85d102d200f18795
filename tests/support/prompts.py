"""Conversations and their fingerprints, for tests of the prompt cache."""

from hostler.caches import PromptFingerprint
from hostler_backends.protocol.request import Kind, Request
from hostler_backends.protocol.usage import usage_of

ANY_REQUEST = Request(kind=Kind.CHAT)

SYSTEM = {"role": "system", "content": "You are an agent. " * 200}


def chat(name, turns):
    """The messages of one conversation's turn. All conversations have the same long system prompt."""
    said = [{"role": ("user", "assistant")[n % 2], "content": f"{name} {n} " * 50} for n in range(2 * turns - 1)]
    return [SYSTEM, *said]


def fingerprint_of(messages, **fields):
    return PromptFingerprint.of(Request(kind=Kind.CHAT, messages=messages, **fields))


def turn(name, number=1):
    """The fingerprint of one conversation's turn."""
    return fingerprint_of(chat(name, number))


async def serve(cache, *prompts, tokens=100, may_save=True):
    """Runs one request after another through a prompt cache, and returns the slot numbers that they were given."""
    numbers = []
    for prompt in prompts:
        async with cache.use(prompt, ANY_REQUEST, may_save) as slot:
            numbers.append(slot.number)
            slot.answered = True
            slot.usage = usage_of(tokens, cached=0, generated=0)
    return numbers
