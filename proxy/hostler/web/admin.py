"""The routes that Hostler answers itself: its own, and the dialects' views."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ..catalog import Selection
from ..dialects import DEFAULT, DIALECTS, View, ViewContext
from ..dialects.body import read_as
from ..errors import bad_request, not_an_admin
from ..fleet import Fleet, Ticket
from ..inventory import Inventory
from ..logs import journal
from ..metrics import CONTENT_TYPE, Metrics
from ..offload import offload
from ..status import machine_status, model_status, worker_status
from . import page
from .guests import Guests
from .reload import Reloader
from .requests import Requests

_LONGEST_NAME = 1024

_Handler = Callable[[Request], Awaitable[Response]]


class Admin:
    """The routes that need no worker. `routes` has them for each dialect, whose views replace OpenAI's."""

    def __init__(
        self,
        inventory: Inventory,
        fleet: Fleet,
        metrics: Metrics,
        requests: Requests,
        reloader: Reloader,
        guests: Guests,
    ) -> None:
        self._inventory = inventory
        self._fleet = fleet
        self._metrics = metrics
        self._request_list = requests
        self._reloader = reloader
        self._guests = guests
        own_routes = [
            Route("/", self._root),
            Route("/health", self._health),
            Route("/metrics", _for_admins(self._scrape)),
            Route("/api/hello", self._health),  # Claude Code asks this to see if it is connected.
            Route("/hostler/status", _for_admins(self._status)),
            Route("/hostler/requests", self._requests),
            Route("/hostler/logs", _for_admins(self._logs)),
            *page.ROUTES,
            Route("/hostler/load", _for_admins(self._load), methods=["POST"]),
            Route("/hostler/unload", _for_admins(self._unload), methods=["POST"]),
        ]
        self.routes = {}
        for dialect in DIALECTS:
            self.routes[dialect] = [*self._views({**DEFAULT.views, **dialect.views}), *own_routes]

    def _views(self, views: Mapping[str, View]) -> list[Route]:
        return [Route(path, partial(self._view, view), methods=[view.method]) for path, view in views.items()]

    async def _view(self, view: View, request: Request) -> Response:
        name = (await _named_in(request)).model_name if view.method == "POST" else request.path_params.get("name", "")
        is_for_hostler = bool(request.scope["peer"])
        catalog = await self._inventory.rescan(not is_for_hostler) if view.rescans else self._inventory.catalog
        if is_for_hostler:
            catalog = catalog.for_peer()
        catalog = catalog.for_key(request.scope["rights"])
        is_for_codex = "client_version" in request.query_params
        running = self._fleet.running(catalog.variants)
        return _json(view.show(ViewContext(catalog, running, name, is_for_hostler, is_for_codex)))

    async def _root(self, request: Request) -> Response:
        return PlainTextResponse("Hostler is running. Its OpenAI API is at /v1.\n")

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    async def _scrape(self, request: Request) -> Response:
        return Response(self._metrics.render(), headers={"content-type": CONTENT_TYPE})

    async def _status(self, request: Request) -> Response:
        await self._inventory.opened.wait()
        machines = self._inventory.servers.machines()
        attached = [machine for machine in machines if machine.kind == "attached"]
        return _json(
            {
                "memory": {"budget_bytes": self._fleet.budget_bytes, "reserved_bytes": self._fleet.reserved_bytes},
                "models": [model_status(model, self._fleet) for model in self._inventory.catalog.models.values()],
                "workers": [worker_status(worker) for worker in self._fleet.workers.values()],
                "servers": [{"name": each.name, "url": each.address, "problem": each.problem} for each in attached],
                "machines": [machine_status(machine, self._fleet) for machine in machines],
                "pairing": self._guests.status(),
                "skipped": [
                    {"path": str(file.path), "reason": file.reason} for file in self._inventory.catalog.skipped
                ],
                "swaps": [swap._asdict() for swap in self._fleet.swaps],
                "config_problem": self._reloader.problem,
                "tasks": len(asyncio.all_tasks()),
                "queued": len(self._fleet.waiters),
            }
        )

    async def _requests(self, request: Request) -> Response:
        return _json(await self._request_list.as_json(request.query_params, request.scope["rights"]))

    async def _logs(self, request: Request) -> Response:
        name = request.query_params.get("model")
        after = request.query_params.get("after", "0")
        if not (after.isdecimal() and len(after) < 20):
            raise bad_request("`after` must be the `last` of an earlier answer.", "after")
        await self._inventory.opened.wait()
        model = self._inventory.catalog.select(name[:_LONGEST_NAME]).model.name if name else ""
        lines = []
        for line in journal.since(int(after), model):
            lines.append({**line._asdict(), "text": self._fleet.redact(line.text)})
        return _json({"lines": lines, "last": journal.last})

    async def _load(self, request: Request) -> Response:
        named = await _named_in(request)
        selection = named.narrow(await self._inventory.select(named.model_name))
        worker = await self._fleet.load(Ticket(time.monotonic(), selection.able_to(frozenset())))
        return _json({"worker": worker_status(worker)})

    async def _unload(self, request: Request) -> Response:
        named = await _named_in(request)
        await self._inventory.opened.wait()
        workers = await self._fleet.unload(named.narrow(self._inventory.catalog.select(named.model_name)).variants)
        return _json({"unloaded": [worker.id for worker in workers]})


class _Named(msgspec.Struct):
    """A body that names a model."""

    model: Annotated[str, msgspec.Meta(max_length=_LONGEST_NAME)] = ""
    name: Annotated[str, msgspec.Meta(max_length=_LONGEST_NAME)] = ""  # Older Ollama clients use this key.
    variant: Annotated[int, msgspec.Meta(ge=0)] | None = None  # A position among the model's variants.

    @property
    def model_name(self) -> str:
        return self.model or self.name

    def narrow(self, selection: Selection) -> Selection:
        if self.variant is None:
            return selection
        variants = selection.model.variants
        if self.variant >= len(variants):
            raise bad_request(f"`variant` must be from 0 to {len(variants) - 1} for this model.", "variant")
        return Selection(selection.model, [variants[self.variant]], has_selector=True)


def _for_admins(handle: _Handler) -> _Handler:
    async def handle_if_allowed(request: Request) -> Response:
        rights = request.scope["rights"]
        if not rights.is_admin:
            raise not_an_admin(rights.name)
        return await handle(request)

    return handle_if_allowed


async def _named_in(request: Request) -> _Named:
    body = await request.scope["body"].read()
    named = await offload(len(body), read_as, body, _Named)
    if not named.model_name:
        raise bad_request('The body must be like {"model": "NAME"}.', "model")
    return named


def _json(value: object) -> Response:
    # This uses the standard encoder, because msgspec would refuse a path that holds bytes which are not text.
    return Response(json.dumps(value, separators=(",", ":")), media_type="application/json")
