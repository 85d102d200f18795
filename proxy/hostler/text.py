"""Keeps names and workers' output from steering a terminal or forging a log line."""

import logging


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


class LogFormatter(logging.Formatter):
    """Only an entry's first line starts at the margin."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(printable, super().format(record).split("\n")))
