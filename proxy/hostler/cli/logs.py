"""`hostler logs`: prints the latest log lines of the running Hostler and its workers."""

import time
from argparse import Namespace
from typing import Any
from urllib.parse import urlencode

from ..logs import printable
from .remote import Remote

_POLL_SECONDS = 0.3


def run(arguments: Namespace) -> None:
    remote = Remote(arguments)
    query = urlencode({"model": arguments.model or ""})
    path = f"/hostler/logs?{query}"
    answer = remote.call("GET", path)
    while True:
        for entry in answer["lines"]:
            _print_entry(entry)
        if not arguments.follow:
            return
        time.sleep(_POLL_SECONDS)
        answer = remote.get_when_reachable(f"{path}&after={answer['last']}")


def _print_entry(entry: dict[str, Any]) -> None:
    """Prints one log entry. If it has several lines, those after the first are indented."""
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["time"]))
    lines = [printable(line) for line in entry["text"].split("\n")]
    print(when, printable(entry["source"]), "\n  ".join(lines), flush=True)
