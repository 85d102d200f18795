"""Rewrites a schema's `pattern` as one that llama-server compiles into the right grammar.

It takes only patterns from ^ to $, and knows few escapes. Older builds refuse any other, and newer ones ignore it. It
also matches a pattern against the JSON text of a string, not against its value. So its `.` takes the closing quote too,
and the model can leave the string and the schema behind.
"""

import re
import sys

from .llama_server_grammars import UnsafeGrammar, check_tokens

LONGEST_REPEAT = 1000  # Its grammars refuse about twice as many.
_LONGEST_PATTERN = 10_000

_Ranges = list[tuple[int, int]]
"""A set of characters, as the first and the last code point of each range."""

_CHARACTER = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\.|."
_REPEAT = re.compile(r"([*+?]|\{\d+,?\d*\})\??")
_GROUP_START = r"\((?:\?:|\?P?<\w+>|\?)?"  # A bare "(?" begins a look-around or sets a flag.
_TOKEN = re.compile(rf"\[(?:\\.|[^\]\\])*+\]|{_GROUP_START}|{_REPEAT.pattern}|{_CHARACTER}", re.DOTALL)
_CLASS_MEMBER = re.compile(rf"(\\[dwsDWS])|({_CHARACTER})(?:-(?!\\[dwsDWS])({_CHARACTER}))?", re.DOTALL)

_SHORTHANDS = {"d": "[0-9]", "w": "[0-9A-Z_a-z]", "s": r"[ \t\n\r]"}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v"}
_JSON_ESCAPES = {'"': '"', "\\": r"\\", "\n": "n", "\r": "r", "\t": "t"}  # What follows the backslash, in a class.
_NOT_BARE_IN_JSON = [(0, 0x1F), (ord('"'), ord('"')), (ord("\\"), ord("\\"))]
_PLAIN = re.compile(r"[A-Za-z0-9 _,:;/@#%&=<>!~'-]")


class _NoGrammar(Exception):
    """The pattern has something that a grammar can't express."""


def fitted_pattern(pattern: str, is_old_build: bool = False) -> str | None:
    """Returns a pattern for the JSON text of strings that match the given one, or None if there is none."""
    if len(pattern) > _LONGEST_PATTERN:
        return None
    try:
        fitted = "|".join(_whole_text_branch(tokens) for tokens in _branches(pattern))
        check_tokens((match[0] for match in _TOKEN.finditer(fitted)), loops_on_empty_repeats=is_old_build)
    except (_NoGrammar, UnsafeGrammar):
        return None
    return f"^{fitted}$"


def _branches(pattern: str) -> list[list[str]]:
    """Splits a pattern at each | outside its groups, and returns the tokens of each branch."""
    branches: list[list[str]] = [[]]
    depth = 0
    for match in _TOKEN.finditer(pattern):
        token = match[0]
        if token == "|" and not depth:
            branches.append([])
            continue
        if token.startswith("("):
            depth += 1
        elif token == ")":
            depth -= 1
        branches[-1].append(token)
    return branches


def _whole_text_branch(tokens: list[str]) -> str:
    """Returns a branch without its anchors. Where it has none, any text may come before or after it."""
    any_text = [r"[\s\S]", "*"]
    tokens = tokens[1:] if tokens[:1] == ["^"] else [*any_text, *tokens]
    tokens = tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, *any_text]
    return "".join(map(_fitted_token, tokens))


def _fitted_token(token: str) -> str:
    if token in ("|", ")") or _PLAIN.fullmatch(token):
        return token
    if token in ("^", "$", "[", "(?"):
        raise _NoGrammar
    if token.startswith("("):
        return "("
    if repeat := _REPEAT.fullmatch(token):
        if any(len(count) > 9 or int(count) > LONGEST_REPEAT for count in re.findall(r"\d+", token)):
            raise _NoGrammar
        # A lazy repeat matches the same strings as a greedy one.
        return repeat[1]
    return _in_json(_ranges_of(token))


def _ranges_of(token: str) -> _Ranges:
    """Returns the characters that a class, a shorthand, a dot or a single character matches."""
    if token == ".":
        return _ranges_of(r"[^\n\r]")
    if token.startswith("[^"):
        return _complement(_class_ranges(token[2:-1]))
    if token.startswith("["):
        return _class_ranges(token[1:-1])
    return _class_ranges(token)


def _class_ranges(members: str) -> _Ranges:
    ranges: _Ranges = []
    for shorthand, first, last in _CLASS_MEMBER.findall(members):
        if shorthand:
            named = _ranges_of(_SHORTHANDS[shorthand[1].lower()])
            ranges += named if shorthand.islower() else _complement(named)
        else:
            ranges.append((_code_point(first), _code_point(last or first)))
    return ranges


def _code_point(character: str) -> int:
    if not character.startswith("\\"):
        return ord(character)
    if len(character) > 2:
        return int(character[2:], 16)
    escaped = character[1:]
    if escaped in _CONTROLS:
        return ord(_CONTROLS[escaped])
    if not escaped or escaped.isalnum():
        raise _NoGrammar
    return ord(escaped)


def _complement(ranges: _Ranges) -> _Ranges:
    gaps = []
    start = 0
    for first, last in sorted(ranges):
        if first > start:
            gaps.append((start, first - 1))
        start = max(start, last + 1)
    if start <= sys.maxunicode:
        gaps.append((start, sys.maxunicode))
    return gaps


def _in_json(ranges: _Ranges) -> str:
    """Returns the pattern for any one of these characters as JSON writes it, which is bare or escaped."""
    bare = _complement([*_complement(ranges), *_NOT_BARE_IN_JSON])
    escapes = ""
    for character, escape in _JSON_ESCAPES.items():
        if any(first <= ord(character) <= last for first, last in ranges):
            escapes += escape
    if not (bare or escapes):
        raise _NoGrammar
    if not escapes:
        return _as_class(bare)
    escaped = rf"[\\][{escapes}]"
    return f"({_as_class(bare)}|{escaped})" if bare else f"({escaped})"


def _as_class(ranges: _Ranges) -> str:
    is_negated = ranges[-1][1] == sys.maxunicode
    members = ""
    for first, last in _complement(ranges) if is_negated else ranges:
        members += _as_member(first) if first == last else f"{_as_member(first)}-{_as_member(last)}"
    return f"[^{members}]" if is_negated else f"[{members}]"


def _as_member(code_point: int) -> str:
    character = chr(code_point)
    if character.isprintable() and character not in "\\[]^-":
        return character
    return rf"\x{code_point:02X}" if code_point < 0x100 else rf"\U{code_point:08X}"
