"""The inventory, which builds a new catalog whenever something may have changed, and hands it to the fleet."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from hostler_backends.models.source import Repo

from .. import descriptors
from ..budget import Budget
from ..catalog import Catalog, Selection
from ..config import Settings
from ..errors import HostlerError
from ..fleet import Fleet
from ..pairing.store import Host
from ..variants import AnyVariant, environment, unmeasured_engines
from .assembly import Assembly
from .downloads import download, missing_repo, missing_repos
from .jobs import Jobs
from .servers import Servers

log = logging.getLogger("hostler")

_REFRESH_SPACING = 0.25  # Requests for missing names must not become a flood of model lists and searches of the disk.
_RETRY_SECONDS = 2  # How often Hostler looks whether it has descriptors again.


class Inventory:
    """Keeps the current catalog, downloads repos, and asks the engines about models."""

    def __init__(self, settings: Settings, budget: Budget, fleet: Fleet) -> None:
        self.catalog = Catalog()
        self.servers = Servers(fleet, self._assemble)
        self.opened = asyncio.Event()  # It is set once there is a first catalog.
        self._settings = settings
        self._budget = budget
        self._fleet = fleet
        self._download_failures: dict[Repo, str] = {}
        self._hosts: Sequence[Host] = ()
        self._jobs = Jobs()
        self._adopting = asyncio.Lock()
        self._assembling = asyncio.Lock()
        self._downloading = asyncio.Lock()
        self._next_refresh_at = 0.0
        self._logged_notices: set[tuple[str, str]] = set()

    async def start(self) -> None:
        await self._adopt_servers()
        await self.servers.wait_for_feeds()
        await self._jobs.start("refresh", self._assemble())
        self.opened.set()
        self._start_jobs()

    async def adopt(self, settings: Settings, budget: Budget) -> None:
        """Takes the settings of a reload."""
        await self.opened.wait()
        await self._adopt_servers(settings, budget)
        await self._assemble()
        self._start_jobs()

    async def follow(self, hosts: Sequence[Host]) -> None:
        """Takes the paired machines whose models are to be served here."""
        self._hosts = hosts
        if self.opened.is_set() and await self._adopt_servers():
            await self._assemble()

    async def _adopt_servers(self, settings: Settings | None = None, budget: Budget | None = None) -> bool:
        """Switches to the current servers, and to any new settings at once. It says whether the servers differ."""
        async with self._adopting:
            switch = await self.servers.prepare((settings or self._settings).servers, self._hosts)
            async with self._assembling:
                self._settings = settings or self._settings
                self._budget = budget or self._budget
                if switch:
                    switch()
        return switch is not None

    async def close(self) -> None:
        await self.servers.close()
        await self._jobs.close()

    async def rescan(self, asks_peers: bool = False) -> Catalog:
        """Searches the disk again. That is done only when someone asks, so that an idle Hostler does nothing."""
        await self.opened.wait()
        if asks_peers:
            self.servers.ask_peers_to_rescan()
        await asyncio.shield(self._jobs.start("rescan", self._assemble()))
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
        await asyncio.shield(self._jobs.start("refresh", self._refresh()))
        try:
            selection = self.catalog.select(name)
        except HostlerError as error:
            raise replace(error, message=" ".join([error.message, *self.servers.absences()])) from None
        repos = missing_repos(selection.variants)
        if repos and not selection.servable:
            await asyncio.wait([self._jobs.start(repo, self._download(repo)) for repo in repos])
        return self.catalog.select(name)

    def _start_jobs(self) -> None:
        """Starts the polls and the downloads that the settings call for, and warns of what they name in vain."""
        for variant in self.catalog.unservable:
            if variant.settings.place and not variant.settings.server and not missing_repo(variant):
                log.warning("%s: %s", variant.settings.place, variant.problem)
        for repo in missing_repos(self.catalog.variants):
            self._jobs.start(repo, self._download(repo))

    async def _refresh(self) -> None:
        """Asks every server for its list, and searches the disk."""
        loop = asyncio.get_running_loop()
        await asyncio.sleep(self._next_refresh_at - loop.time())
        await self.servers.refresh()
        await self._assemble()
        self._next_refresh_at = loop.time() + _REFRESH_SPACING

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
        await asyncio.wait([self._jobs.start(("measure", each.key), _dry_run(each)) for each in variants])

    async def _assemble(self) -> None:
        async with self._assembling:
            running = [worker.variant for worker in self._fleet.workers.values() if worker.variant.managed]
            # The thread gets copies of whatever the event loop may change meanwhile.
            listings = dict(self.servers.listings)
            settings = replace(self._settings, servers=self.servers.settings)
            assembly = Assembly(settings, self._budget, listings, dict(self._download_failures), running)
            catalog = await asyncio.to_thread(assembly.catalog)
            # The fleet starts these at once, and would restart them if a measurement then changed their contexts.
            staying = [each for each in catalog.variants if each.settings.preload or each.settings.pinned]
            if unmeasured := _unmeasured(staying):
                await self._measure(unmeasured)
                catalog = await asyncio.to_thread(assembly.catalog)
            if descriptors.are_exhausted() and self.opened.is_set():
                # Files that can't be opened now would pass for missing, and their workers would be stopped.
                self._jobs.start("reassemble", self._assemble_with_descriptors())
                return
            self.catalog = catalog
            self._fleet.configure(assembly.settings, assembly.budget.bytes)
            self._fleet.sync(self.catalog.variants)
        self._log_new_notices()
        self._jobs.start("survey", self._survey())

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
