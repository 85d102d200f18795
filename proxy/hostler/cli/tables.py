"""Tables for the terminal."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ..logs import printable

_WIDE = 120


def console() -> Console:
    """Names stay text, not markup, and a pipe gets whole lines."""
    plain = Console(markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = 10_000
    return plain


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], spare: Sequence[str] = ()) -> RenderableType:
    """A narrow terminal does without the `spare` columns. A pipe gets lines with nothing at their ends."""
    out = console()
    shown = [at for at, column in enumerate(columns) if column not in spare or out.width >= _WIDE]
    result = Table(box=None, pad_edge=False)
    for at in shown:
        result.add_column(columns[at], overflow="fold")
    for row in rows:
        result.add_row(*(text("-" if row[at] is None else str(row[at])) for at in shown))
    if out.is_terminal:
        return result
    with out.capture() as captured:
        out.print(result)
    return Text("\n".join(line.rstrip() for line in captured.get().splitlines()))


def text(words: str) -> Text:
    return Text(printable(words))


def short_path(path: object) -> str:
    home = f"{Path.home()}/"
    return f"~/{str(path).removeprefix(home)}" if str(path).startswith(home) else str(path)
