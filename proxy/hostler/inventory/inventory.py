"""Watches the servers and the downloads, and hands each new catalog to the fleet."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress

from hostler_backends.models.source import Repo

from ..catalog import Catalog, Choice
from ..config import Settings
from ..errors import HostlerError
from ..fleet import Fleet
from ..upstream.listing import Listing, fetch_listing
from .assembly import Assembly
from .downloads import download, missing_repo, missing_repos

log = logging.getLogger("hostler")

_LOOK_SECONDS = 1  # how long a launch, or a request for a missing name, waits for slow servers
_LOOK_SPACING = 0.25  # so that requests for missing names can't become a flood of probes


class Inventory:
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        self.catalog = Catalog()
        self.listings = {name: Listing(server.url) for name, server in settings.servers.items()}
        self._settings, self._fleet = settings, fleet
        self._download_failures: dict[Repo, str] = {}
        self._jobs: dict[object, asyncio.Task[None]] = {}
        self._assembling, self._downloading = asyncio.Lock(), asyncio.Lock()
        self._next_look = 0.0

    async def start(self) -> None:
        await self._look()
        for variant in self.catalog.variants:
            if variant.problem and not variant.server and not missing_repo(variant):
                log.warning("%s: %s", variant.settings.place or variant.model, variant.problem)
        for name in self.listings:
            self._job(("watch", name), self._watch(name))
        for repo in missing_repos(self.catalog):
            self._job(repo, self._download(repo))

    async def close(self) -> None:
        jobs = list(self._jobs.values())
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)

    async def choose(self, name: str) -> Choice:
        """Looks again before it says no: a server may have come up, or a file been put in place."""
        with suppress(HostlerError):
            choice = self.catalog.choose(name)
            if any(not variant.problem for variant in choice.variants):
                return choice
        await asyncio.shield(self._job("look", self._look()))
        choice = self.catalog.choose(name)
        if all(variant.problem for variant in choice.variants):
            downloads = [
                self._job(repo, self._download(repo)) for repo in filter(None, map(missing_repo, choice.variants))
            ]
            if downloads:
                await asyncio.wait(downloads)
        return self.catalog.choose(name)

    def _job(self, key: object, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Runs the work in the background, unless the same work is under way."""
        if key in self._jobs and not self._jobs[key].done():
            work.close()
        else:
            self._jobs[key] = asyncio.create_task(work)
        return self._jobs[key]

    async def _look(self) -> None:
        loop = asyncio.get_running_loop()
        await asyncio.sleep(self._next_look - loop.time())
        if lists := [self._job(("list", name), self._list(name)) for name in self.listings]:
            await asyncio.wait(lists, timeout=_LOOK_SECONDS)
        await self._assemble()
        self._next_look = loop.time() + _LOOK_SPACING

    async def _watch(self, name: str) -> None:
        refresh = self._settings.servers[name].refresh
        while True:
            await asyncio.sleep(min(refresh, 2) if self.listings[name].problem else refresh)
            await self._job(("list", name), self._list(name))

    async def _list(self, name: str) -> None:
        server, last = self._settings.servers[name], self.listings[name]
        # A busy server is judged by its requests. Asking llama_cpp.server for its list would end its live stream.
        if last.problem is None and self._busy(name):
            return
        listing = await fetch_listing(server.url, server.api_key, last)
        if listing == last or (listing.problem and last.problem is None and self._busy(name)):
            return
        if listing.problem:
            log.warning("the server %s %s", name, listing.problem)
        else:
            log.info("the server %s lists %d model(s)", name, len(listing.models))
        self.listings[name] = listing
        await self._assemble()

    def _busy(self, server: str) -> bool:
        return any(
            worker.in_flight and worker.variant.settings.server == server for worker in self._fleet.workers.values()
        )

    async def _download(self, repo: Repo) -> None:
        async with self._downloading:
            log.info("downloading %s", repo)
            self._download_failures.pop(repo, None)
            if failure := await download(repo):
                log.warning("%s", failure)
                self._download_failures[repo] = failure
        await self._assemble()

    async def _assemble(self) -> None:
        async with self._assembling:
            assembly = Assembly(self._settings, dict(self.listings), dict(self._download_failures))
            self.catalog = await asyncio.to_thread(assembly.catalog)
            self._fleet.sync(self.catalog.variants)
