"""Counts a prompt's tokens without loading a model or taking a slot."""

import asyncio
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import Any

import msgspec

from hostler_backends.engines.adapter import Ability
from hostler_backends.engines.engine import Engine

from ..fleet import Worker
from ..upstream.activity import estimate_tokens
from ..upstream.chunks import UNREADABLE
from ..upstream.connection import Broken
from ..upstream.exchange import Upstream
from .call import Call

_PATIENCE = 5


async def count_tokens(call: Call, ready: Iterable[Worker]) -> int:
    """By a running engine's template and tokenizer, else by an estimate."""
    upstream = next((worker.upstream for worker in ready if isinstance(worker.variant.adapter, Engine)), None)
    if upstream and Ability.IMAGES not in call.needs:
        with suppress(Broken, TimeoutError, KeyError, *UNREADABLE):
            async with asyncio.timeout(_PATIENCE):
                prompt = (await _ask(upstream, "/apply-template", upstream.adapter.phrase(call.fields)))["prompt"]
                return len((await _ask(upstream, "/tokenize", {"content": prompt, "add_special": True}))["tokens"])
    return estimate_tokens(msgspec.json.encode([call.fields.get(name, "") for name in ("messages", "tools")]))


async def _ask(upstream: Upstream, path: str, body: object) -> dict[str, Any]:
    with closing(
        await upstream.client.post(path, msgspec.json.encode(body), "hostler-count", base=False)
    ) as connection:
        return msgspec.json.decode(await connection.read_all(2**28), type=dict[str, Any])
