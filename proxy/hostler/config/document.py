"""The config's YAML, as values that know their file, line and key.

Scalars stay text until a setting says what type it wants, so YAML never turns `on` or `1.10` into something else.
"""

import re
from bisect import bisect
from collections.abc import Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import NoReturn

import yaml

from .error import ConfigError
from .redaction import without_possible_keys
from .variables import variable

QUOTED = r"""(?:'[^']*'|"(?:\\[\s\S]|[^"\\])*")"""  # Text in a shell's single or double quotes.

_VARIABLE = re.compile(r"\$(?P<escape>\$?)\{(?P<name>\w+)\}")
_VARIABLE_WITH_DEFAULT = re.compile(r"(?<!\$)\$\{\w+:?[-=?][^}]*\}")
# $NAME, $NAME/path or --flag=$NAME. $ORIGIN is left alone, because the dynamic linker reads it.
_VARIABLE_WITHOUT_BRACES = re.compile(r"(?:-[\w-]+=)?\$(?!ORIGIN\b)(?P<name>[A-Z_][A-Z0-9_]*)(?:[/:]\S*)?")
# A no-break space that is neither in quotes nor beside punctuation. It was probably meant to separate two words.
_STRAY_NO_BREAK_SPACE = re.compile(rf"{QUOTED}|(?P<stray>(?<![:,\xa0-])\xa0++(?![:#]))")
_CURLY_QUOTES = tuple("\u201c\u201d\u201e\u2018\u2019")
_MAX_MERGE_DEPTH = 20
_LEAST_KEY_LENGTH = 4  # A shorter word is no API key.


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the choice nearest to a mistyped word, or else all the choices."""
    choices = list(choices)
    if near := get_close_matches(word.lower().replace("-", "_"), choices, n=1):
        return f"Did you mean `{near[0]}`?"
    return f"Use one of: {', '.join(choices)}."


@dataclass(frozen=True)
class Value:
    """A scalar, a list or a mapping of the config, with the place that an error about it names."""

    node: yaml.Node
    file: Path
    line: int
    key: str = ""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}: {self.key}" if self.key else f"{self.file}:{self.line}"

    @property
    def is_null(self) -> bool:
        return self.node.tag.endswith(":null")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_plain(self) -> bool:
        """Whether it is a scalar that is neither in quotes nor a block."""
        return isinstance(self.node, yaml.ScalarNode) and not self.node.style

    def fail(self, problem: str) -> NoReturn:
        raise ConfigError(without_possible_keys(f"{self.place}: {problem}"))

    def literal(self) -> str:
        """Returns a scalar's text as it was written, with no variable read."""
        if not isinstance(self.node, yaml.ScalarNode):
            self.fail(f"expected one value, not a {'list' if self.is_list else 'mapping'}. Put text in quotes.")
        text = str(self.node.value)
        if self.node.tag.startswith("!"):
            self.fail("has a YAML tag, which Hostler doesn't run. Put it in quotes, or write ${NAME} for a variable.")
        if self.is_plain:
            self.refuse_no_break_space(0, len(text))
            if text.startswith(_CURLY_QUOTES):
                self.fail('begins with a curly quote, as some editors type them. Use " instead.')
        if "\0" in text:
            self.fail("holds a NUL character. Remove it.")
        return text

    def text(self) -> str:
        """Returns a scalar as a name, a path or a number: with its variables read, and no space around it."""
        literal = self.literal()
        self.refuse_shell_variable(literal)
        text = self.expand(literal).strip()
        if not text:
            self.fail("is empty. Give it a value, or remove it.")
        return text

    def expand(self, text: str, keep: str = "") -> str:
        """Returns a part of this scalar with each ${NAME} read, except for the name `keep`. $${NAME} gives ${NAME}."""

        def look_up(match: re.Match[str]) -> str:
            name = match["name"]
            if match["escape"] or name == keep:
                return "${" + name + "}"
            found = variable(name)
            if found is None:
                self.fail(f"the environment variable {name} is not set. Set it, or write the value here.")
            return found

        return _VARIABLE.sub(look_up, text)

    def line_ends(self) -> list[int]:
        """Returns where each of a scalar's lines in the file ends in its text. The last line is left out.

        YAML joins the lines of every scalar but a `|` block, so each line is looked up in the joined text.
        """
        text = re.sub(r"[\t\xa0]", " ", self.node.value)
        layout = str(self.node.start_mark.buffer)[self.node.start_mark.index : self.node.end_mark.index]
        lines = layout.replace("\t", " ").split("\n")
        if isinstance(self.node, yaml.ScalarNode) and self.node.style in ("|", ">"):
            lines[0] = ""  # The block's header is not part of the text.
        ends = []
        end = 0
        for line in lines[:-1]:
            content = line.strip().lstrip("\"'")
            start = text.find(content, end)
            if start >= 0:  # A line with a YAML escape is not found.
                end = start + len(content)
            ends.append(end)
        return ends

    def refuse_no_break_space(self, start: int, end: int) -> None:
        """Fails if this stretch of a scalar's text has a stray no-break space outside quotes."""
        for match in _STRAY_NO_BREAK_SPACE.finditer(self.node.value, start, end):
            if match["stray"]:
                line = self.node.start_mark.line + 1 + bisect(self.line_ends(), match.start())
                problem = "holds a no-break space, as text copied from a page can. Retype its spaces."
                replace(self, line=line).fail(problem)

    def refuse_shell_variable(self, word: str) -> None:
        """Fails if a word is $NAME or ${NAME:-default}, which only a shell reads and which would pass for text.

        In YAML's quotes $NAME may be meant as text, so there it fails only if such a variable exists.
        """
        problem = "only ${NAME} reads the environment. Write the variable so, with braces and no default."
        if _VARIABLE_WITH_DEFAULT.search(word):
            self.fail(problem)
        bare = _VARIABLE_WITHOUT_BRACES.fullmatch(word)
        if bare and (self.is_plain or bare["name"] == "PORT" or variable(bare["name"]) is not None):
            self.fail(problem)

    def items(self) -> list["Value"]:
        """Returns a list's items. Any other value counts as a list of one, and null as an empty list."""
        if self.is_list:
            return [
                Value(node, self.file, node.start_mark.line + 1, f"{self.key}[{index}]")
                for index, node in enumerate(self.node.value)
            ]
        if self._is_mistyped_list():
            self.fail("looks like a list. Begin each of its items with a dash and a space.")
        return [] if self.is_null else [self]

    def _is_mistyped_list(self) -> bool:
        """Tells whether this is plain text below its key that has several lines, or begins with a dash."""
        first_line = self.node.start_mark.line + 1
        last_line = self.node.end_mark.line + 1
        is_below_key = first_line > self.line
        return self.is_plain and is_below_key and (last_line > first_line or self.node.value.startswith("-"))

    def entries(self, depth: int = 0) -> dict[str, "Value"]:
        """Returns a mapping's values by key, with those that `<<` merges in. `depth` counts nested merges."""
        if self.is_null:
            return {}
        if not self.is_mapping:
            self.fail("expected `key: value` lines here. Check the indentation, and the space after each colon.")
        if depth > _MAX_MERGE_DEPTH:
            self.fail("merges itself. Remove the `<<`.")
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key_node, node in self.node.value:
            key = replace(self, node=key_node, line=key_node.start_mark.line + 1)
            name = key.literal()
            # Without its colon and space, an API key becomes part of the name, which other errors would print.
            if secret := re.match(r"(api_keys?|key(?=[:=]))\W", name):
                key.fail(f"`{secret[1]}` needs a colon and a space before its value.")
            # Between { and }, a value whose key was left out is read as a key, and it may be an API key.
            has_colon = ":" in str(node.start_mark.buffer)[key_node.end_mark.index : node.start_mark.index]
            shown = name if has_colon or node.value or len(name) < _LEAST_KEY_LENGTH else "[a word without a colon]"
            value = Value(node, self.file, key.line, f"{self.key}.{shown}" if self.key else shown)
            if key_node.tag.endswith(":merge"):
                for parent in value.items():
                    merged = replace(parent, key=self.key).entries(depth + 1) | merged
            elif name in own:
                value.fail(f"is already set on line {own[name].line}. Remove one of the two.")
            else:
                own[name] = value
        return merged | own
