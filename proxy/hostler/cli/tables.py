"""Tables and text for the terminal."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ..logs import printable

_WIDE_TERMINAL = 120  # columns
_PIPE_WIDTH = 10_000


def console() -> Console:
    """Makes a console for standard output. It reads no markup in names, and wraps no lines for a pipe."""
    out = Console(markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        out.width = _PIPE_WIDTH
    return out


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], optional: Sequence[str] = ()) -> RenderableType:
    """Makes a table without borders, in which None is shown as a dash.

    The `optional` columns are left out on a narrow terminal. For a pipe, the lines have no trailing spaces.
    """
    out = console()
    hidden = optional if out.width < _WIDE_TERMINAL else ()
    shown = [index for index, column in enumerate(columns) if column not in hidden]
    result = Table(box=None, pad_edge=False)
    for index in shown:
        result.add_column(columns[index], overflow="fold")
    for row in rows:
        cells = [_cell(row[index]) for index in shown]
        result.add_row(*cells)
    if out.is_terminal:
        return result
    with out.capture() as captured:
        out.print(result)
    return Text("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _cell(value: object) -> Text:
    return text("-" if value is None else str(value))


def text(line: str) -> Text:
    """Makes a line safe to print, by escaping what a terminal would take for control characters."""
    return Text(printable(line))


def short_path(path: object) -> str:
    """Writes a path with `~` in the place of the home folder."""
    full = str(path)
    home = f"{Path.home()}/"
    if full.startswith(home):
        return f"~/{full.removeprefix(home)}"
    return full
