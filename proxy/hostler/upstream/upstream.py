"""One worker as Hostler reaches it: its client, its adapter, and what it is asked beside requests."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from hostler_backends.engines.adapter import Adapter, Program, UnsupportedRequest
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.engine_api import EngineApi
from hostler_backends.protocol.infill import Markers
from hostler_backends.protocol.request import Json, Request

from ..config import ALL_RIGHTS, Rights
from ..errors import out_of_descriptors, worker_failed
from ..offload import offload
from .activity import Activity, OpenRequest
from .client import Client
from .connection import Broken, Declined, Exhausted

log = logging.getLogger("hostler")

_COUNT_SECONDS = 5


class Sender(msgspec.Struct, frozen=True):
    """What the client's HTTP request says about a call, beyond its body."""

    request_id: str
    via: str = ""  # The Hostlers that it has come through, as a Via header lists them.
    saves_cache: bool = True  # Whether its conversation may be saved to the disk.
    peer: str = ""  # The Hostler that has forwarded it, if one has. It is then not forwarded again.
    variant_id: str = ""  # The variant that that Hostler has chosen.
    rights: Rights = ALL_RIGHTS  # Those of its key.
    is_background: bool = False
    client: str = ""  # The program that has sent it, by the start of its User-Agent.


@dataclass(eq=False)
class Upstream:
    """How to reach a worker, and how to speak to it."""

    name: str
    client: Client
    adapter: Adapter
    activity: Activity = field(default_factory=Activity)
    template_is_probed: bool = False
    _markers: Markers | None = None
    _probing: asyncio.Task[Broken | None] | None = None
    _looking: asyncio.Task[None] | None = None
    # For each silent request, its progress and its slot's count of tokens at the last look.
    _last_look: dict[OpenRequest, tuple[int, int]] = field(default_factory=dict)

    @property
    def template_may_change(self) -> bool:
        """Whether it is an attached server whose template is probed. It can be restarted with another at any time."""
        return self.adapter.renders_prompts and not isinstance(self.adapter, Program)

    async def count_tokens(self, request: Request, context: int) -> int | None:
        """Has an engine count a prompt's tokens. It gives None if it doesn't, and for images, which none counts."""
        if Ability.IMAGES in request.needs or request.attachments:
            return None
        with suppress(Broken, TimeoutError, UnsupportedRequest):
            body = await offload(request.size, self.adapter.to_engine_request, request)
            with self.activity.opened(OpenRequest()):
                async with asyncio.timeout(_COUNT_SECONDS):
                    return await EngineApi(self.client.ask).count_tokens(body, context)
        return None

    @contextmanager
    def own_routes(self) -> Iterator[EngineApi]:
        """Gives the engine's own routes to a request, whose failure it is if one fails. The watchdog sees each call."""
        watched = OpenRequest()

        async def ask(path: str, body: Json | None) -> Any:
            answer = await self.client.ask(path, body)
            self.activity.note_progress(watched)
            return answer

        try:
            with self.activity.opened(watched):
                yield EngineApi(ask)
        except Exhausted:
            raise out_of_descriptors() from None
        except Broken as broken:
            raise worker_failed(f"{self.name} {broken}.") from None

    async def infill_markers(self) -> Markers | None:
        if self._markers is None or self.template_may_change:
            with self.own_routes() as engine:
                self._markers = await engine.infill_markers()
        return self._markers

    def look_at_slots(self) -> None:
        """Asks in the background how far the slots have got, and counts each new token as its request's progress."""
        if self.activity.shows_slots and (self._looking is None or self._looking.done()):
            self._looking = asyncio.create_task(self._look())

    async def _look(self) -> None:
        try:
            written = await EngineApi(self.client.ask).written_tokens()
        except Declined:
            # The user's `args` have turned that route off.
            self.activity.shows_slots = False
            return
        except Broken:
            return
        look = {}
        for request in self.activity.open_requests:
            tokens = sum(written.values()) if request.slot is None else written.get(request.slot, 0)
            earlier_progress, earlier_tokens = self._last_look.get(request, (None, tokens))
            if request.may_write_silently and earlier_progress == request.progress and earlier_tokens != tokens:
                self.activity.note_progress(request)
            look[request] = (request.progress, tokens)
        self._last_look = look

    async def probe_template(self) -> None:
        """Fits the adapter to the worker's chat template. It raises Broken.

        Callers that overlap share one run of the probes, which goes on if one of them is cancelled.
        """
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._run_probes())
        failure = await asyncio.shield(self._probing)
        if failure:
            raise copy(failure)

    async def _run_probes(self) -> Broken | None:
        """Returns its failure instead of raising it, because nobody may be waiting for it any more."""
        try:
            refused = await EngineApi(self.client.ask).refused_shapes(self.adapter.model)
        except Declined:
            # The worker is too busy to say. The chat gets its own answer, and the next one asks again.
            return None
        except Broken as broken:
            return broken
        self.template_is_probed = True
        if refused != self.adapter.refused_shapes:
            self.adapter = replace(self.adapter, refused_shapes=refused)
            shapes = "; ".join(sorted(refused)) or "nothing"
            log.info("%s: for its chat template, Hostler rewrites %s", self.name, shapes)
        return None
