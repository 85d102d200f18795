"""Readers for `command`, `args` and `env`. They are often pasted from a shell, but no shell runs them."""

import os
import re
import shlex
from pathlib import Path

from .document import QUOTED, Value

# The next piece of a line. A no-break space belongs to a word only if it is inside it.
_PIECE = re.compile(
    rf"""
      (?P<continuation> (?<=\s) \\ \s )
    | (?P<word> (?: (?: {QUOTED} | \\[\s\S] | [^ \t\r\n\xa0] ) (?: (?<=\S) \xa0+ (?=[^\s\#]) )? )+ )
    """,
    re.VERBOSE,
)
# A list's item that holds several arguments. A sentence may begin with one dash too, so that form is stricter.
_LONG_FLAG_AND_VALUES = re.compile(r"(?:--|[\u2013\u2014]+)[a-zA-Z][\w-]*(?: .*)?")
_FLAGS_WITH_ONE_VALUE_EACH = re.compile(rf"""(?:--?[a-zA-Z][\w-]*(?: +(?:[^\s'"]+|{QUOTED}))?(?: +|$))++""")
# These are looked for in a line whose quoted parts have each become ''.
_MISTAKES = {
    re.compile(r"(?:^|\s)[\u2013\u2014]+[a-z]"): "has a long dash, as some editors type them. Use - or -- instead.",
    re.compile(r"(?:^|[\s=])[\u201c\u201e\u2018]"): 'has a curly quote, as some editors type them. Use " instead.',
    re.compile(r"\{\s*''\s*:"): "holds JSON, which would lose its quotes. Put single quotes around it.",
}
_HOME = re.compile(r"\A((?:--?[\w-]+=)?)~/")
_OPERATORS = {"|", "&&", "||", ";", ">", "2>&1", "&"}
_SHELLS = ("sh", "bash", "zsh", "dash", "ksh", "fish", "ssh")  # These read the variables in their own arguments.


def arguments(value: Value) -> tuple[str, ...]:
    """Reads a program's arguments."""
    return tuple(_resolve_path(value, word) for word in _words(value))


def command(value: Value) -> tuple[str, ...]:
    """Reads a program and its arguments. A program's relative path starts at the config's folder."""
    words = _words(value)
    if not words:
        value.fail("is empty. Name a program.")
    program, *rest = words
    operators = _OPERATORS.intersection(rest)
    if operators and not value.is_list:
        value.fail(f"no shell runs this, so `{min(operators)}` has no meaning. Wrap it in sh -c '...'.")
    if "/" in program:
        program = str((value.file.parent / program).absolute())
    return program, *(_resolve_path(value, word) for word in rest)


def environment(value: Value) -> dict[str, str]:
    """Reads environment variables from a mapping, or from a list or a line of NAME=value."""
    variables = {}
    for item, name, text in _assignments(value):
        if not re.fullmatch(r"[^\d=\s][^=\s]*", name):
            item.fail("is not a variable's name and value. Write NAME: value, in quotes if the value has a comma.")
        item.refuse_shell_variable(text)
        variables[name] = _expand(item, text)
    return variables


def _assignments(value: Value) -> list[tuple[Value, str, str]]:
    """Returns each variable's place, name and text. The name is empty where the = is missing."""
    if value.is_mapping:
        return [(item, name, item.literal()) for name, item in value.entries().items()]
    assignments = []
    for item in value.items():
        if value.is_list:
            words = [re.sub(r"^export[ \t]", "", item.literal())]
        elif re.search(r"[,;]\s+\w+=", re.sub(QUOTED, "", _shell_line(item))):
            item.fail("has a , or ; between its variables. Part them with spaces alone.")
        else:
            words = [word for word in _split(item) if word != "export"]
        for word in words:
            name, equals, text = word.partition("=")
            assignments.append((item, name if equals else "", text))
    return assignments


def _words(value: Value) -> list[str]:
    """Returns the words of a list or a line. Variables are read after the split, so a space in one splits nothing."""
    words: list[str] = []
    items = value.items() if value.is_list else [value]
    for item in items:
        is_line = not value.is_list or _holds_several_arguments(item)
        for word in _split(item) if is_line else [item.literal()]:
            is_single_quoted = is_line and f"'{word}'" in item.literal()
            follows_shell = any(earlier.rpartition("/")[2] in _SHELLS for earlier in words)
            if not is_single_quoted and not follows_shell:
                item.refuse_shell_variable(word)
            words.append(_expand(item, word))
    return words


def _holds_several_arguments(item: Value) -> bool:
    """Tells whether a list's item is unquoted flags with their values, such as `--threads 8`."""
    text = item.literal().replace("\t", " ")
    return item.is_plain and bool(_LONG_FLAG_AND_VALUES.fullmatch(text) or _FLAGS_WITH_ONE_VALUE_EACH.fullmatch(text))


def _split(value: Value) -> list[str]:
    """Splits a line into words as a shell would, and refuses what editors and pasting tend to break."""
    line = _shell_line(value)
    unquoted = re.sub(QUOTED, "''", line)
    for pattern, problem in _MISTAKES.items():
        if pattern.search(unquoted):
            value.fail(problem)
    try:
        return shlex.split(line)
    except ValueError as error:
        value.fail(f"{str(error).lower()}. Check its quotes.")


def _shell_line(value: Value) -> str:
    """Returns the words as one line, with their quotes, but without comments and the backslashes that join lines.

    shlex can't drop the comments, because it also takes the # of `--color=#fff` for the start of one.
    """
    text = value.literal()
    line_ends = [*value.line_ends(), *(match.start() for match in re.finditer("\n", text))]
    words = []
    position = 0
    while piece := _PIECE.search(text, position):
        position = piece.end()
        # A value on one line has no comments of its own, because YAML's do for it. So `--stop ###` means what it says.
        if piece[0].startswith("#") and line_ends:
            # A comment ends with its line of the file, even if YAML has joined the next line to it.
            position = min((end for end in line_ends if end > piece.start()), default=len(text))
        elif piece["word"]:
            value.refuse_no_break_space(piece.start(), piece.end())
            words.append(piece["word"])
    return " ".join(words)


def _expand(value: Value, word: str) -> str:
    """Reads a word's variables, and a ~/ at its start or after `--flag=`. ${PORT} stays, to be filled in later."""
    word = value.expand(word, keep="PORT")
    return _HOME.sub(lambda match: f"{match[1]}{Path.home()}/", word)


def _resolve_path(value: Value, word: str) -> str:
    """Returns the full path if a word names something beside the config, and nothing in the working directory."""
    if not re.search(r"[./]", word) or os.path.lexists(word):
        return word
    beside = (value.file.parent / word).absolute()
    # A folder counts only with ./ or ../ before it, because a model's name may be a folder's name too.
    exists = os.path.lexists if word.startswith(("./", "../")) else os.path.isfile
    return str(beside) if exists(beside) else word
