"""Refuses the grammars that would make llama-server abort or fill its memory, before it sees them.

It parses a grammar by recursion, writes each repeat out, and keeps one stack for each way in which the text could go
on. So three things are bounded here: the nesting, the repeats, and the ways in which any rule or group can begin. A
grammar that is only malformed is left for llama-server to refuse, because it says where the mistake is.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

LONGEST_REPEAT = 2000  # Newer builds refuse more.
MAX_NESTING = 64
_MAX_SIZE = 500_000  # In items, with each repeat written out.
_MAX_WAYS = 100_000

_TOKEN = re.compile(
    r"""#[^\r\n]*|[\w-]++\s*+::=|[\w-]+|"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|\{[\d\s,]*+\}|\S""", re.DOTALL
)
_NO_CHARACTER = re.compile(r"\[\]|\[\^\\[xuU]0+-\\U(?!000)\w{8}\]")
_SHORT_REPEATS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
_REPEAT = re.compile(r"\{\s*(?P<least>\d+)\s*(?P<comma>,?)\s*(?P<most>\d*)\s*\}")


class UnsafeGrammar(Exception):
    """The text completes "the grammar ..."."""


@dataclass(eq=False)
class _Group:
    alternatives: list[list["_Item"]] = field(default_factory=lambda: [[]])


@dataclass(eq=False)
class _Repeat:
    item: "_Item"
    least: int
    most: int | None


_Item = str | _Group | _Repeat  # A string is a rule's name, a literal or a class of characters.


class _Start(NamedTuple):
    """How an item can begin."""

    ways: int
    may_be_empty: bool


def check_grammar(grammar: str, vocabulary: int, loops_on_empty_repeats: bool) -> None:
    """Raises for an unsafe GBNF grammar. Older builds recurse for ever on a repeat of what may be empty."""
    tokens = [token for token in _TOKEN.findall(grammar) if token[0] != "#"]
    # Some builds abort when no token at all is allowed.
    for before, token in pairwise(tokens):
        token_id = token[1:-1] if before == "<" and token[0] == "[" else ""
        is_unknown = token_id.isdecimal() and (len(token_id) > 9 or int(token_id) >= vocabulary)
        if is_unknown or _NO_CHARACTER.fullmatch(token):
            raise UnsafeGrammar(f"has {token[:50]}, which no token of this model matches")
    check_tokens(tokens, loops_on_empty_repeats)


def check_tokens(tokens: Iterable[str], loops_on_empty_repeats: bool) -> None:
    """Does the same for the tokens of a grammar or of a pattern, whose groups and repeats are written alike."""
    rules, parts = _parse(tokens)
    starts = _Starts(rules, loops_on_empty_repeats)
    try:
        if any(starts.of(part).ways > _MAX_WAYS for part in parts):
            raise UnsafeGrammar(f"can go on in over {_MAX_WAYS:,} ways at one place")
    except RecursionError:
        raise UnsafeGrammar("has too long a chain of rules that begin with one another") from None


def _parse(tokens: Iterable[str]) -> tuple[dict[str, _Group], list[_Group | _Repeat]]:
    """Returns the rules by name, and all rules, groups and repeats."""
    rules = {}
    open_groups = [_Group()]
    parts: list[_Group | _Repeat] = [*open_groups]
    size = 0
    for token in tokens:
        sequence = open_groups[-1].alternatives[-1]
        repeat = _REPEAT.fullmatch(_SHORT_REPEATS.get(token, token))
        size += len(token)
        if token.endswith("::=") and token[0] not in '"[':
            open_groups = [_Group()]
            rules[token.removesuffix("::=").strip()] = open_groups[0]
            parts.append(open_groups[0])
        elif token == "(":
            open_groups.append(_Group())
            sequence.append(open_groups[-1])
            parts.append(open_groups[-1])
        elif token == ")" and len(open_groups) > 1:
            open_groups.pop()
        elif token == "|":
            open_groups[-1].alternatives.append([])
        elif repeat and sequence:
            repeated = _repeat_of(sequence.pop(), repeat)
            size += (repeated.most or repeated.least) * _length(repeated.item)
            sequence.append(repeated)
            parts.append(repeated)
        else:
            sequence.append(token)
        if len(open_groups) > MAX_NESTING:
            raise UnsafeGrammar(f"nests over {MAX_NESTING} groups")
        if size > _MAX_SIZE:
            raise UnsafeGrammar(f"has over {_MAX_SIZE:,} characters, with its repeats written out")
    return rules, parts


def _repeat_of(item: _Item, counts: re.Match[str]) -> _Repeat:
    numbers = [counts["least"], counts["most"] or counts["least"]]
    if any(len(number) > 9 or int(number) > LONGEST_REPEAT for number in numbers):
        raise UnsafeGrammar(f"repeats something over {LONGEST_REPEAT:,} times")
    least, most = map(int, numbers)
    if most < least:
        raise UnsafeGrammar(f"has the repeat {counts[0]}, whose least is over its most")
    is_open_ended = counts["comma"] and not counts["most"]
    return _Repeat(item, least, None if is_open_ended else most)


def _length(item: _Item) -> int:
    """Returns how much a repeat copies each time. A group is only named, but a repeat of a repeat is copied whole."""
    if isinstance(item, _Repeat):
        return item.most or item.least or 1
    return len(item) if isinstance(item, str) and item.startswith('"') else 1


class _Starts:
    def __init__(self, rules: dict[str, _Group], loops_on_empty_repeats: bool) -> None:
        self._rules = rules
        self._loops_on_empty_repeats = loops_on_empty_repeats
        self._known: dict[_Group | _Repeat, _Start] = {}

    def of(self, item: _Item) -> _Start:
        if isinstance(item, str):
            if item not in self._rules:
                return _Start(1, may_be_empty=item == '""')
            item = self._rules[item]
        if item not in self._known:
            # This stands for a rule that begins with itself, which llama-server refuses.
            self._known[item] = _Start(1, may_be_empty=False)
            self._known[item] = self._of_group(item) if isinstance(item, _Group) else self._of_repeat(item)
        return self._known[item]

    def _of_group(self, group: _Group) -> _Start:
        ways = 0
        may_be_empty = False
        for sequence in group.alternatives:
            for item in sequence:
                start = self.of(item)
                ways += start.ways
                if not start.may_be_empty:
                    break
            else:
                may_be_empty = True
        return _Start(ways, may_be_empty)

    def _of_repeat(self, repeat: _Repeat) -> _Start:
        start = self.of(repeat.item)
        if not start.may_be_empty:
            return _Start(start.ways, may_be_empty=repeat.least == 0)
        if repeat.most is None and self._loops_on_empty_repeats:
            raise UnsafeGrammar("repeats something that may be empty, which only a newer llama-server can do")
        return _Start(start.ways * (repeat.most or repeat.least or 1), may_be_empty=True)
