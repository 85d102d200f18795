"""Tells another Hostler how this one is. upstream/feed.py has the messages."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from starlette.types import Receive, Send

from hostler_backends.engines.engine import Engine

from ..catalog import Catalog
from ..config import Rights
from ..fleet import Fleet, State
from ..fleet.costs import eviction_seconds, load_seconds
from ..fleet.states import WorkerGroup
from ..inventory import Inventory
from ..relay import OpenMeters
from ..upstream.feed import REPORT_SECONDS, FarState, FarVariant, Offer, Report, encode_event
from ..variants import AnyVariant, Unservable, as_planned

_LEAST_GAP_SECONDS = 0.05  # Changes that come closer together go into one report.
_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Feeds:
    """Serves every open feed."""

    def __init__(self, inventory: Inventory, fleet: Fleet, meters: OpenMeters) -> None:
        self.addresses: tuple[str, ...] = ()  # Those that paired machines are told of.
        self._inventory = inventory
        self._fleet = fleet
        self._meters = meters
        self._is_closing = False

    def close(self) -> None:
        """Ends every feed at its next report."""
        self._is_closing = True
        self._fleet.changed.set()

    async def serve(self, peer: str, receive: Receive, send: Send, rights_now: Callable[[], Rights | None]) -> None:
        """Sends the feed to the Hostler that has this name in its Via header, until it leaves or loses its right."""
        await self._inventory.opened.wait()
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        leaving = asyncio.create_task(_wait_for_disconnect(receive))
        offered = None
        try:
            while not (leaving.done() or self._is_closing) and (rights := rights_now()):
                changes = self._fleet.changes
                catalog = self._inventory.catalog.for_key(rights)
                events = encode_event(self._report(catalog, peer, rights))
                if offered != (self._inventory.catalog, self.addresses, rights):
                    offered = (self._inventory.catalog, self.addresses, rights)
                    events += encode_event(Offer(_offered(catalog), self.addresses))
                await send({"type": "http.response.body", "body": events, "more_body": True})
                await asyncio.sleep(_LEAST_GAP_SECONDS)
                if changes == self._fleet.changes and not self._is_closing:
                    self._fleet.changed.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(REPORT_SECONDS - _LEAST_GAP_SECONDS):
                            await self._fleet.changed.wait()
        except asyncio.CancelledError:
            # Hostler is shutting down, and the stream's end says so.
            pass
        finally:
            leaving.cancel()
        await send({"type": "http.response.body", "body": b""})

    def _report(self, catalog: Catalog, peer: str, rights: Rights) -> Report:
        now = time.monotonic()
        workers = self._fleet.workers.values()
        neighbours = sum(1 for worker in workers for grant in worker.grants if grant.peer != peer and worker.pid)
        # Background work makes way, so it is left out of what a newcomer would have to wait for.
        waiters = [waiter for waiter in self._fleet.waiters if not waiter.ticket.background]
        queued = [waiter.group for waiter in waiters if waiter.ticket.peer != peer]
        states = {}
        for group in self._fleet.groups_of(catalog.variants):
            if not group.variant.is_on_hostler:
                states[group.variant.id] = self._state_of(group, peer, neighbours, queued.count(group), now)
        own = [meter for meter in self._meters if meter.sender.peer == peer and meter.sender.rights.name == rights.name]
        progress = {meter.sender.request_id: meter.progress() for meter in own}
        return Report(states, progress)

    def _state_of(self, group: WorkerGroup, peer: str, neighbours: int, queued: int, now: float) -> FarState:
        variant = group.variant
        serving = [worker for worker in group.workers if worker.state in (State.READY, State.CHECKING, State.FAILING)]
        starting = [worker for worker in group.workers if worker.state is State.STARTING]
        concurrency = serving[0].concurrency if serving else variant.concurrency
        memory_wait, reload = (0.0, 0.0) if serving or starting else eviction_seconds(self._fleet.snapshot, group, now)
        load = load_seconds(group) - (now - starting[0].started_at if starting else 0)
        grants = [grant for worker in serving for grant in worker.grants if grant.peer != peer]
        grants = [grant for grant in grants if not grant.may_be_paused(now)]
        return FarState(
            slots=concurrency and concurrency * (variant.settings.replicas if variant.managed else 1),
            is_loaded=bool(serving),
            is_loading=bool(starting),
            is_backing_off=now < group.backoff_until,
            remaining_seconds=tuple(abs(grant.expected_end - now) for grant in grants),
            queued=queued,
            neighbours=neighbours if variant.managed else len(grants),
            memory_wait_seconds=max(memory_wait, group.backoff_until - now),
            load_seconds=max(load, 0),
            reload_seconds=reload,
            prefill=group.speed.prefill,
            decode=group.speed.decode,
            slowdown=group.speed.slowdown,
            reply_tokens=group.speed.reply_tokens,
        )


def _offered(catalog: Catalog) -> tuple[FarVariant, ...]:
    """Lists all variants but those on other Hostlers, since a request is forwarded only once."""
    models = [model for model in catalog.models.values() if model.is_listed]
    return tuple(_described(model.name, each) for model in models for each in model.variants if not each.is_on_hostler)


def _described(name: str, variant: AnyVariant) -> FarVariant:
    planned = as_planned(variant)
    return FarVariant(
        id=variant.id,
        # A name that comes from a file's may hold bytes which are not text.
        model=name.encode(errors="replace").decode(),
        format=variant.format,
        selectors=variant.selectors if variant.info else (variant.format,),
        quantization=variant.quantization,
        engine=planned.adapter.name if planned and isinstance(planned.adapter, Engine) else None,
        context=planned.context if planned else None,
        abilities=frozenset(ability.name for ability in planned.adapter.abilities) if planned else frozenset(),
        problem=variant.problem.encode(errors="replace").decode() if isinstance(variant, Unservable) else None,
    )


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
