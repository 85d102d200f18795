"""Keeps track of what the other machines have: it polls each server's model list, or follows its feed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from urllib.parse import urlsplit

from hostler_backends.engines import listing_interrupts

from ..config import ServerSettings
from ..fleet import Fleet, Worker
from ..pairing.store import Host
from ..upstream.client import Client
from ..upstream.connection import Broken
from ..upstream.feed import Offer
from ..upstream.listing import LIST_SECONDS, Listing, fetch_listing
from ..variants import LOCAL, Machine, Pin, Server
from .jobs import Jobs
from .peers import Follower

log = logging.getLogger("hostler")

REFRESH_SECONDS = 1  # How long a launch, a reload or a request for a missing name waits for slow servers.
_RETRY_SECONDS = 2  # How often a server that is down is asked for its list.
_OFFER_SECONDS = 0.1  # A Hostler's feed tells of a new model this soon after it has found it.


class Servers:
    """The attached servers and the paired machines. `on_change` builds a new catalog from their listings."""

    def __init__(self, fleet: Fleet, on_change: Callable[[], Awaitable[None]]) -> None:
        self.settings: dict[str, ServerSettings] = {}
        self.listings: dict[str, Listing] = {}
        self._hosts: dict[str, Host] = {}
        self._followers: dict[str, Follower] = {}
        self._fleet = fleet
        self._on_change = on_change
        self._jobs = Jobs()

    def problem_of(self, name: str) -> str | None:
        """Returns what is wrong with a server, in words that complete "the server ..."."""
        follower = self._followers.get(name)
        return follower.problem if follower and self._is_fed(name) else self.listings[name].problem

    def absences(self) -> list[str]:
        """Says which paired machines have not told of their models since Hostler started, and why."""
        unheard = [name for name in self._hosts if self.listings[name].offered is None]
        return [f"It may be on the machine {name}, which {self.problem_of(name)}." for name in unheard]

    def machines(self) -> list[Machine]:
        """Lists this machine and the others."""
        machines = [Machine(LOCAL, "local", address=None, problem=None)]
        for name, listing in self.listings.items():
            kind, address = ("paired", listing.pin.address) if listing.pin else ("attached", listing.base_url)
            machines.append(Machine(name, kind, address, self.problem_of(name)))
        return machines

    async def prepare(self, attached: Mapping[str, ServerSettings], hosts: Sequence[Host]) -> Callable[[], None] | None:
        """Lists the servers that are new or have changed, so that their models don't vanish for a moment.

        It returns a function that switches over to them, or None if nothing differs.
        """
        paired = {host.name: host for host in hosts if host.name not in attached}
        settings = {**attached, **{name: _settings_of(host) for name, host in paired.items()}}
        if settings == self.settings:
            return None
        changed = [name for name, server in settings.items() if self.settings.get(name) != server]
        first = await asyncio.gather(*(_first_listing(settings[name], paired.get(name)) for name in changed))

        def switch() -> None:
            for name in {*changed, *(self.settings.keys() - settings.keys())}:
                self._jobs.cancel(("watch", name))
                self._jobs.cancel(("list", name))
                self._followers.pop(name, None)
            listings = self.listings | dict(zip(changed, first, strict=True))
            self.listings = {name: listings[name] for name in settings}
            self.settings = settings
            self._hosts = paired
            for name in changed:
                _log_listing(name, self.listings[name])
                self._jobs.start(("watch", name), self._watch(name, self._follower_of(name)))

        return switch

    async def wait_for_feeds(self) -> None:
        """Waits a moment for the first word from each other Hostler."""
        with suppress(TimeoutError):
            async with asyncio.timeout(REFRESH_SECONDS):
                for follower in list(self._followers.values()):
                    await follower.has_news.wait()

    async def refresh(self) -> None:
        """Asks every server for its list now, and waits a moment for the answers."""
        lists = [self._jobs.start(("list", name), self._list(name)) for name in self.listings]
        if lists:
            await asyncio.wait(lists, timeout=REFRESH_SECONDS)

    def ask_peers_to_rescan(self) -> None:
        for name in filter(self._is_fed, self.listings):
            self._jobs.start(("list", name), self._list(name))

    async def close(self) -> None:
        await self._jobs.close()

    async def _watch(self, name: str, follower: Follower | None) -> None:
        interval = self.settings[name].refresh
        while True:
            if follower:
                await follower.run()
                # It has no feed, or none for this key, so its model list must do.
                if self._is_fed(name):
                    self.listings[name] = replace(self.listings[name], offered=None)
                    await self._on_change()
            await asyncio.sleep(min(interval, _RETRY_SECONDS) if self.listings[name].problem else interval)
            await self._jobs.start(("list", name), self._list(name))
            follower = self._follower_of(name)

    def _follower_of(self, name: str) -> Follower | None:
        """Makes a new follower for a server, if it is a Hostler."""

        async def take_offer(offer: Offer) -> None:
            listing = replace(self.listings[name], offered=offer.variants, problem=None)
            if listing != self.listings[name]:
                self.listings[name] = listing
                await self._on_change()

        if not self.listings[name].is_hostler:
            return None
        self._followers[name] = Follower(self._server(name), self._hosts.get(name), self._fleet, take_offer)
        return self._followers[name]

    def _is_fed(self, name: str) -> bool:
        """Says whether a server is known by its feed, and not by its model list."""
        listing = self.listings[name]
        return listing.pin is not None or listing.offered is not None

    def _server(self, name: str) -> Server:
        listing = self.listings[name]
        return Server(name, self.settings[name], listing.base_url, listing.pin)

    async def _list(self, name: str) -> None:
        """Asks one server for its model list, and builds a new catalog if that has changed."""
        if self._is_fed(name):
            await self._have_rescanned(name)
            return
        server = self.settings[name]
        last = self.listings[name]
        was_up = last.problem is None
        if was_up and self._is_busy(name) and any(listing_interrupts(each.owned_by) for each in last.models.values()):
            return
        listing = await fetch_listing(server.url, server.api_key, last)
        if listing.problem and was_up and self._is_busy(name):
            # Some servers can't list while they read a prompt, so a busy one is not taken for down.
            self._fleet.server_did_not_list(self._workers_on(name), server.refresh + 2 * LIST_SECONDS)
        elif listing != last and not self._is_fed(name):
            _log_listing(name, listing)
            self.listings[name] = listing
            await self._on_change()

    async def _have_rescanned(self, name: str) -> None:
        """Has another Hostler search its disk, as it does for its model list. Its feed then tells what is new."""
        await self._followers[name].has_news.wait()
        if self.problem_of(name):
            return
        server = self._server(name)
        client = Client(server.base_url, api_key=server.settings.api_key, pin=server.pin)
        with suppress(Broken, TimeoutError):
            async with asyncio.timeout(LIST_SECONDS):
                with closing(await client.get(f"{urlsplit(server.base_url).path}/models")):
                    await asyncio.sleep(_OFFER_SECONDS)

    def _is_busy(self, server: str) -> bool:
        return any(worker.in_flight for worker in self._workers_on(server))

    def _workers_on(self, server: str) -> list[Worker]:
        return [worker for worker in self._fleet.workers.values() if worker.variant.settings.server == server]


def _settings_of(host: Host) -> ServerSettings:
    # The address is left out, because a new one must not make it another server.
    return ServerSettings(url=f"https://{host.name}:{host.port}/v1", api_key=host.key)


async def _first_listing(server: ServerSettings, host: Host | None) -> Listing:
    if host:
        return Listing(server.url, pin=Pin(host.fingerprint, host.addresses[0]))
    return await fetch_listing(server.url, server.api_key, Listing(server.url), REFRESH_SECONDS)


def _log_listing(name: str, listing: Listing) -> None:
    if listing.pin:
        return
    if listing.problem:
        log.warning("the server %s %s", name, listing.problem)
    else:
        log.info("the server %s lists %d model(s)", name, len(listing.models))
