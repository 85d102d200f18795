"""Downloads a repo that the config or the command line names, in a process of its own to keep the proxy small."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

from hostler_backends.engines import choose_engine
from hostler_backends.models.info import Format, ModelError, Task
from hostler_backends.models.source import Repo

from ..variants import AnyVariant


def missing_repo(variant: AnyVariant) -> Repo | None:
    """Returns the repo that a variant is made from, if it has yet to be downloaded."""
    source = variant.settings.source
    return source if isinstance(source, Repo) and variant.info is None else None


def missing_repos(variants: Iterable[AnyVariant]) -> list[Repo]:
    repos = dict.fromkeys(missing_repo(variant) for variant in variants)
    return [repo for repo in repos if repo]


async def download(repo: Repo) -> str | None:
    """Downloads a repo, and returns why that failed if it did. The progress bar goes to Hostler's standard error."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "hostler_backends.models.hub", str(repo), *_formats_without_engine()),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    )
    try:
        reason, _ = await process.communicate()
    finally:
        with suppress(ProcessLookupError, TimeoutError):
            # If this was cancelled, an interrupt has the process remove a partial file that could not be resumed.
            process.send_signal(signal.SIGINT)
            async with asyncio.timeout(2):
                await process.wait()
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if process.returncode == 0:
        return None
    return reason.decode(errors="replace").strip() or f"The download of {repo} was interrupted."


def _formats_without_engine() -> list[str]:
    """Returns FORMAT=REASON for each format that no installed engine runs, so that it is not downloaded in vain."""
    reasons = []
    for kind in (Format.MLX, Format.GGUF):
        try:
            choose_engine(kind, Task.CHAT, None, os.environ)
        except ModelError as error:
            reasons.append(f"{kind}={error}")
    return reasons
