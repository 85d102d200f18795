"""Fetches an attached server's model list. That loads no model, so it also serves as the server's health probe."""

import asyncio
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import msgspec

from hostler_backends.protocol.chunks import UNREADABLE

from ..variants import Pin
from .client import Client
from .connection import Broken, Exhausted
from .feed import FarVariant
from .refusals import redirection

LIST_SECONDS = 10
_MAX_BYTES = 16 * 2**20


class Listed(msgspec.Struct, frozen=True):
    """One entry of a server's model list."""

    id: str
    owned_by: Any = None
    formats: Any = None  # Only another Hostler sends this.


class _ModelList(msgspec.Struct):
    data: list[Listed] | None  # Ollama sends null for an empty list.
    owned_by: Any = None


@dataclass(frozen=True)
class Listing:
    """What is known of a server: where its API is, the models that it last listed, and what is wrong with it."""

    base_url: str
    models: dict[str, Listed] = field(default_factory=dict)
    problem: str | None = "has not answered yet"  # It completes "the server ...", and is None if all is well.
    offered: tuple[FarVariant, ...] | None = None  # What its feed says in the place of `models`, if it has a feed.
    pin: Pin | None = None  # It is set for a paired machine.
    says_it_is_hostler: bool = False

    @property
    def is_hostler(self) -> bool:
        # An older Hostler says so only of each model.
        return (
            bool(self.pin)
            or self.says_it_is_hostler
            or any(each.owned_by == "hostler" for each in self.models.values())
        )

    @cached_property
    def offered_by_model(self) -> dict[str, list[FarVariant]]:
        by_model: dict[str, list[FarVariant]] = {}
        for variant in self.offered or ():
            by_model.setdefault(variant.model, []).append(variant)
        return by_model


async def fetch_listing(url: str, api_key: str | None, last: Listing, seconds: float = LIST_SECONDS) -> Listing:
    """Asks a server for its models. A failure is not raised, but returned as the listing's `problem`.

    A server that is down keeps its last models, so that their names get a 503 and not a 404.
    """
    # The API is usually under /v1, which the configured URL may leave out.
    base_urls = [url] if url.endswith("/v1") else [f"{url}/v1", url]
    try:
        async with asyncio.timeout(seconds):
            for base_url in base_urls:
                status, body = await _get_models(base_url, api_key)
                if status != 404:
                    break
        if status == 200:
            listed = msgspec.json.decode(body, type=_ModelList)
            models = {model.id: model for model in listed.data or () if model.id}
            return Listing(base_url, models, problem=None, says_it_is_hostler=listed.owned_by == "hostler")
        problem = _problem_of(status)
    except Exhausted:
        return last
    except Broken as broken:
        problem = str(broken)
    except TimeoutError:
        problem = f"gave no answer in {seconds:g} s"
    except UNREADABLE:
        problem = "has no OpenAI model list. Check its `url`"
    return replace(last, problem=problem)


def _problem_of(status: int) -> str:
    """Says what an error status for the model list means, and which setting to check."""
    if status == HTTPStatus.LOOP_DETECTED:
        return "is this same Hostler. Remove it from `servers`, or correct its `url`"
    setting = "api_key" if status in (401, 403) else "url"
    return f"answers {status} for its model list. Check its `{setting}`"


async def _get_models(base_url: str, api_key: str | None) -> tuple[int, bytes]:
    """Returns the status and the body of GET /models under this URL."""
    client = Client(base_url, api_key=api_key)
    connection = await client.get(f"{urlsplit(base_url).path}/models")
    with closing(connection):
        if 300 <= connection.status < 400:
            raise Broken(client.redact(redirection(connection)))
        return connection.status, await connection.read_all(_MAX_BYTES)
