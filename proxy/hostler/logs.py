"""Hostler's log, which goes to stderr and to a journal in memory.

Control characters are escaped, so that a name or a worker's output can't steer a terminal or forge a line.
"""

import logging
import time
from collections import deque
from itertools import chain
from typing import NamedTuple

from .output import STDERR, output

_MAX_OWN_LINES = 500
_MAX_LINES_OF_WORKER = 300
_MAX_WORKERS = 32


def printable(text: str) -> str:
    """Returns the text with each unprintable character replaced by its Python escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char).strip("'") for char in text)


class Line(NamedTuple):
    """One entry of the journal."""

    number: int
    time: float
    model: str  # It is empty for a line that is not about a model.
    source: str  # A worker's id, or the log level of one of Hostler's own lines.
    text: str


# The fields of a Line. The journal stores plain tuples, which are cheaper to make, because every request adds one.
_StoredLine = tuple[int, float, str, str, str]


class Journal:
    """The latest lines of Hostler and of its workers, for `hostler logs` and the live page.

    The workers' lines are kept only here, and are not written to stderr.
    """

    def __init__(self) -> None:
        # The number of the latest line. It starts at the time in microseconds, so that it still rises after a restart.
        self.last = time.time_ns() // 1000
        # Each worker's lines are kept apart, so that neither requests nor another worker push out why it crashed.
        self._own_lines: deque[_StoredLine] = deque(maxlen=_MAX_OWN_LINES)
        self._worker_lines: dict[str, deque[_StoredLine]] = {}  # The worker that has written last is the last.

    def add(self, model: str, source: str, text: str, from_worker: bool = False) -> None:
        self.last += 1
        lines = self._lines_of(source) if from_worker else self._own_lines
        lines.append((self.last, time.time(), model, source, text))

    def _lines_of(self, worker_id: str) -> deque[_StoredLine]:
        lines = self._worker_lines.pop(worker_id, None) or deque(maxlen=_MAX_LINES_OF_WORKER)
        self._worker_lines[worker_id] = lines
        if len(self._worker_lines) > _MAX_WORKERS:
            del self._worker_lines[next(iter(self._worker_lines))]
        return lines

    def since(self, number: int, model: str) -> list[Line]:
        """Returns the lines after this number, oldest first. If a model is named, only its lines are returned."""
        stored = chain(self._own_lines, *self._worker_lines.values())
        lines = [Line(*fields) for fields in sorted(fields for fields in stored if fields[0] > number)]
        return [line for line in lines if line.model == model] if model else lines


journal = Journal()


def write_line(level: str, line: str, model: str = "") -> None:
    """Adds a line to the journal, and queues it for stderr. The caller must have made it printable.

    Requests are logged straight through this, because `logging` would add a twentieth to the cost of each. Their lines
    wait for the server's next tick, since waking the writing thread for each would cost as much again.
    """
    journal.add(model, level, line)
    output.write(STDERR, f"{time.strftime('%Y-%m-%d %H:%M:%S')} {level} {line}")


class _Handler(logging.Handler):
    """Passes the records of the `logging` module to `write_line`."""

    def emit(self, record: logging.LogRecord) -> None:
        lines = [printable(line) for line in self.format(record).split("\n")]
        # The lines after the first are indented, so that none of them can pass for an entry of its own.
        write_line(record.levelname, "\n  ".join(lines), getattr(record, "model", ""))
        output.flush()


def set_up_logging() -> None:
    """Sends Hostler's records from INFO up, and its libraries' from WARNING up, to this log."""
    logging.basicConfig(handlers=[_Handler()], format="%(message)s")
    logging.captureWarnings(True)
    logging.getLogger("hostler").setLevel(logging.INFO)
