"""Downloads a repo that the config or the command line names, in a process of its own to keep the proxy small."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

from hostler_backends.models.source import Repo

from ..config import Settings, VariantSettings, inherit
from ..output import STDERR, output
from ..variants import AnyVariant, environment


def missing_repo(variant: AnyVariant) -> Repo | None:
    """Returns the first repo that a variant needs, for its model or for its draft, that has yet to be downloaded."""
    return next(iter(missing_repos([variant])), None)


def missing_repos(variants: Iterable[AnyVariant]) -> list[Repo]:
    repos = []
    for variant in variants:
        source = variant.settings.source
        if isinstance(source, Repo) and variant.info is None:
            repos.append(source)
        if variant.missing_draft:
            repos.append(variant.missing_draft)
    return list(dict.fromkeys(repos))


def settings_for(repo: Repo, settings: Settings) -> VariantSettings:
    """Returns the settings of the config's first variant that is made from a repo, or else the defaults."""
    for model in settings.models.values():
        for variant in model.variants:
            if variant.source == repo:
                return variant
    return inherit(settings.defaults, source=repo)


def has_own_setup(variant: VariantSettings) -> bool:
    """Says whether a model is run in a way of its own, which an engine's usual verdict may not hold for."""
    return bool(variant.task or variant.engine or variant.args or variant.env)


async def download(repo: Repo, settings: Settings) -> str | None:
    """Downloads a repo, and returns why that failed if it did. A terminal is shown a progress bar."""
    flags = ["--force"] if has_own_setup(settings_for(repo, settings)) else []
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "hostler_backends.engines.download", str(repo), *flags),
        env=environment(VariantSettings()),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        # A pipe that nobody reads would stop the download.
        stderr=None if os.isatty(STDERR) else subprocess.PIPE,
    )
    try:
        reason, remarks = await process.communicate()
    finally:
        with suppress(ProcessLookupError, TimeoutError):
            # If this was cancelled, an interrupt has the process remove a partial file that could not be resumed.
            process.send_signal(signal.SIGINT)
            async with asyncio.timeout(2):
                await process.wait()
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if remarks:
        output.write(STDERR, remarks.decode(errors="replace").rstrip())
    if process.returncode == 0:
        return None
    return reason.decode(errors="replace").strip() or f"The download of {repo} was interrupted."
