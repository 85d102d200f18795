"""Tables for the terminal."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..logs import printable


def console() -> Console:
    """Names stay text, not markup, and a pipe gets whole lines."""
    plain = Console(markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = 10_000
    return plain


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for column in columns:
        result.add_column(column, overflow="fold")
    for row in rows:
        result.add_row(*(text("-" if cell is None else str(cell)) for cell in row))
    return result


def text(words: str) -> Text:
    return Text(printable(words))


def short_path(path: object) -> str:
    home = f"{Path.home()}/"
    return f"~/{str(path).removeprefix(home)}" if str(path).startswith(home) else str(path)
