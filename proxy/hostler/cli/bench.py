"""`hostler bench`: measures the speed of each variant of some models, or of any OpenAI endpoint."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import quote

from rich.console import Console
from rich.progress import Progress

from hostler_backends.models.memory import size_words

from ..speeds import FORMAT_VERSION, add_results, results_file
from . import CommandError, tune
from .prompts import random_words
from .remote import Remote
from .tables import console, table, text
from .temporary import running_or_temporary
from .timing import TIMEOUT_SECONDS, Workload, measure, warm_up

Result = dict[str, Any]
"""One variant's entry in `--json` and in the stored results. It gains `levels` when measured, or else a `problem`."""

_COPIED_FROM_STATUS = ("key", "format", "quantization", "engine", "bits_per_weight", "memory_bytes")
_OUTPUT_TOKENS = 64
_CONCURRENCY = (1, 2, 4, 8)
_COLUMNS = ("AT ONCE", "TTFT P50", "TTFT P95", "PREFILL/S", "DECODE/S", "TOTAL/S", "")
_BAR_WIDTH = 20


def run(arguments: Namespace) -> None:
    """Measures, stores and prints the results. It fails afterwards if any variant could not be measured."""
    if arguments.tune:
        tune.run(arguments)
        return
    levels = arguments.concurrency or _CONCURRENCY
    with running_or_temporary(arguments, arguments.models) as remote:
        results: list[Result] = []
        for name in arguments.models:
            if arguments.url:
                results.append({"model": name, "asked_as": name})
            else:
                results.extend(_blank_results(remote, name))
        _measure_all(remote, results, levels, arguments)

    measured = [result for result in results if "levels" in result]
    # Routing compares variants by the speed of a single request, so only results that include that level are stored.
    if not arguments.url and 1 in levels:
        _store(measured)
    if arguments.json:
        print(json.dumps({"version": FORMAT_VERSION, "results": results}, indent=2))
    else:
        _show(measured)

    problems = [result["problem"] for result in results if "problem" in result]
    if problems:
        raise CommandError("\n".join(problems))


def _blank_results(remote: Remote, name: str) -> Iterator[Result]:
    """Yields an unmeasured result for each variant that a name covers.

    Its `asked_as` is the model's name with a selector that reaches that variant alone.
    """
    entry = remote.call("GET", f"/v1/models/{quote(name, safe='')}", timeout=None)
    models = remote.call("GET", "/hostler/status")["models"]
    model = next(model for model in models if model["name"] == entry["root"])
    for variant in model["variants"]:
        if variant["key"] not in entry["variants"]:
            continue
        result = {"model": model["name"], "asked_as": variant["pinned_name"]}
        result |= {field: variant[field] for field in _COPIED_FROM_STATUS}
        problem = variant["problem"]
        if not problem and not variant["pinned_name"]:
            problem = "No selector tells it from the others. Make it a model of its own."
        if problem:
            result["problem"] = f"{variant['source']}: {problem}"
        yield result


def _measure_all(remote: Remote, results: list[Result], levels: Sequence[int], arguments: Namespace) -> None:
    """Adds the measurements to each result that has no problem, behind a progress bar."""
    workload = Workload(arguments.prompt_tokens, arguments.output_tokens or _OUTPUT_TOKENS, arguments.rounds)
    measurable = [result for result in results if "problem" not in result]
    stderr = Console(stderr=True, markup=False)
    with (
        Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as progress,
        remote.client(TIMEOUT_SECONDS) as http,
    ):
        http.headers["x-request-id"] = "hostler-bench"
        # Its random prompts would only push the user's own conversations out of the saved caches.
        http.headers["x-hostler-cache"] = "no-save"
        task = progress.add_task("Measuring", total=len(measurable) * sum(levels) * workload.rounds)
        on_reply = partial(progress.advance, task)
        for result in measurable:
            name = result["asked_as"]
            try:
                if not arguments.url:
                    result["load_seconds"] = _time_load(remote, name)
                warm_up(http, name)
                result["levels"] = [measure(http, name, level, workload, random_words, on_reply) for level in levels]
            except CommandError as error:
                result["problem"] = str(error)
            else:
                result |= asdict(workload)
                result["measured_at"] = datetime.now(UTC).isoformat(timespec="seconds")


def _time_load(remote: Remote, name: str) -> float | None:
    """Unloads a variant and times loading it again. Returns None for a model that an attached server loads."""
    remote.call("POST", "/hostler/unload", {"model": name}, timeout=None)
    began = time.perf_counter()
    worker = remote.call("POST", "/hostler/load", {"model": name}, timeout=None)["worker"]
    if not worker["pid"]:
        return None
    return time.perf_counter() - began


def _store(results: list[Result]) -> None:
    """Stores the results for routing. A failure is only reported, because the results can still be printed."""
    try:
        add_results({result["key"]: result for result in results})
    except (OSError, ValueError) as error:
        print(f"The results were not stored in {results_file()}: {error}", file=sys.stderr)


def _show(results: list[Result]) -> None:
    """Prints a table for each result. All the tables' bars share one scale."""
    out = console()
    totals = [level["total_tokens_per_second"] for result in results for level in result["levels"]]
    best_total = max(totals, default=0)
    block = "█" if out.encoding.startswith("utf") else "#"
    for result in results:
        out.print(text(_heading(result)), style="bold")
        rows = [_row(level, best_total, block) for level in result["levels"]]
        out.print(table(_COLUMNS, rows))
        concurrent = [level for level in result["levels"] if level["concurrency"] > 1]
        if concurrent and all(level["one_after_another"] for level in concurrent):
            out.print("Its requests ran one after another.", style="yellow")
        out.print()


def _heading(result: Result) -> str:
    facts = []
    if result.get("engine"):
        facts.append(result["engine"])
    if result.get("bits_per_weight"):
        facts.append(f"{result['bits_per_weight']:.2f} bits a weight")
    if result.get("memory_bytes"):
        facts.append(f"{size_words(result['memory_bytes'])} reserved")
    if result.get("load_seconds"):
        facts.append(f"loads in {result['load_seconds']:.1f} s")
    return f"{result['asked_as']}  {', '.join(facts)}".strip()


def _row(level: dict[str, Any], best_total: float, block: str) -> tuple[object, ...]:
    bar_length = round(level["total_tokens_per_second"] / best_total * _BAR_WIDTH)
    return (
        level["concurrency"],
        f"{level['ttft_p50_seconds']:.2f} s",
        f"{level['ttft_p95_seconds']:.2f} s",
        _rate(level["prefill_tokens_per_second"]),
        _rate(level["decode_tokens_per_second"]),
        _rate(level["total_tokens_per_second"]),
        block * max(bar_length, 1),
    )


def _rate(tokens_per_second: float | None) -> str | None:
    return None if tokens_per_second is None else f"{tokens_per_second:.1f}"
