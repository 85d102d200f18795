"""Shows a chat. Answers go to standard output and all else to standard error, so a pipe gets only the answers.

Ctrl-C can come between any two steps here, and the chat goes on afterwards. So nothing is shown that has to be stopped
or undone, such as rich's spinner with its thread and its hidden cursor.
"""

import re
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, groupby

from rich.console import Console
from rich.style import Style

from ...logs import printable
from .reply import Piece, Reply

# Every control character but the tab and the line feed. Each escape sequence begins with one of these.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ASIDE_STYLE = "dim"
_ERASE_LINE = "\r\x1b[K"


def harmless(text: str) -> str:
    """Returns the text with its control characters spelled out, and without carriage returns.

    `printable` alone would also spell out what prose needs, such as line feeds and the joiners in emoji.
    """
    return _CONTROLS.sub(lambda control: printable(control[0]), text.replace("\r", ""))


class Screen:
    """The two streams that a chat writes to."""

    def __init__(self) -> None:
        stderr = Console(stderr=True)
        self._is_styled = stderr.is_terminal and not stderr.is_dumb_terminal
        self._has_color = not stderr.no_color

    def write_aside(self, text: str, style: str = _ASIDE_STYLE) -> None:
        """Writes to standard error, in a style if that is a terminal."""
        text = harmless(text)
        if self._is_styled:
            parsed = Style.parse(style)
            text = (parsed if self._has_color else parsed.without_color).render(text)
        print(text, end="", file=sys.stderr, flush=True)

    def note(self, line: str, style: str = _ASIDE_STYLE) -> None:
        """Writes a line that is not the model's."""
        self.write_aside(line, style)
        print(file=sys.stderr)

    def show(self, pieces: Generator[Piece, None, None]) -> None:
        """Writes a reply as it comes. However that ends, the request is closed and the last line is ended."""
        with closing(pieces):
            first = self._wait_for_first(pieces)
            if first is None:
                return
            for is_reasoning, run in groupby(chain([first], pieces), key=lambda piece: piece.is_reasoning):
                passage = _Reasoning(self) if is_reasoning else _Passage()
                with closing(passage):
                    for piece in run:
                        passage.add(piece.text)

    def _wait_for_first(self, pieces: Iterator[Piece]) -> Piece | None:
        """Shows a sign of life meanwhile, because loading a model can take minutes."""
        if not self._is_styled:
            return next(pieces, None)
        try:
            self.write_aside("[waiting for the model]")
            return next(pieces, None)
        finally:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)

    def sum_up(self, reply: Reply) -> None:
        """Writes a whole reply's speed, and a warning if it is not what the model meant to write."""
        if reply.finish_reason == "length":
            self.note("The reply was cut short by a limit on its tokens, or by the end of the context.", "yellow")
        elif not reply.answer.strip():
            self.note("The model gave no answer.", "yellow")
        figures = []
        if reply.tokens:
            figures.append("1 token" if reply.tokens == 1 else f"{reply.tokens:,} tokens")
        if reply.tokens_per_second:
            figures.append(f"{reply.tokens_per_second:,.1f} tokens/s")
        if reply.ttft_seconds:
            figures.append(f"first token after {reply.ttft_seconds:.2f} s")
        if figures:
            self.note(f"[{', '.join(figures)}]")


class _Passage:
    """A run of an answer. It is written without the blank lines around it, and ends with one line feed."""

    def __init__(self) -> None:
        self._has_begun = False
        self._held_line_feeds = ""  # They are written only if more text follows them.

    def add(self, text: str) -> None:
        text = self._held_line_feeds + harmless(text)
        if not self._has_begun:
            text = text.lstrip("\n")
        shown = text.rstrip("\n")
        self._held_line_feeds = text.removeprefix(shown)
        if shown:
            self._write(shown)
            self._has_begun = True

    def close(self) -> None:
        if self._has_begun:
            self._end()

    def _write(self, text: str) -> None:
        print(text, end="", flush=True)

    def _end(self) -> None:
        print(flush=True)


class _Reasoning(_Passage):
    """A run of reasoning. Its heading and its last line set it apart where there are no styles."""

    def __init__(self, screen: Screen) -> None:
        super().__init__()
        self._screen = screen

    def _write(self, text: str) -> None:
        heading = "" if self._has_begun else "[thinking]\n"
        self._screen.write_aside(heading + text)

    def _end(self) -> None:
        self._screen.note("\n[end of thinking]\n")
