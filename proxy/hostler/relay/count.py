"""Counts a prompt's tokens without loading a model or waiting for a turn."""

from collections.abc import Iterable

import msgspec

from hostler_backends.engines.engine import Engine
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.history import normalize_history
from hostler_backends.protocol.request import Request
from hostler_backends.protocol.template_rules import TemplateRules

from ..fleet import Worker
from ..offload import offload
from ..upstream.activity import estimate_tokens


async def count_tokens(request: Request, running: Iterable[Worker]) -> int:
    """Asks a running engine if there is one, and otherwise estimates. Engines don't count images."""
    engine = next((worker for worker in running if isinstance(worker.variant.adapter, Engine)), None)
    if engine and engine.variant.context:
        count = await engine.upstream.count_tokens(request, engine.variant.context)
        if count is not None:
            return count
    return await offload(request.size, _estimate, request)


def _estimate(request: Request) -> int:
    messages = normalize_history(request.messages, TemplateRules(sees_images=Ability.IMAGES in request.needs))
    return estimate_tokens(msgspec.json.encode([messages, request.tools]))
