"""`hostler status`"""

import json
import time
from argparse import Namespace
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live

from hostler_backends.models.memory import size_words

from .remote import Remote
from .tables import console, table, text

_RECENT = 5


def run(arguments: Namespace) -> None:
    remote, out = Remote(arguments), console()
    status = remote.call("GET", "/hostler/status")
    with Live(console=out, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            recent = [] if arguments.json else remote.wait_out("/hostler/requests")["requests"][-_RECENT:]
            if arguments.json:
                print(json.dumps(status, indent=None if arguments.watch else 2), flush=True)
            elif arguments.watch and out.is_terminal:
                live.update(_render(status, recent), refresh=True)
            else:
                out.print(_render(status, recent))
            if not arguments.watch:
                return
            time.sleep(1)
            status = remote.wait_out("/hostler/status")


def _render(status: dict[str, Any], recent: list[dict[str, Any]]) -> RenderableType:
    memory, workers = status["memory"], status["workers"]
    rows = [
        (
            *(worker[key] for key in ("id", "model", "format", "engine", "state", "pid")),
            f"{worker['in_flight']}/{worker['parallel'] or 'any'}",
            worker["context"],
            size_words(worker["memory_bytes"]) if worker["memory_bytes"] else None,
        )
        for worker in workers
    ]
    columns = ("WORKER", "MODEL", "FORMAT", "ENGINE", "STATE", "PID", "IN FLIGHT", "CONTEXT", "MEMORY")
    lines = [
        f"{size_words(memory['reserved_bytes'])} of {size_words(memory['budget_bytes'])} reserved; "
        f"{status['queued']} request(s) queued."
    ]
    if problem := status.get("config_problem"):
        lines.append(f"The config was not reloaded: {problem}")
    running = {worker["model"] for worker in workers}
    if resting := [model["name"] for model in status["models"] if model["name"] not in running]:
        lines.append(f"Not loaded: {', '.join(resting[:20])}{' ...' if resting[20:] else ''}")
    lines += dict.fromkeys(
        f"The server {each['name']} {each['problem']}." for each in status["servers"] if each["problem"]
    )
    problems = ((model["name"], variant["problem"]) for model in status["models"] for variant in model["variants"])
    lines += [f"{name}: {problem}" for name, problem in problems if problem and problem not in lines]
    return Group(
        table(columns, rows, spare=("MODEL", "FORMAT", "PID")) if rows else text("No worker is running."),
        *map(text, lines),
        *(["", _requests(recent)] if recent else []),
    )


def _requests(recent: list[dict[str, Any]]) -> RenderableType:
    rows = [
        (
            time.strftime("%H:%M:%S", time.localtime(request["time"])),
            request["worker"] or request["model"] or None,
            request["error"] or request["outcome"],
            *(f"{seconds:.2f}" for seconds in request["seconds"].values()),
            request["tokens_per_second"] and f"{request['tokens_per_second']:.1f}",
            request["reason"] or None,
        )
        for request in reversed(recent)
    ]
    return table(
        ("REQUEST", "WORKER", "OUTCOME", "QUEUE", "LOAD", "PREFILL", "DECODE", "TOKENS/S", "WHY THERE"),
        rows,
        spare=("QUEUE", "LOAD", "WHY THERE"),
    )
