"""`hostler history`: sums up the stored requests. It reads the file itself, so no Hostler needs to be running."""

import json
import sqlite3
import time
from argparse import Namespace
from contextlib import closing
from typing import Any

import msgspec

from ..history import HistoryError, Store, history_file
from ..history.summary import summarize
from . import CommandError
from .tables import console, short_path, table, text

_UNNAMED = {"model": "(unknown name)", "key": "(unnamed)", "machine": "(no worker)"}
_USE_COLUMNS = ("REQUESTS", "ERRORS", "PROMPT", "CACHED", "OUTPUT", "MEAN TTFT", "TOKENS/S")
_SLOW_COLUMNS = ("WHEN", "MODEL", "KEY", "CLIENT", "WAIT", "WHY")
_MAX_NAMES_SHOWN = 4


def run(arguments: Namespace) -> None:
    summary = _read_summary(max(time.time() - arguments.since, 0), arguments.by)
    if arguments.json:
        print(json.dumps(summary, indent=2))
        return
    out = console()
    if not summary["groups"]:
        out.print(text(f"{short_path(history_file())} has no requests from that time. Try a longer --since."))
        return
    other = "keys" if arguments.by == "model" else "models"
    rows = [_use_row(group, arguments.by, other) for group in summary["groups"]]
    out.print(table((arguments.by.upper(), *_USE_COLUMNS, other.upper()), rows, optional=("TOKENS/S",)))
    if summary["slowest"]:
        out.print(text(""), text("The longest waits of interactive requests:"), sep="\n")
        out.print(table(_SLOW_COLUMNS, map(_slow_row, summary["slowest"]), optional=("CLIENT",)))
    out.print(text(""), *map(text, _cache_lines(summary["caches"])), sep="\n")


def _read_summary(since: float, by: str) -> dict[str, Any]:
    file = history_file()
    try:
        if not file.exists():
            return summarize(None, since, by)
        with closing(Store(file, read_only=True)) as store:
            return summarize(None if store.is_empty else store, since, by)
    except HistoryError as error:
        raise CommandError(f"{file} can't be read: {error}.") from None
    except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
        raise CommandError(f"{file} can't be read: {error}. If it is damaged, delete it to begin anew.") from None


def _use_row(group: dict[str, Any], by: str, other: str) -> tuple[object, ...]:
    ttft = group["mean_ttft_seconds"]
    speed = group["mean_tokens_per_second"]
    names = group[other]
    more = f" and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
    return (
        group["name"] or _UNNAMED[by],
        f"{group['requests']:,}",
        f"{group['errors']:,}",
        f"{group['prompt_tokens']:,}",
        f"{group['cached_tokens'] / group['prompt_tokens']:.0%}" if group["prompt_tokens"] else None,
        f"{group['output_tokens']:,}",
        None if ttft is None else _duration(ttft),
        None if speed is None else f"{speed:.1f}",
        ", ".join(names[:_MAX_NAMES_SHOWN]) + more or None,
    )


def _slow_row(record: dict[str, Any]) -> tuple[object, ...]:
    waits = {phase: seconds for phase, seconds in record["seconds"].items() if phase != "decode"}
    longest = max(waits, key=waits.__getitem__)
    why = f"{longest} {_duration(waits[longest])}"
    if longest == "prefill" and record["prompt_tokens"]:
        why += f" for {record['prompt_tokens'] - record['cached_tokens']:,} tokens"
    if record["reread_tokens"]:
        why += f" ({record['cache_miss']})"
    if len(record["attempts"]) > 1:
        why += f", in {len(record['attempts'])} tries"
    if record["error"]:
        why += f", then {record['error']}"
    return (
        time.strftime("%Y-%m-%d %H:%M", time.localtime(record["time"])),
        record["model"] or record["asked_name"] or None,
        record["key"] or None,
        record["client"] or None,
        _duration(sum(waits.values())),
        why,
    )


def _cache_lines(caches: dict[str, Any]) -> list[str]:
    held = f"{caches['cached_tokens']:,} of {caches['prompt_tokens']:,} prompt tokens"
    lines = [f"The caches held {held}, which saved about {_duration(caches['saved_seconds'])} of prefill."]
    if reread := sorted(caches["reread_tokens"].items(), key=lambda each: -each[1]):
        lines.append(f"Read again: {', '.join(f'{tokens:,} ({miss})' for miss, tokens in reread)}.")
    return lines


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.2f} s"
