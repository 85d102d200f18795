"""The log. Names and workers' output can't steer a terminal or forge a line in it."""

import logging
import sys
import time
from contextlib import suppress
from functools import lru_cache


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def write_line(level: str, line: str) -> None:
    """Requests are logged straight through this, because `logging` would add a fifth to the cost of each."""
    with suppress(OSError):  # a full disk must not fail a request
        sys.stderr.write(f"{_timestamp(int(time.time()))} {level} {line}\n")


@lru_cache(maxsize=1)
def _timestamp(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Only an entry's first line starts at the margin."""
        write_line(record.levelname, "\n  ".join(map(printable, self.format(record).split("\n"))))


def set_up_logging() -> None:
    logging.basicConfig(handlers=[_Handler()], format="%(message)s")
    logging.getLogger("hostler").setLevel(logging.INFO)
