"""The log. Names and workers' output can't steer a terminal or forge a line in it."""

import logging
import sys
import time
from collections import deque
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


class Line(NamedTuple):
    number: int
    time: float
    model: str  # empty for a line that is about none
    source: str  # a worker, or a level of Hostler's own
    text: str


class Journal:
    """The latest lines of Hostler and of its workers, for `hostler logs` and the page. Workers' stay in memory."""

    def __init__(self) -> None:
        self.last = time.time_ns() // 1000  # so that numbers go on rising after a restart
        # Apart, so that a flood of requests doesn't push out why a worker crashed.
        self._own: deque[tuple[int, float, str, str, str]] = deque(maxlen=500)
        self._workers: deque[tuple[int, float, str, str, str]] = deque(maxlen=1000)

    def add(self, model: str, source: str, text: str, from_worker: bool = False) -> None:
        self.last += 1
        (self._workers if from_worker else self._own).append((self.last, time.time(), model, source, text))

    def since(self, number: int, model: str) -> list[Line]:
        lines = map(Line._make, sorted((*self._own, *self._workers)))
        return [line for line in lines if line.number > number and model in ("", line.model)]


journal = Journal()


def write_line(level: str, line: str, model: str = "") -> None:
    """Requests are logged straight through this, because `logging` would add a fifth to the cost of each."""
    journal.add(model, level, line)
    with suppress(OSError):  # a full disk must not fail a request
        sys.stderr.write(f"{_timestamp(int(time.time()))} {level} {line}\n")


@lru_cache(maxsize=1)
def _timestamp(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Only an entry's first line starts at the margin."""
        write_line(
            record.levelname, "\n  ".join(map(printable, self.format(record).split("\n"))), getattr(record, "model", "")
        )


def set_up_logging() -> None:
    logging.basicConfig(handlers=[_Handler()], format="%(message)s")
    logging.getLogger("hostler").setLevel(logging.INFO)
