"""Parses a config file into YAML nodes.

People indent with tabs and paste no-break spaces from web pages, and YAML takes neither for a space. Replacing them
in the text would also change the values that hold them. So the parser finds the structure in a *layout*, a copy of
the text with spaces in those places, and takes each value from the same positions of the text as it was written.
"""

import io
import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from .document import Value
from .error import ConfigError
from .redaction import without_possible_keys

_TAB_WIDTHS = (2, 4, 8)
_PADDING = "\0"  # It keeps the text as long as its layout. YAML refuses a file that holds this character.
_INDENT = re.compile(r"^[ \t\xa0]+", re.MULTILINE)
_TAB_INDENTED_LINE = re.compile(r"^ *\t[ \t]*[^\s#]", re.MULTILINE)
_SPACE_INDENTED_LINE = re.compile(r"^ [ \t]*[^\s#]", re.MULTILINE)
_TRAILING_BLANKS = re.compile(r"[ \t]+$", re.MULTILINE)
# The decoder puts U+FFFD in place of each byte that is not text.
_UNDECODED_OUTSIDE_COMMENT = re.compile(r"^(?:[^#\n]|(?<=\S)#)*\ufffd", re.MULTILINE)


def read_document(file: Path) -> Value:
    """Returns the file's top-level value, which is null for an empty file."""
    text = _read_text(file)
    try:
        node = _parse(file, text)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(without_possible_keys(_syntax_error(file, text, error))) from None
    except yaml.reader.ReaderError as error:
        line = _line_at(text, error.position)
        raise ConfigError(f"{file}:{line}: holds a control character. Remove it, or save the file as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{file}:1: is nested too deeply to be a config.") from None
    return Value(node, file, 1)


def _read_text(file: Path) -> str:
    """Returns the file's text, with every line ending in LF. A comment may hold bytes that don't decode."""
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}. Check the path of the config.") from None
    # YAML marks its encodings as JSON does. PyYAML's own decoder would refuse a Latin-1 byte in a comment.
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
    if text.startswith("{\\rtf"):
        raise ConfigError(f"{file}:1: is rich text. Save it as plain text; in TextEdit, Format > Make Plain Text.")
    if undecoded := _UNDECODED_OUTSIDE_COMMENT.search(text):
        raise ConfigError(f"{file}:{_line_at(text, undecoded.start())}: is not UTF-8 text. Save the file as UTF-8.")
    return text


def _parse(file: Path, text: str) -> yaml.Node:
    """Parses the text. A tab at the start of a line counts as indentation only if the text is not YAML otherwise."""
    layout = text.replace("\xa0", " ")
    try:
        return _compose(layout, text)
    except yaml.MarkedYAMLError:
        first_tab = _TAB_INDENTED_LINE.search(layout)
        if first_tab is None:
            raise
    width = _tab_width(layout)
    if width is None:
        problem = "is indented with a tab, and other lines with spaces, so its depth is unclear. Use only spaces."
        raise ConfigError(f"{file}:{_line_at(text, first_tab.start())}: {problem}")
    padded_text = _INDENT.sub(partial(_pad_tabs, width), text)
    return _compose(_expand_indents(layout, width), padded_text)


def _tab_width(layout: str) -> int | None:
    """Returns the width of an indenting tab, or None if the file's meaning would depend on the editor's choice."""
    if not _SPACE_INDENTED_LINE.search(layout):
        return 2  # At this width, a tab lines a key up with the one after the "- " of a list's item.
    layout = _TRAILING_BLANKS.sub("", layout)
    width_by_meaning = {}
    for width in _TAB_WIDTHS:
        expanded = _expand_indents(layout, width)
        with suppress(yaml.YAMLError, RecursionError):
            meaning = yaml.serialize(_compose(expanded, expanded))
            width_by_meaning[meaning] = width
    widths = list(width_by_meaning.values())
    return widths[0] if len(widths) == 1 else None


def _expand_indents(layout: str, width: int) -> str:
    return _INDENT.sub(lambda indent: indent[0].expandtabs(width), layout)


def _pad_tabs(width: int, indent: re.Match[str]) -> str:
    """Returns the indent with its tabs kept, but padded to the length that expanding them gives."""
    padded = ""
    for character in indent[0]:
        if character == "\t":
            padded += _PADDING * (width - 1 - len(padded) % width)
        padded += character
    return padded


def _compose(layout: str, text: str) -> yaml.Node:
    """Runs PyYAML. It refuses tabs even where they don't indent, so each of those becomes a space in the layout."""
    layout = _TRAILING_BLANKS.sub(lambda blanks: " " * len(blanks[0]), layout)
    while True:
        try:
            return _Loader(layout, text).get_single_node() or yaml.ScalarNode("tag:yaml.org,2002:null", "")
        except yaml.scanner.ScannerError as error:
            position = error.problem_mark.index if error.problem_mark else 0
            if not _is_separating_tab(layout, position):
                raise
            layout = f"{layout[:position]} {layout[position + 1 :]}"


def _is_separating_tab(layout: str, position: int) -> bool:
    """Tells whether there is a tab at this position that is not part of the indent of a key or a value."""
    before = layout[:position].rpartition("\n")[2]
    after = layout[position:]
    is_indent = not before.strip() and re.match(r"[ \t]*[^\s#]", after)
    return after.startswith("\t") and not is_indent


class _Loader(yaml.SafeLoader):
    """A YAML loader that scans a layout, and copies the values from a text of the same length."""

    def __init__(self, layout: str, text: str) -> None:
        super().__init__(layout)
        self._text = text

    def prefix(self, length: int = 1) -> str:
        """Returns the next characters as they were written. PyYAML builds every value from this method's results."""
        return self._text[self.index : self.index + length].replace(_PADDING, "")

    def scan_block_scalar_indentation(self) -> tuple[Any, int, Any]:
        """Takes a block's indent from its first line of text. PyYAML would take a longer blank line above that."""
        line_breaks, _, end_mark = super().scan_block_scalar_indentation()
        return line_breaks, self.column, end_mark


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _syntax_error(file: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    """Words PyYAML's error with its place and a likely fix. It never quotes the line, which may hold an API key."""
    is_unclosed = error.context_mark and any(word in str(error.context) for word in ("flow", "quoted", "simple key"))
    mark = error.context_mark if is_unclosed else error.problem_mark
    index = mark.line if mark else 0
    lines = text.splitlines()
    line = lines[index] if index < len(lines) else ""

    place = f"{file}:{index + 1}"
    if key := re.match(r"[\s-]*([\w.-]+):", line):
        place += f": {key[1]}"

    problem = str(error.problem)
    if "alias" in problem:  # An API key that begins with * is taken for an alias, and PyYAML quotes its name.
        problem = re.sub(r" '[^']{4,}'", "", problem)

    if line.startswith(("```", "---")):
        fix = "Remove this line."
    elif "${" in line or "*" in line:
        fix = "Put quotes around a value that holds `${` or `*`."
    elif is_unclosed:
        fix = "Look for a missing colon, bracket or quote."
    else:
        fix = "Check the indentation, and put quotes around a value that holds `: `."
    return f"{place}: not valid YAML: {problem}. {fix}"
