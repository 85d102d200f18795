"""A YAML file as values that know their line.

Scalars stay text until a setting says what type it wants, so YAML never turns `on` or `1.10` into something else.
"""

import codecs
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import NoReturn

import yaml

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)\}")
_MAX_MERGE_DEPTH = 20


class ConfigError(Exception):
    """Names the file, the line, the key and the likely fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    if near := get_close_matches(word.lower().replace("-", "_"), choices, n=1):
        return f"Did you mean `{near[0]}`?"
    return f"Use one of: {', '.join(choices)}."


@dataclass(frozen=True)
class Value:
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

    def fail(self, problem: str) -> NoReturn:
        raise ConfigError(f"{self.place}: {problem}")

    def literal(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            self.fail(f"expected one value, not a {'list' if self.is_list else 'mapping'}. Put text in quotes.")
        if "\0" in self.node.value:
            self.fail("holds a NUL character. Remove it.")
        return str(self.node.value)

    def expand(self, text: str, keep: str = "") -> str:
        """Replaces ${NAME} from the environment; $${NAME} stands for itself."""

        def lookup(match: re.Match[str]) -> str:
            if match[1] or match[2] == keep:
                return f"${{{match[2]}}}"
            if match[2] not in os.environ:
                self.fail(f"the environment variable {match[2]} is not set. Set it, or write the value here.")
            return os.environ[match[2]]

        return _VARIABLE.sub(lookup, text)

    def text(self) -> str:
        text = self.expand(self.literal()).strip()
        return text or self.fail("is empty. Give it a value, or remove it.")

    def items(self) -> list["Value"]:
        """A single value counts as a list of one."""
        if not self.is_list:
            return [] if self.is_null else [self]
        return [
            Value(node, self.file, node.start_mark.line + 1, f"{self.key}[{index}]")
            for index, node in enumerate(self.node.value)
        ]

    def entries(self, depth: int = 0) -> dict[str, "Value"]:
        if self.is_null:
            return {}
        if not self.is_mapping:
            self.fail("expected `key: value` lines here. Check the indentation, and the space after each colon.")
        if depth > _MAX_MERGE_DEPTH:
            self.fail("merges itself. Remove the `<<`.")
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key_node, node in self.node.value:
            line = key_node.start_mark.line + 1
            name = replace(self, node=key_node, line=line).literal()
            if glued := re.match(r"api_keys?\W", name):  # the rest is a secret
                replace(self, line=line).fail(f"`{glued[0][:-1]}` needs a colon and a space before its value.")
            value = Value(node, self.file, line, f"{self.key}.{name}" if self.key else name)
            if key_node.tag.endswith(":merge"):
                for parent in value.items():
                    merged = replace(parent, key=self.key).entries(depth + 1) | merged
            elif name in own:
                value.fail(f"is already set on line {own[name].line}. Remove one of the two.")
            else:
                own[name] = value
        return merged | own


def read_document(file: Path) -> Value:
    text = _read_text(file)
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_error(file, text, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{file}:{line}: holds a control character. Remove it, or save the file as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{file}:1: is nested too deeply to be a config.") from None
    return Value(node or yaml.ScalarNode("tag:yaml.org,2002:null", ""), file, 1)


def _read_text(file: Path) -> str:
    try:
        data = file.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}. Check the path of the config.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file}:{line}: is not UTF-8 text. Save the file as UTF-8.") from None
    if pasted := re.search(r"^[^#\n]*\xa0", text, flags=re.MULTILINE):
        line = text.count("\n", 0, pasted.start()) + 1
        raise ConfigError(f"{file}:{line}: holds a no-break space, as text copied from a page can. Retype its spaces.")
    return re.sub(r"[ \t]+(?=\r?$)", "", text, flags=re.MULTILINE)  # YAML trips over a trailing tab


def _syntax_error(file: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    """Never quotes the line, which may hold a key."""
    unclosed = error.context_mark and any(word in str(error.context) for word in ("flow", "quoted", "simple key"))
    mark = error.context_mark if unclosed else error.problem_mark
    number = mark.line if mark else 0
    line = "".join(text.splitlines()[number : number + 1])
    if "\t" in line:
        fix = "Use spaces instead of tabs."
    elif "${" in line or "*" in line:
        fix = "Put quotes around a value that holds `${` or `*`."
    elif unclosed:
        fix = "Look for a missing colon, bracket or quote."
    else:
        fix = "Check the indentation, and put quotes around a value that holds `: `."
    key = re.match(r"[\s-]*([\w.-]+):", line)
    problem = re.sub(r" '[^']{4,}'", "", str(error.problem)) if "alias" in str(error.problem) else error.problem
    return f"{file}:{number + 1}: {f'{key[1]}: ' if key else ''}not valid YAML: {problem}. {fix}"
