"""Follows another Hostler's feed. What it offers goes to the catalog, and how it is goes straight to the fleet."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from ..fleet import Fleet
from ..pairing.addresses import locate
from ..pairing.store import Host, PairingError, changing_pairings
from ..upstream.client import Client
from ..upstream.connection import Broken, Declined, Exhausted
from ..upstream.feed import REPORT_SECONDS, Offer, Report, read_feed
from ..variants import Server

log = logging.getLogger("hostler")

_SILENT_SECONDS = 3 * REPORT_SECONDS
_RETRY_SECONDS = 1


class Follower:
    """Stays connected to one feed for as long as it runs."""

    def __init__(
        self, server: Server, host: Host | None, fleet: Fleet, on_offer: Callable[[Offer], Awaitable[None]]
    ) -> None:
        """`host` is the pairing, if the server is a paired machine."""
        self._server = server
        self._host = host
        self._fleet = fleet
        self._on_offer = on_offer
        self._has_feed = host is not None
        self.has_news = asyncio.Event()  # It is set once the first try to follow the feed has had an outcome.
        self.problem: str | None = "has not answered yet"  # It completes "the machine ...".

    async def run(self) -> None:
        """Returns only if a server that was attached by hand has no feed, as an older Hostler has none."""
        while True:
            try:
                await self._follow()
            except Exhausted:
                pass
            except Declined as refusal:
                if self._host is None:
                    break
                is_revoked = refusal.status == HTTPStatus.UNAUTHORIZED
                self._lose("has revoked this pairing. Pair them again" if is_revoked else str(refusal))
            except Broken as broken:
                if not self._has_feed:
                    break
                self._lose(str(broken))
            await asyncio.sleep(_RETRY_SECONDS)
        self.has_news.set()

    async def _follow(self) -> None:
        server = self._server
        if self._host and server.pin:
            server.pin.address = await locate(self._host.addresses, self._host.port, self._host.fingerprint)
        client = Client(server.base_url, api_key=server.settings.api_key, pin=server.pin)
        async with aclosing(read_feed(client, urlsplit(server.base_url).path.removesuffix("/v1"))) as messages:
            while True:
                message = await _next_message(messages)
                if isinstance(message, Report):
                    self._fleet.heard_of_peer(server.name, message)
                else:
                    await self._take_offer(message)

    async def _take_offer(self, offer: Offer) -> None:
        self._has_feed = True
        await self._on_offer(offer)
        if self.problem:
            log.info("the machine %s is up", self._server.name)
            self.problem = None
        self.has_news.set()
        await self._remember_addresses(offer)

    def _lose(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("the machine %s %s", self._server.name, problem)
        self.problem = problem
        self.has_news.set()
        self._fleet.heard_of_peer(self._server.name, problem)

    async def _remember_addresses(self, offer: Offer) -> None:
        host = self._host
        if host is None or self._server.pin is None:
            return
        addresses = list(dict.fromkeys([self._server.pin.address, *offer.addresses]))
        if addresses != host.addresses:
            host.addresses = addresses
            with suppress(PairingError):
                await asyncio.to_thread(_store_addresses, host)


def _store_addresses(host: Host) -> None:
    with changing_pairings() as pairings:
        for stored in pairings.hosts:
            if stored.fingerprint == host.fingerprint:
                stored.addresses = host.addresses


async def _next_message(messages: AsyncIterator[Offer | Report]) -> Offer | Report:
    """Waits second by second, so that a time in which this machine was stopped counts as only one."""
    arrival = asyncio.ensure_future(anext(messages))
    try:
        for _ in range(_SILENT_SECONDS):
            await asyncio.wait([arrival], timeout=1)
            if arrival.done():
                return arrival.result()
        raise Broken("has gone silent")
    finally:
        arrival.cancel()
        await asyncio.wait([arrival])
