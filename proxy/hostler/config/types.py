"""Readers for the kinds of value that a setting can have."""

import os
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from hostler_backends.models.info import Format
from hostler_backends.models.source import Source, parse_source

from .document import Value, suggest

T = TypeVar("T")
Reader = Callable[[Value], T]

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_AMOUNT = re.compile(r"(\d{1,15}(?:\.\d+)?|\.\d+)\s*([a-z%]*)\s*")
_SECONDS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def for_clients(self) -> "Address":
        return Address("localhost", self.port) if self.host in ("0.0.0.0", "::") else self

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(r"(?:http://)?(?:(?:\[([\w:.%]+)\]|([\w.-]*)):)?(\d{1,5})/?", text)
        if match is None or int(match[3]) > 65535:
            raise ValueError(f"{text!r} is not HOST:PORT. Write it like localhost:7420.")
        return cls(match[1] or match[2] or "localhost", int(match[3]))


@dataclass(frozen=True)
class Percent:
    value: float


def address(value: Value) -> Address:
    try:
        return Address.parse(value.text())
    except ValueError as error:
        value.fail(str(error))


def flag(value: Value) -> bool:
    text = value.text().lower()
    return _FLAGS[text] if text in _FLAGS else value.fail(f"{text!r} is neither true nor false.")


def whole(least: int, most: int) -> Reader[int]:
    def read(value: Value) -> int:
        match = re.fullmatch(r"(\d{1,12})(?:\.0+)?\s*(k?)", re.sub(r"(?<=\d)[_,](?=\d{3})", "", value.text().lower()))
        number = int(match[1]) * (1024 if match[2] else 1) if match and not re.search(r"\.\d{3}", match[0]) else None
        if number is None or not least <= number <= most:
            value.fail(f"{value.text()!r} is not a whole number from {least} to {most}.")
        return number

    return read


def choice(choices: Iterable[str]) -> Reader[str]:
    def read(value: Value) -> str:
        text = value.text().lower()
        return text if text in choices else value.fail(f"{text!r} is not a choice here. {suggest(text, choices)}")

    return read


def list_of(read: Reader[T]) -> Reader[tuple[T, ...]]:
    return lambda value: tuple(read(item) for item in value.items())


def duration(value: Value) -> float:
    """In seconds; `never` is infinity."""
    text = value.text().lower()
    if text == "never":
        return float("inf")
    parts = _AMOUNT.findall(text)
    if _AMOUNT.sub("", text) or any(unit not in _SECONDS or (not unit and len(parts) > 1) for _, unit in parts):
        value.fail(f"{text!r} is not a duration. Write it like 30s, 15m, 1h30m or never.")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in parts)


def timeout(value: Value) -> float:
    return duration(value) or value.fail("0 could mean at once or never. Write a duration such as 30s, or never.")


def size(value: Value) -> int:
    """In bytes."""
    text = value.text().lower()
    match = _AMOUNT.fullmatch(text)
    if text != "0" and (match is None or match[2] not in _BYTES):
        value.fail(f"{text!r} is not a size. Give it a unit, like 512MiB or 24GiB.")
    return int(float(match[1]) * _BYTES.get(match[2], 0)) if match else 0


def budget(value: Value) -> int | Percent | None:
    text = value.text().lower()
    match = _AMOUNT.fullmatch(text)
    if match and match[2] == "%":
        return Percent(float(match[1])) if 0 < float(match[1]) <= 100 else value.fail("must be from 1% to 100%.")
    return None if text == "auto" else size(value) or value.fail("leaves no room for a model. Write auto, or a size.")


def source(value: Value) -> Source:
    return parse_source(value.text(), value.file.parent)


def folders(value: Value) -> tuple[Path, ...] | None:
    """None turns discovery off."""
    if not value.is_list and value.text().lower() in _FLAGS:
        return () if flag(value) else None
    return tuple((value.file.parent / os.path.expanduser(item.text())).absolute() for item in value.items())  # noqa: PTH111


def model_format(value: Value) -> Format:
    return Format(choice(list(Format))(value))


def preference(value: Value) -> tuple[str, ...]:
    return list_of(choice([*Format, "fastest"]))(value)


def key(value: Value) -> str:
    text = value.text()
    if not re.fullmatch(r"[!-~]+", text):
        value.fail("a key can't hold spaces or characters beyond ASCII. Check how it was pasted.")
    return text


def url(value: Value) -> str:
    text = value.text()
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"[!-~]+", text):
        value.fail("is not an http or https URL. Write it like http://studio.local:8000.")
    if parts.username is not None or parts.query or parts.fragment:
        value.fail("a server's URL takes no user, password or query. Put its key in `api_key`.")
    return text.rstrip("/")


def words(value: Value) -> tuple[str, ...]:
    """A list, or one line that is split as a shell would. Variables are read after the split."""
    try:
        literals = [item.literal() for item in value.items()] if value.is_list else shlex.split(value.literal())
    except ValueError as error:
        value.fail(f"{str(error).lower()}. Check its quotes.")
    expanded = (value.expand(word, keep="PORT") for word in literals if word != "\n")
    return tuple(os.path.expanduser(word) if word.startswith("~/") else word for word in expanded)  # noqa: PTH111


def command(value: Value) -> tuple[str, ...]:
    program, *arguments = words(value) or value.fail("is empty. Name a program.")
    if not value.is_list and (operators := {"|", "&&", "||", ";", ">", "2>&1", "&"}.intersection(arguments)):
        value.fail(f"no shell runs this, so `{min(operators)}` has no meaning. Wrap it in sh -c '...'.")
    return str((value.file.parent / program).absolute()) if "/" in program else program, *arguments


def environment(value: Value) -> dict[str, str]:
    entries = value.entries()
    for name, item in entries.items():
        if not name or "=" in name:
            item.fail("is not a variable's name. Write NAME: value.")
    return {name: item.expand(item.literal(), keep="PORT") for name, item in entries.items()}
