"""`hostler doctor`: checks the config, the engines, the port, the models, other machines, memory and the service."""

import asyncio
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hostler_backends.engines import ENGINES
from hostler_backends.engines.mlx_vlm import MlxVlm

from ..budget import Budget
from ..catalog import Catalog
from ..config import ConfigError, ServerSettings, Settings, config_file, load_settings
from ..inventory.assembly import Assembly
from ..inventory.downloads import missing_repo
from ..pairing.addresses import locate
from ..pairing.store import Host, PairingError, read_pairings
from ..service.manager import Manager
from ..service.managers import MANAGERS, NATIVE
from ..service.privacy import privacy_warnings
from ..upstream.connection import Broken
from ..upstream.listing import Listing, fetch_listing
from ..web.listen import check_exposure, listen
from . import CommandError
from .remote import Remote
from .tables import console, short_path, table

OK = "ok"
WARN = "warning"
FAIL = "PROBLEM"

_SERVER_TIMEOUT_SECONDS = 5


class Finding(NamedTuple):
    """One row of the report. Unless its level is OK, its message also gives the fix."""

    level: str
    topic: str
    message: str


def run(arguments: Namespace) -> int:
    """Prints every finding, and returns 1 if any is a failure."""
    settings, config_finding = _load_config(arguments.config)
    budget = Budget.of(settings.memory)
    catalog = Assembly(settings, budget).catalog()
    findings = [
        config_finding,
        *_check_engines(settings, budget),
        _check_port(settings),
        *_check_folders(settings),
        *_check_models(settings, catalog),
        *asyncio.run(_check_servers(settings)),
        *asyncio.run(_check_pairings()),
        _check_budget(budget),
        *_check_services(),
        *_check_privacy(settings, catalog),
    ]
    console().print(table(("", "CHECK", "FINDING"), findings))
    failed = any(finding.level == FAIL for finding in findings)
    return 1 if failed else 0


def _load_config(file: Path | None) -> tuple[Settings, Finding]:
    """Loads the config. If it is broken, the defaults are returned so that the other checks can still run."""
    try:
        settings = load_settings(file)
        check_exposure(settings)
    except ConfigError as error:
        return Settings(), Finding(FAIL, "config", f"{error} The checks below use the defaults.")
    if settings.file:
        return settings, Finding(OK, "config", short_path(settings.file))
    return settings, Finding(OK, "config", f"none at {short_path(config_file(None))}")


def _check_engines(settings: Settings, budget: Budget) -> Iterator[Finding]:
    """Reports on each engine. A missing one is a failure only if Hostler has nothing else to serve with."""
    installed = [engine for engine in ENGINES.values() if engine.installed(os.environ)]
    level_if_missing = WARN if installed or settings.servers or settings.models else FAIL
    for engine in ENGINES.values():
        if engine in installed:
            description, advice = engine.examine(os.environ, budget.machine.gpu)
            if advice:
                yield Finding(WARN, engine.name, f"{description}. {advice}")
            else:
                yield Finding(OK, engine.name, description)
        elif engine is MlxVlm:
            purpose = "For images, embeddings, rerank and transcription on MLX"
            fix = engine.why_not_installable() or f"{purpose}, run: {engine.install_line()}"
            yield Finding(OK, engine.name, f"not installed. {fix}")
        elif any(other.format is engine.format for other in installed):
            yield Finding(OK, engine.name, "not installed, and not needed")
        else:
            fix = engine.why_not_installable() or f"For {engine.format.upper()} models, run: {engine.install_line()}"
            yield Finding(level_if_missing, engine.name, f"not installed. {fix}")


def _check_port(settings: Settings) -> Finding:
    """Checks that the port is free, or that the program that has it is a Hostler."""
    try:
        for listener in listen(settings.listen):
            listener.close()
    except ConfigError as error:
        if _hostler_answers(settings):
            return Finding(OK, "port", f"a Hostler answers at {settings.listen}")
        return Finding(FAIL, "port", str(error))
    return Finding(OK, "port", f"{settings.listen} is free")


def _hostler_answers(settings: Settings) -> bool:
    remote = Remote(Namespace(url=str(settings.listen.for_clients)))
    try:
        health = remote.call("GET", "/health")
    except CommandError:
        return False
    return bool(health == {"status": "ok"})


def _check_folders(settings: Settings) -> Iterator[Finding]:
    for folder in settings.discover or ():
        is_folder = os.path.isdir(folder)  # noqa: PTH112 - Path.is_dir can raise
        if not is_folder or not os.access(folder, os.R_OK | os.X_OK):
            message = f"{folder} is missing or can't be read. Mount it, or remove it from `discover`."
            yield Finding(FAIL, "folders", message)


def _check_models(settings: Settings, catalog: Catalog) -> Iterator[Finding]:
    """Reports what can't be served: as a failure if the config names it, and as a warning if it was discovered."""
    usable = [model for model in catalog.models.values() if model.servable]
    if usable or settings.servers:
        yield Finding(OK, "models", f"{len(usable)} can be served from this machine")
    else:
        yield Finding(WARN, "models", "none can be served. Get one with `hostler pull REPO`.")
    for variant in catalog.unservable:
        if not variant.settings.server and not missing_repo(variant):
            level = FAIL if variant.settings.place else WARN
            yield Finding(level, "models", f"{variant.model}: {variant.problem}")
    if catalog.skipped:
        yield Finding(WARN, "folders", f"{len(catalog.skipped)} file(s) were skipped. `hostler models` says why.")


async def _check_servers(settings: Settings) -> list[Finding]:
    checks = [_check_server(name, server) for name, server in settings.servers.items()]
    return await asyncio.gather(*checks)


async def _check_server(name: str, server: ServerSettings) -> Finding:
    """Asks an attached server for its models. One that is down is only a warning, because it joins when it is up."""
    listing = await fetch_listing(server.url, server.api_key, Listing(server.url), _SERVER_TIMEOUT_SECONDS)
    if listing.problem:
        return Finding(WARN, "servers", f"{name} {listing.problem}. It joins when it answers at {listing.base_url}.")
    return Finding(OK, "servers", f"{name} lists {len(listing.models)} model(s)")


async def _check_pairings() -> list[Finding]:
    try:
        hosts = read_pairings().hosts
    except PairingError as error:
        return [Finding(FAIL, "pairing", str(error))]
    return await asyncio.gather(*map(_check_host, hosts))


async def _check_host(host: Host) -> Finding:
    try:
        address = await locate(host.addresses, host.port, host.fingerprint)
    except Broken as broken:
        fix = "Check that its Hostler runs, and that `hostler pair --list` there still has this machine."
        return Finding(WARN, "pairing", f"{host.name} {broken}. {fix}")
    return Finding(OK, "pairing", f"{host.name} answers at {address}")


def _check_budget(budget: Budget) -> Finding:
    if budget.bytes > budget.machine.memory_bytes:
        message = f"{budget} is more than this machine has. Lower `memory`, unless models may spill or swap."
        return Finding(WARN, "memory", message)
    return Finding(OK, "memory", str(budget))


def _check_services() -> list[Finding]:
    """Reports on the user's service and the system-wide one, whichever are installed."""
    managers = [MANAGERS[NATIVE](system=system, home=Path.home()) for system in (False, True)]
    installed = [manager for manager in managers if manager.file.exists()]
    if not installed:
        return [Finding(OK, "service", "not installed. `hostler service install` starts Hostler at each login")]
    return [_check_service(manager) for manager in installed]


def _check_service(manager: Manager) -> Finding:
    try:
        running, description = manager.state()
    except ConfigError as error:
        running = False
        description = str(error)
    if running:
        return Finding(OK, "service", description)
    restart = "hostler service restart --system" if manager.system else "hostler service restart"
    return Finding(FAIL, "service", f"{description}. See {manager.log}, and then run `{restart}`.")


def _check_privacy(settings: Settings, catalog: Catalog) -> Iterator[Finding]:
    """Reports the folders that a Mac keeps from a service. It is only a warning, because a grant can't be seen."""
    if NATIVE == "launchd":
        for warning in privacy_warnings(settings, catalog, Path.home()):
            yield Finding(WARN, "service", warning)
