"""The inventory, which builds a new catalog whenever something may have changed, and hands it to the fleet."""

import asyncio
import logging
from collections.abc import Coroutine, Iterable
from contextlib import suppress

from hostler_backends.engines import listing_interrupts
from hostler_backends.models.source import Repo

from .. import descriptors
from ..budget import Budget
from ..catalog import Catalog, Selection
from ..config import ServerSettings, Settings
from ..errors import HostlerError
from ..fleet import Fleet, Worker
from ..upstream.listing import LIST_SECONDS, Listing, fetch_listing
from ..variants import AnyVariant, environment, unmeasured_engines
from .assembly import Assembly
from .downloads import download, missing_repo, missing_repos

log = logging.getLogger("hostler")

_REFRESH_SECONDS = 1  # How long a launch, a reload or a request for a missing name waits for slow servers.
_REFRESH_SPACING = 0.25  # Requests for missing names must not become a flood of model lists and searches of the disk.
_RETRY_SECONDS = 2  # How often a server that is down is asked for its list.


class Inventory:
    """Keeps the current catalog, polls the attached servers, downloads repos, and asks the engines about models."""

    def __init__(self, settings: Settings, budget: Budget, fleet: Fleet) -> None:
        self.catalog = Catalog()
        self.listings = {name: Listing(server.url) for name, server in settings.servers.items()}
        self.opened = asyncio.Event()  # It is set once there is a first catalog.
        self._settings = settings
        self._budget = budget
        self._fleet = fleet
        self._download_failures: dict[Repo, str] = {}
        self._jobs: dict[object, asyncio.Task[None]] = {}
        self._assembling = asyncio.Lock()
        self._downloading = asyncio.Lock()
        self._next_refresh_at = 0.0
        self._logged_notices: set[tuple[str, str]] = set()

    async def start(self) -> None:
        await self._job("refresh", self._refresh())
        self.opened.set()
        self._start_jobs()

    async def adopt(self, settings: Settings, budget: Budget) -> None:
        """Takes the settings of a reload."""
        await self.opened.wait()
        old_servers = self._settings.servers
        changed = {name: server for name, server in settings.servers.items() if old_servers.get(name) != server}
        removed = old_servers.keys() - settings.servers.keys()
        # A changed server is listed first, so that its models don't vanish for a moment.
        first_listings = await asyncio.gather(*(_first_listing(server) for server in changed.values()))
        listings = dict(zip(changed, first_listings, strict=True))
        async with self._assembling:
            for name in removed | changed.keys():
                self._cancel_job(("poll", name))
                self._cancel_job(("list", name))
            self._settings = settings
            self._budget = budget
            self.listings = {name: listings.get(name) or self.listings[name] for name in settings.servers}
        await self._assemble()
        self._start_jobs()

    async def close(self) -> None:
        jobs = list(self._jobs.values())
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)

    async def rescan(self) -> Catalog:
        """Searches the disk again. That is done only when someone asks, so that an idle Hostler does nothing."""
        await self.opened.wait()
        await asyncio.shield(self._job("rescan", self._assemble()))
        return self.catalog

    async def select(self, name: str) -> Selection:
        """Returns what a name means, once its engines have said what it needs."""
        with suppress(HostlerError):
            selection = self.catalog.select(name)
            if selection.servable and not _unmeasured(selection.variants):
                return selection
        selection = await self._find(name)
        if unmeasured := _unmeasured(selection.variants):
            await self._measure(unmeasured)
            await self._assemble()
        return self.catalog.select(name)

    async def _find(self, name: str) -> Selection:
        """Returns what a name means. Before it says that nothing can serve it, it looks again and downloads."""
        with suppress(HostlerError):
            selection = self.catalog.select(name)
            if selection.servable:
                return selection
        # A server may have come up, or a file been put in place.
        await asyncio.shield(self._job("refresh", self._refresh()))
        selection = self.catalog.select(name)
        repos = missing_repos(selection.variants)
        if repos and not selection.servable:
            await asyncio.wait([self._job(repo, self._download(repo)) for repo in repos])
        return self.catalog.select(name)

    def _start_jobs(self) -> None:
        """Starts the polls and the downloads that the settings call for, and warns of what they name in vain."""
        for variant in self.catalog.unservable:
            if variant.settings.place and not variant.settings.server and not missing_repo(variant):
                log.warning("%s: %s", variant.settings.place, variant.problem)
        for name in self.listings:
            self._job(("poll", name), self._poll(name))
        for repo in missing_repos(self.catalog.variants):
            self._job(repo, self._download(repo))

    def _job(self, key: object, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Runs work in the background and returns its task, or that of the same work if it is under way."""
        if key in self._jobs and not self._jobs[key].done():
            work.close()
        else:
            self._jobs[key] = asyncio.create_task(work)
        return self._jobs[key]

    def _cancel_job(self, key: object) -> None:
        if key in self._jobs:
            self._jobs.pop(key).cancel()

    async def _refresh(self) -> None:
        """Asks every server for its list, and searches the disk."""
        loop = asyncio.get_running_loop()
        await asyncio.sleep(self._next_refresh_at - loop.time())
        lists = [self._job(("list", name), self._list(name)) for name in self.listings]
        if lists:
            await asyncio.wait(lists, timeout=_REFRESH_SECONDS)
        await self._assemble()
        self._next_refresh_at = loop.time() + _REFRESH_SPACING

    async def _poll(self, name: str) -> None:
        interval = self._settings.servers[name].refresh
        while True:
            is_down = self.listings[name].problem is not None
            await asyncio.sleep(min(interval, _RETRY_SECONDS) if is_down else interval)
            await self._job(("list", name), self._list(name))

    async def _list(self, name: str) -> None:
        """Asks one server for its model list, and builds a new catalog if that has changed."""
        server = self._settings.servers[name]
        last = self.listings[name]
        was_up = last.problem is None
        if was_up and self._is_busy(name) and any(listing_interrupts(each.owned_by) for each in last.models.values()):
            return
        listing = await fetch_listing(server.url, server.api_key, last)
        if listing.problem and was_up and self._is_busy(name):
            # Some servers can't list while they read a prompt, so a busy one is not taken for down.
            self._fleet.server_did_not_list(self._workers_on(name), server.refresh + 2 * LIST_SECONDS)
            return
        if listing == last:
            return
        if listing.problem:
            log.warning("the server %s %s", name, listing.problem)
        else:
            log.info("the server %s lists %d model(s)", name, len(listing.models))
        self.listings[name] = listing
        await self._assemble()

    def _is_busy(self, server: str) -> bool:
        return any(worker.in_flight for worker in self._workers_on(server))

    def _workers_on(self, server: str) -> list[Worker]:
        return [worker for worker in self._fleet.workers.values() if worker.variant.settings.server == server]

    async def _download(self, repo: Repo) -> None:
        async with self._downloading:
            log.info("downloading %s", repo)
            self._download_failures.pop(repo, None)
            failure = await download(repo, self._settings)
            if failure:
                log.warning("%s", failure)
                self._download_failures[repo] = failure
        await self._assemble()

    async def _survey(self) -> None:
        """Asks the engines about each model that is new to them, one at a time, so that the model lists come true."""
        asked = set()
        while waiting := [each for each in _unmeasured(self.catalog.variants) if each.key not in asked]:
            # A file that is still being written would never stay measured, so each is tried once.
            asked.add(waiting[0].key)
            await self._measure(waiting[:1])
            await self._assemble()

    async def _measure(self, variants: Iterable[AnyVariant]) -> None:
        """Waits for a dry run of each variant. They are jobs, so that one client's hanging up doesn't stop them."""
        await asyncio.wait([self._job(("measure", each.key), _dry_run(each)) for each in variants])

    async def _assemble(self) -> None:
        async with self._assembling:
            running = [worker.variant for worker in self._fleet.workers.values() if worker.variant.managed]
            # The thread gets copies of whatever the event loop may change meanwhile.
            listings = dict(self.listings)
            assembly = Assembly(self._settings, self._budget, listings, dict(self._download_failures), running)
            catalog = await asyncio.to_thread(assembly.catalog)
            # The fleet starts these at once, and would restart them if a measurement then changed their contexts.
            staying = [each for each in catalog.variants if each.settings.preload or each.settings.pinned]
            if unmeasured := _unmeasured(staying):
                await self._measure(unmeasured)
                catalog = await asyncio.to_thread(assembly.catalog)
            if descriptors.are_exhausted() and self.opened.is_set():
                # Files that can't be opened now would pass for missing, and their workers would be stopped.
                self._job("reassemble", self._assemble_with_descriptors())
                return
            self.catalog = catalog
            self._fleet.configure(assembly.settings, assembly.budget.bytes)
            self._fleet.sync(self.catalog.variants)
        self._log_new_notices()
        self._job("survey", self._survey())

    async def _assemble_with_descriptors(self) -> None:
        while descriptors.are_exhausted():
            await asyncio.sleep(_RETRY_SECONDS)
        await self._assemble()

    def _log_new_notices(self) -> None:
        notices = {(variant.label, notice) for variant in self.catalog.variants for notice in variant.notices}
        for label, notice in sorted(notices - self._logged_notices):
            log.warning("%s: %s", label, notice)
        self._logged_notices = notices


def _unmeasured(variants: Iterable[AnyVariant]) -> list[AnyVariant]:
    return [variant for variant in variants if unmeasured_engines(variant)]


async def _dry_run(variant: AnyVariant) -> None:
    for engine in unmeasured_engines(variant):
        measurement = await engine.measure(engine.info.path, environment(variant.settings))
        if measurement.refusal:
            log.warning("%s: %s", variant.label, engine.explain_refusal(measurement.refusal))


async def _first_listing(server: ServerSettings) -> Listing:
    return await fetch_listing(server.url, server.api_key, Listing(server.url), _REFRESH_SECONDS)
