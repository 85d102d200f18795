"""The routes that Hostler answers itself."""

import time
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ..catalog import Model
from ..fleet import Fleet
from ..inventory import Inventory
from ..metrics import CONTENT_TYPE, Metrics
from ..status import model_status, worker_status


class Admin:
    def __init__(self, inventory: Inventory, fleet: Fleet, metrics: Metrics) -> None:
        self._inventory, self._fleet, self._metrics = inventory, fleet, metrics
        self._started = int(time.time())
        self.routes = [
            Route("/", self._root),
            Route("/health", self._health),
            Route("/metrics", self._scrape),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/hostler/status", self._status),
        ]

    async def _root(self, request: Request) -> Response:
        return PlainTextResponse("Hostler is running. Its OpenAI API is at /v1.\n")

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    async def _scrape(self, request: Request) -> Response:
        return Response(self._metrics.render(), headers={"content-type": CONTENT_TYPE})

    async def _models(self, request: Request) -> Response:
        models = self._inventory.catalog.models.values()
        return _json({"object": "list", "data": [self._entry(model.name, model) for model in models if model.offered]})

    async def _model(self, request: Request) -> Response:
        name = request.path_params["name"]
        choice = self._inventory.catalog.choose(name)
        return _json(self._entry(name, Model(choice.model.name, tuple(choice.variants))))

    def _entry(self, name: str, model: Model) -> dict[str, Any]:
        formats = list(dict.fromkeys(variant.format for variant in model.variants if not variant.problem))
        return {"id": name, "object": "model", "created": self._started, "owned_by": "hostler", "formats": formats}

    async def _status(self, request: Request) -> Response:
        servers = self._inventory.listings.items()
        return _json(
            {
                "memory": {"budget_bytes": self._fleet.budget_bytes, "reserved_bytes": self._fleet.reserved_bytes},
                "models": [model_status(model) for model in self._inventory.catalog.models.values()],
                "workers": [worker_status(worker) for worker in self._fleet.workers.values()],
                "servers": [{"name": name, "url": each.base_url, "problem": each.problem} for name, each in servers],
                "queued": len(self._fleet.waiters),
            }
        )


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
