"""Counts a prompt's tokens without loading a model or taking a slot."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from hostler_backends.engines.adapter import Ability
from hostler_backends.engines.engine import Engine

from ..fleet import Worker
from ..upstream.activity import estimate_tokens
from ..upstream.connection import Broken
from .call import Call

_PATIENCE = 5


async def count_tokens(call: Call, ready: Iterable[Worker]) -> int:
    """By a running engine's template and tokenizer, else by an estimate."""
    upstream = next((worker.upstream for worker in ready if isinstance(worker.variant.adapter, Engine)), None)
    if upstream and Ability.IMAGES not in call.needs:
        with suppress(Broken, TimeoutError, KeyError):
            async with asyncio.timeout(_PATIENCE):
                prompt = (await upstream.client.ask("/apply-template", upstream.adapter.phrase(call.fields)))["prompt"]
                return len((await upstream.client.ask("/tokenize", {"content": prompt, "add_special": True}))["tokens"])
    return estimate_tokens(msgspec.json.encode([call.fields.get(name, "") for name in ("messages", "tools")]))
