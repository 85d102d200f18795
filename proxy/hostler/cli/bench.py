"""`hostler bench`"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from rich.console import Console
from rich.progress import Progress

from hostler_backends.models.memory import size_words

from ..speeds import BENCH_ID, FORMAT_VERSION, add_results, results_file
from . import CommandError
from .remote import Remote
from .tables import console, table, text
from .timing import Load, measure

Result = dict[str, Any]

_FACTS = ("key", "format", "quantization", "engine", "bits_per_weight", "memory_bytes")
_BAR = 20


def run(arguments: Namespace) -> None:
    with _endpoint(arguments) as remote:
        if arguments.url:
            results: list[Result] = [{"model": name, "asked_as": name} for name in arguments.models]
        else:
            results = [variant for name in arguments.models for variant in _variants(remote, name)]
        _measure_all(remote, results, arguments)
    if not arguments.url and 1 in arguments.concurrency:  # routing goes by a lone request's speed
        try:
            add_results({result["key"]: result for result in results if "levels" in result})
        except (OSError, ValueError) as error:
            print(f"The results were not stored in {results_file()}: {error}", file=sys.stderr)
    if arguments.json:
        print(json.dumps({"version": FORMAT_VERSION, "results": results}, indent=2))
    else:
        _show([result for result in results if "levels" in result])
    if problems := [result["problem"] for result in results if "problem" in result]:
        raise CommandError("\n".join(problems))


@contextmanager
def _endpoint(arguments: Namespace) -> Iterator[Remote]:
    """The running Hostler, so that memory isn't taken twice. Else, or for files, one of its own."""
    remote = Remote(arguments)
    sources = [name for name in arguments.models if name.endswith(".gguf") or _is_model_folder(name)]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its own is stopped then too
    if arguments.url or (not sources and _answers(remote)):
        yield remote
        return
    command = [sys.executable, "-P", "-m", "hostler", "serve", "--listen", "127.0.0.1:0"]
    command += [*(["--config", arguments.config] if arguments.config else []), "--", *sources]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as own,
    ):
        try:
            assert own.stdout is not None
            if not (listening := re.search(r"http://\S+(?=/v1)", own.stdout.readline())):
                own.wait()
                log.seek(0)
                raise CommandError(log.read().strip().removeprefix("hostler: "))
            remote.url = listening[0]
            yield remote
        finally:
            own.terminate()


def _is_model_folder(name: str) -> bool:
    return bool(name) and (os.path.isfile(f"{name}/config.json") or name.startswith(("/", "./", "../")))  # noqa: PTH113


def _answers(remote: Remote) -> bool:
    with suppress(CommandError):
        return bool(remote.call("GET", "/health"))
    return False


def _variants(remote: Remote, name: str) -> Iterator[Result]:
    """Each with a pin that reaches it alone."""
    entry = remote.call("GET", f"/v1/models/{quote(name, safe='')}", timeout=None)
    model = next(each for each in remote.call("GET", "/hostler/status")["models"] if each["name"] == entry["root"])
    for variant in (each for each in model["variants"] if each["key"] in entry["variants"]):
        result = {
            "model": model["name"],
            "asked_as": variant["pinned_name"],
            **{fact: variant[fact] for fact in _FACTS},
        }
        unreachable = None if variant["pinned_name"] else "No pin tells it from the others. Make it a model of its own."
        problem = variant["problem"] or unreachable
        yield result | ({"problem": f"{variant['source']}: {problem}"} if problem else {})


def _measure_all(remote: Remote, results: list[Result], arguments: Namespace) -> None:
    load, levels = Load(arguments.prompt_tokens, arguments.output_tokens, arguments.rounds), arguments.concurrency
    todo, errors = [result for result in results if "problem" not in result], Console(stderr=True, markup=False)
    with (
        Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress,
        remote.client(900) as http,
    ):
        task = progress.add_task("Measuring", total=len(todo) * sum(levels) * load.rounds)
        for result in todo:
            name, http.headers["x-request-id"] = result["asked_as"], BENCH_ID
            try:
                if not arguments.url:
                    result["load_seconds"] = _time_load(remote, name)
                measure(http, name, 1, Load(1, 8, 1), lambda: None)  # the first request pays for compiling kernels
                result["levels"] = [
                    measure(http, name, level, load, lambda: progress.advance(task)) for level in levels
                ]
                result |= {**vars(load), "measured_at": datetime.now(UTC).isoformat(timespec="seconds")}
            except CommandError as error:
                result["problem"] = str(error)


def _time_load(remote: Remote, name: str) -> float | None:
    remote.call("POST", "/hostler/unload", {"model": name}, timeout=None)
    began = time.perf_counter()
    worker = remote.call("POST", "/hostler/load", {"model": name}, timeout=None)["worker"]
    return time.perf_counter() - began if worker["pid"] else None


def _show(results: list[Result]) -> None:
    out = console()
    best = max((level["total_tokens_per_second"] for result in results for level in result["levels"]), default=0)
    block = "█" if out.encoding.startswith("utf") else "#"
    for result in results:
        facts = [
            result.get("engine"),
            result.get("bits_per_weight") and f"{result['bits_per_weight']:.2f} bits a weight",
            result.get("memory_bytes") and f"{size_words(result['memory_bytes'])} reserved",
            result.get("load_seconds") and f"loads in {result['load_seconds']:.1f} s",
        ]
        out.print(text(f"{result['asked_as']}  {', '.join(filter(None, facts))}".strip()), style="bold")
        rows = [
            (
                level["concurrency"],
                *(f"{level[f'ttft_{share}_seconds']:.2f} s" for share in ("p50", "p95")),
                *(_rate(level[f"{kind}_tokens_per_second"]) for kind in ("prefill", "decode", "total")),
                block * max(round(level["total_tokens_per_second"] / best * _BAR), 1),
            )
            for level in result["levels"]
        ]
        out.print(table(("AT ONCE", "TTFT P50", "TTFT P95", "PREFILL/S", "DECODE/S", "TOTAL/S", ""), rows))
        if {level["one_after_another"] for level in result["levels"] if level["concurrency"] > 1} == {True}:
            out.print("Its requests ran one after another.", style="yellow")
        out.print()


def _rate(tokens: float | None) -> str | None:
    return None if tokens is None else f"{tokens:.1f}"
