"""The routes that Hostler answers itself."""

import asyncio
import json
import time
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ..catalog import Model
from ..errors import bad_request
from ..fleet import Fleet
from ..inventory import Inventory
from ..metrics import CONTENT_TYPE, Metrics
from ..status import model_status, worker_status
from ..upstream.chunks import UNREADABLE
from .endpoint import read_body
from .reload import Reloader


class Admin:
    def __init__(self, inventory: Inventory, fleet: Fleet, metrics: Metrics, reloader: Reloader) -> None:
        self._inventory, self._fleet, self._metrics, self._reloader = inventory, fleet, metrics, reloader
        self._started = int(time.time())
        self.routes = [
            Route("/", self._root),
            Route("/health", self._health),
            Route("/metrics", self._scrape),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/hostler/status", self._status),
            Route("/hostler/load", self._load, methods=["POST"]),
            Route("/hostler/unload", self._unload, methods=["POST"]),
        ]

    async def _root(self, request: Request) -> Response:
        return PlainTextResponse("Hostler is running. Its OpenAI API is at /v1.\n")

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    async def _scrape(self, request: Request) -> Response:
        return Response(self._metrics.render(), headers={"content-type": CONTENT_TYPE})

    async def _models(self, request: Request) -> Response:
        models = (await self._inventory.rescan()).models.values()
        return _json({"object": "list", "data": [self._entry(model.name, model) for model in models if model.offered]})

    async def _model(self, request: Request) -> Response:
        name = request.path_params["name"]
        choice = (await self._inventory.rescan()).choose(name)
        return _json(self._entry(name, Model(choice.model.name, tuple(choice.variants))))

    def _entry(self, name: str, model: Model) -> dict[str, Any]:
        formats = list(dict.fromkeys(variant.format for variant in model.variants if not variant.problem))
        return {"id": name, "object": "model", "created": self._started, "owned_by": "hostler", "formats": formats}

    async def _status(self, request: Request) -> Response:
        await self._inventory.opened.wait()
        servers = self._inventory.listings.items()
        return _json(
            {
                "memory": {"budget_bytes": self._fleet.budget_bytes, "reserved_bytes": self._fleet.reserved_bytes},
                "models": [model_status(model) for model in self._inventory.catalog.models.values()],
                "workers": [worker_status(worker) for worker in self._fleet.workers.values()],
                "servers": [{"name": name, "url": each.base_url, "problem": each.problem} for name, each in servers],
                "config_problem": self._reloader.problem,
                "tasks": len(asyncio.all_tasks()),
                "queued": len(self._fleet.waiters),
            }
        )

    async def _load(self, request: Request) -> Response:
        choice = await self._inventory.choose(await _model_named_in(request))
        return _json({"worker": worker_status(await self._fleet.load(choice.able_to(frozenset())))})

    async def _unload(self, request: Request) -> Response:
        name = await _model_named_in(request)
        await self._inventory.opened.wait()
        workers = await self._fleet.unload(self._inventory.catalog.choose(name).variants)
        return _json({"unloaded": [worker.id for worker in workers]})


class _Named(msgspec.Struct):
    model: Annotated[str, msgspec.Meta(max_length=1024)]


async def _model_named_in(request: Request) -> str:
    try:
        return msgspec.json.decode(await read_body(request.receive), type=_Named).model
    except UNREADABLE:
        raise bad_request('The body must be like {"model": "NAME"}.', "model") from None


def _json(value: object) -> Response:
    """msgspec would refuse a path with bytes that are no text."""
    return Response(json.dumps(value, separators=(",", ":")), media_type="application/json")
