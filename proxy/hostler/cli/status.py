"""`hostler status`: shows the running Hostler's workers, its problems and its latest requests."""

import json
import time
from argparse import Namespace
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live

from hostler_backends.models.memory import size_words

from .remote import Remote
from .tables import console, table, text

_REQUESTS_SHOWN = 5
_MAX_NAMES_SHOWN = 20
_WORKER_COLUMNS = ("WORKER", "MODEL", "FORMAT", "ENGINE", "STATE", "PID", "IN FLIGHT", "CONTEXT", "MEMORY")
_MACHINE_COLUMNS = ("MACHINE", "KIND", "ADDRESS", "STATE", "IN FLIGHT", "OTHER CLIENTS", "LOADED")
_REQUEST_COLUMNS = ("REQUEST", "WORKER", "OUTCOME", "QUEUE", "LOAD", "PREFILL", "DECODE", "TOKENS/S", "WHY THERE")


def run(arguments: Namespace) -> None:
    """Prints the status once, or every second with `--watch`. A terminal is redrawn in place."""
    remote = Remote(arguments)
    out = console()
    status = remote.call("GET", "/hostler/status")
    with Live(console=out, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            if arguments.json:
                print(json.dumps(status, indent=None if arguments.watch else 2), flush=True)
            else:
                requests = remote.get_when_reachable("/hostler/requests")["requests"]
                screen = _render(status, requests[-_REQUESTS_SHOWN:])
                if arguments.watch and out.is_terminal:
                    live.update(screen, refresh=True)
                else:
                    out.print(screen)
            if not arguments.watch:
                return
            time.sleep(1)
            status = remote.get_when_reachable("/hostler/status")


def _render(status: dict[str, Any], requests: list[dict[str, Any]]) -> RenderableType:
    parts: list[RenderableType] = []
    machines = status.get("machines", ())
    if len(machines) > 1:
        parts += [table(_MACHINE_COLUMNS, map(_machine_row, machines), optional=("KIND", "ADDRESS")), ""]
    if workers := _shown_workers(status):
        rows = [_worker_row(worker) for worker in workers]
        parts.append(table(_WORKER_COLUMNS, rows, optional=("MODEL", "FORMAT", "PID")))
    else:
        parts.append(text("No worker is running."))
    for line in (*_summary_lines(status), *_problem_lines(status)):
        parts.append(text(line))
    if requests:
        rows = [_request_row(request) for request in reversed(requests)]
        parts.append("")
        parts.append(table(_REQUEST_COLUMNS, rows, optional=("QUEUE", "LOAD", "WHY THERE")))
    return Group(*parts)


def _shown_workers(status: dict[str, Any]) -> list[dict[str, Any]]:
    """Leaves out the variants that another Hostler has not loaded, of which it may have many."""
    workers = status["workers"]
    return [
        each for each in workers if each["engine"] != "server" or each["in_flight"] or each.get("loaded") is not False
    ]


def _machine_row(machine: dict[str, Any]) -> tuple[object, ...]:
    return (
        machine["name"],
        machine["kind"],
        machine["address"],
        "down" if machine["problem"] else "up",
        machine["in_flight"],
        machine["other_clients"],
        ", ".join(machine["loaded"]) or None,
    )


def _worker_row(worker: dict[str, Any]) -> tuple[object, ...]:
    return (
        worker["id"],
        worker["model"],
        worker["format"],
        worker["engine"],
        worker["state"],
        worker["pid"],
        f"{worker['in_flight']}/{worker['parallel'] or 'any'}",
        worker["context"],
        size_words(worker["memory_bytes"]) if worker["memory_bytes"] else None,
    )


def _summary_lines(status: dict[str, Any]) -> list[str]:
    """Describes the memory, the queue, a reload that failed, and the models that have no worker."""
    reserved = size_words(status["memory"]["reserved_bytes"])
    budget = size_words(status["memory"]["budget_bytes"])
    lines = [f"{reserved} of {budget} reserved; {status['queued']} request(s) queued."]
    if status.get("config_problem"):
        lines.append(f"The config was not reloaded: {status['config_problem']}")
    loaded = {worker["model"] for worker in _shown_workers(status)}
    not_loaded = [model["name"] for model in status["models"] if model["name"] not in loaded]
    if not_loaded:
        names = ", ".join(not_loaded[:_MAX_NAMES_SHOWN])
        if len(not_loaded) > _MAX_NAMES_SHOWN:
            names += " ..."
        lines.append(f"Not loaded: {names}")
    return lines


def _problem_lines(status: dict[str, Any]) -> list[str]:
    """Describes the servers and the variants that can't serve.

    A server that is down gets one line. Its variants have that same sentence as their problem, and are left out.
    """
    lines = []
    for server in status["servers"]:
        line = f"The server {server['name']} {server['problem']}."
        if server["problem"] and line not in lines:
            lines.append(line)
    server_lines = set(lines)
    for machine in status.get("machines", ()):
        if machine["kind"] == "paired" and machine["problem"]:
            lines.append(f"The machine {machine['name']} {machine['problem']}.")
    if status.get("pairing", {}).get("problem"):
        lines.append(status["pairing"]["problem"])
    for model in status["models"]:
        for variant in model["variants"]:
            if variant["problem"] and variant["problem"] not in server_lines:
                lines.append(f"{model['name']}: {variant['problem']}")
    return lines


def _request_row(request: dict[str, Any]) -> tuple[object, ...]:
    phases = [f"{seconds:.2f}" for seconds in request["seconds"].values()]
    speed = request["tokens_per_second"]
    if speed:
        speed = f"{speed:.1f}"
    return (
        time.strftime("%H:%M:%S", time.localtime(request["time"])),
        request["worker"] or request["model"] or None,
        request["error"] or request["outcome"],
        *phases,
        speed,
        request["reason"] or None,
    )
