"""Takes a call to a worker and brings its reply back, trying again for as long as the retry policy allows."""

import dataclasses

from msgspec.structs import replace

from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.request import AUDIO, GENERATING, Json, Request

from ..background import Background, Paused
from ..caches import Conversations
from ..catalog import Selection
from ..errors import HostlerError, not_allowed, not_an_admin
from ..fleet import Fleet, Ticket
from ..inventory import Inventory
from ..offload import offload
from ..records import PAUSED
from ..upstream.upstream import Sender
from .attempt import Attempt, Sink
from .blame import run_and_assign_blame
from .calls import Call, Count, Load
from .copy import Copy
from .count import count_tokens
from .documents import Documents
from .generation import Generation
from .meter import Meter
from .old_turns import without_old_turns
from .retry import FIRST_TRY, next_try, variants_to_try


class Relay:
    def __init__(self, inventory: Inventory, fleet: Fleet) -> None:
        self._inventory = inventory
        self._fleet = fleet
        self._conversations = Conversations()

    async def run(self, call: Call, sender: Sender, sink: Sink, meter: Meter) -> None:
        """Answers one call into the sink, or raises the error for the client."""
        if isinstance(call, Load):
            await self._load(call, sender, meter)
            await sink.finish(None)
        elif isinstance(call, Count):
            await sink.finish({"prompt_tokens": await self._count(call.request, sender, meter)})
        else:
            if call.images_optional:
                call = text_only_fallback(call, await self.select(call.model, sender, meter))
            await sink.finish(await self._answer(call, sender, sink, meter))

    async def _answer(self, request: Request, sender: Sender, sink: Sink, meter: Meter) -> Json | None:
        """Writes the reply to the sink, and returns its usage."""
        background = self._background_of(sender)
        while True:
            attempt: Attempt
            if request.kind in GENERATING:
                attempt = Generation(request, sender, sink, meter, self._conversations, background)
            elif request.kind in AUDIO:
                attempt = Copy(request, sender, sink, meter, background)
            else:
                attempt = Documents(request, sender, sink, meter, background)
            try:
                await self._try_until_done(request.model, attempt, sender, meter)
                return attempt.usage
            except HostlerError as error:
                may_shorten = request.truncates and error.code == "context_length_exceeded" and not attempt.committed
                shorter = await offload(request.size, without_old_turns, request, error) if may_shorten else None
                if shorter is None:
                    raise
            meter.dropped_messages += len(request.messages) - len(shorter.messages)
            request = shorter

    async def _try_until_done(self, name: str, attempt: Attempt, sender: Sender, meter: Meter) -> None:
        state = FIRST_TRY
        while True:
            # The name is looked up for each try, because the catalog may have changed.
            selection = await self.select(name, sender, meter)
            variants = variants_to_try(state, await attempt.candidates(selection))
            ticket = await attempt.ticket(variants, state)
            if not sender.rights.is_admin:
                ticket = replace(ticket, sets_keep_alive=False)
            meter.waiting_for = self._fleet.groups_of(variants)
            worker = None
            try:
                async with self._fleet.lease(ticket) as grant:
                    worker = grant.worker
                    meter.begin_try(grant, resumes=attempt.resumes)
                    await run_and_assign_blame(attempt, worker, state)
                return
            except Paused:
                meter.end_try(PAUSED)
                state = dataclasses.replace(state, was_paused=True)
            except HostlerError as error:
                if attempt.is_whole:
                    return
                meter.end_try(error.code)
                state = next_try(state, attempt.failure(error, worker))

    async def _load(self, load: Load, sender: Sender, meter: Meter) -> None:
        selection = await self.select(load.model, sender, meter)
        is_admin = sender.rights.is_admin
        if load.keep_alive != 0:
            variants = selection.able_to(frozenset())
            meter.waiting_for = self._fleet.groups_of(variants)
            background = self._background_of(sender)
            ticket = Ticket(
                meter.arrived, variants, keep_alive=load.keep_alive, background=background, sets_keep_alive=is_admin
            )
            await self._fleet.load(ticket)
        elif is_admin:
            await self._fleet.unload(selection.variants)
        else:
            raise not_an_admin(sender.rights.name)

    def _background_of(self, sender: Sender) -> Background | None:
        return Background(self._fleet.background_wait) if sender.is_background else None

    async def _count(self, request: Request, sender: Sender, meter: Meter) -> int:
        selection = await self.select(request.model, sender, meter)
        # Counts come in bursts, and would push the real requests out of the list.
        meter.is_listed = False
        return await count_tokens(text_only_fallback(request, selection), self._fleet.running(selection.variants))

    async def select(self, name: str, sender: Sender, meter: Meter) -> Selection:
        rights = sender.rights
        try:
            selection = await self._inventory.select(name)
        except HostlerError as error:
            if rights.models is not None and error.code == "model_not_found":
                # This raises in words that suggest only the key's own models.
                self._inventory.catalog.for_key(rights).select(name)
                raise _not_for_key(rights.name, name) from None
            raise
        if not rights.allows(selection.model.name, *selection.model.aliases):
            raise _not_for_key(rights.name, name)
        meter.model = selection.model.name
        return selection.for_peer(sender.variant_id) if sender.peer else selection


def _not_for_key(key_name: str, asked_name: str) -> HostlerError:
    """Refuses a model by the name that was asked for, since its other names are hidden from the key."""
    fix = "Use one that GET /v1/models lists, or add it to the key's `models` in `api_keys`."
    return not_allowed(f"The key {key_name} may not use {asked_name}. {fix}")


def text_only_fallback(request: Request, selection: Selection) -> Request:
    """Lets a model that can't see answer a request whose only images are in tools' results.

    An agent would otherwise lose its model for good as soon as a tool returned a screenshot. The history normaliser
    puts a notice in the place of each image.
    """
    if request.images_optional and not selection.can(request.needs):
        return replace(request, needs=request.needs - {Ability.IMAGES})
    return request
