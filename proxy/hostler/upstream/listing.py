"""An attached server's model list. Asking for it loads no model, so it is also the server's health probe."""

import asyncio
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import msgspec

from hostler_backends.protocol.chunks import UNREADABLE

from .client import Client
from .connection import Broken

LIST_SECONDS = 10
_MAX_BYTES = 16 * 2**20


class Listed(msgspec.Struct, frozen=True):
    id: str
    owned_by: Any = None
    formats: Any = None  # from another Hostler


class _ModelList(msgspec.Struct):
    data: list[Listed] | None  # Ollama's empty list is null


@dataclass(frozen=True)
class Listing:
    base_url: str
    models: dict[str, Listed] = field(default_factory=dict)
    problem: str | None = "has not answered yet"  # completes "the server ..."


async def fetch_listing(url: str, api_key: str | None, last: Listing, seconds: float = LIST_SECONDS) -> Listing:
    """A server that is down keeps its last models, so that their names get a 503 and not a 404."""
    bases = [url] if url.endswith("/v1") else [f"{url}/v1", url]
    try:
        async with asyncio.timeout(seconds):
            for base in bases:
                status, body = await _get_models(base, api_key)
                if status != 404:
                    break
        if status == 200:
            models = msgspec.json.decode(body, type=_ModelList).data or []
            return Listing(base, {model.id: model for model in models if model.id}, problem=None)
        if status == 508:
            return replace(last, problem="is this same Hostler. Remove it from `servers`, or correct its `url`")
        problem = f"answers {status} for its model list. Check its `{'api_key' if status in (401, 403) else 'url'}`"
    except Broken as broken:
        problem = str(broken)
    except TimeoutError:
        problem = f"gave no answer in {seconds:g} s"
    except UNREADABLE:
        problem = "has no OpenAI model list. Check its `url`"
    return replace(last, problem=problem)


async def _get_models(base: str, api_key: str | None) -> tuple[int, bytes]:
    with closing(await Client(base, api_key=api_key).get(f"{urlsplit(base).path}/models")) as connection:
        return connection.status, await connection.read_all(_MAX_BYTES)
