"""Runs the child process in which an engine builds a model without loading it. models/measurement.py says why."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..process import LogTail, Process

_DRY_RUN_SECONDS = 120


async def lines_of_dry_run(
    command: Sequence[str],
    env: Mapping[str, str],
    is_past_report: Callable[[str], bool] = lambda line: False,
    scratch: Path | None = None,
) -> list[str]:
    """Runs a program, and returns the lines of its output. It is killed at the first line that is past its report.

    `scratch` is a folder to remove if Hostler is killed meanwhile.
    """
    lines: list[str] = []
    reported = asyncio.Event()

    def take(line: str) -> None:
        if is_past_report(line):
            reported.set()
        if not reported.is_set():
            lines.append(line)

    try:
        process = await Process.start(command, env, LogTail(take), scratch)
    except OSError:
        return []
    endings = [asyncio.create_task(event.wait()) for event in (reported, process.exited)]
    try:
        await asyncio.wait(endings, timeout=_DRY_RUN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in endings:
            task.cancel()
        await process.stop(grace=0)
    return lines
