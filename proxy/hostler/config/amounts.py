"""Readers for numbers, durations and sizes."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ..durations import parse_duration
from .document import Value

# Three digits after a point are refused, because 32.000 means thirty-two thousand in many countries.
_WHOLE_NUMBER = re.compile(r"(?P<number>\d{1,12})(?:\.00?)?\s*(?P<kilo>k?)")
_SIZE = re.compile(r"(?P<number>\d{1,15}(?:\.\d+)?|\.\d+)\s*(?P<unit>[a-z%]+)")
_BYTES_PER_UNIT = {
    **dict.fromkeys(("b", "byte", "bytes"), 1),
    **dict.fromkeys(("kb", "kilobyte", "kilobytes"), 1000),
    **dict.fromkeys(("mb", "megabyte", "megabytes"), 1000**2),
    **dict.fromkeys(("gb", "gigabyte", "gigabytes"), 1000**3),
    **dict.fromkeys(("tb", "terabyte", "terabytes"), 1000**4),
    **dict.fromkeys(("k", "ki", "kib", "kibibyte", "kibibytes"), 1024),
    **dict.fromkeys(("m", "mi", "mib", "mebibyte", "mebibytes"), 1024**2),
    **dict.fromkeys(("g", "gi", "gib", "gibibyte", "gibibytes"), 1024**3),
    **dict.fromkeys(("t", "ti", "tib", "tebibyte", "tebibytes"), 1024**4),
}


@dataclass(frozen=True)
class Percent:
    """A share of the machine's memory, above 0 and up to 100."""

    value: float


def whole(least: int, most: int) -> Callable[[Value], int]:
    """Returns a reader of a whole number within these bounds. A `k` multiplies by 1,024."""

    def read(value: Value) -> int:
        problem = f"{value.text()!r} is not a whole number from {least} to {most}."
        match = _WHOLE_NUMBER.fullmatch(_normalized(value))
        if match is None:
            value.fail(problem)
        number = int(match["number"])
        if match["kilo"]:
            number *= 1024
        if not least <= number <= most:
            value.fail(problem)
        return number

    return read


def or_auto(read: Callable[[Value], int]) -> Callable[[Value], int | None]:
    """Returns a reader that also takes `auto`, which it reads as None."""
    return lambda value: None if _normalized(value) == "auto" else read(value)


def duration(value: Value) -> float:
    """Reads a duration, in seconds. `never` is infinity."""
    seconds = parse_duration(_normalized(value))
    if seconds is None:
        value.fail(f"{value.text()!r} is not a duration. Write it like 30s, 15m, 1h30m or never.")
    return seconds


def retention(value: Value) -> float:
    """Reads how long something is kept, in seconds. `forever` is infinity."""
    text = _normalized(value)
    if text in ("0", "off", "false", "no", "none"):
        return 0
    # Taken as they are elsewhere, `30` would delete all but half a minute, and `never` would keep everything.
    if text == "never" or not re.search("[a-z]", text):
        value.fail(f"{value.text()!r} is unclear here. Write it like 30d, or forever, or 0 to keep nothing.")
    return duration(value)


def timeout(value: Value) -> float:
    """Reads a duration that may not be 0."""
    seconds = duration(value)
    if seconds == 0:
        value.fail("0 could mean at once or never. Write a duration such as 30s, or never.")
    return seconds


def size(value: Value) -> int:
    """Reads a size, in bytes."""
    text = _normalized(value)
    if text in ("0", "off", "false", "no"):
        return 0
    match = _SIZE.fullmatch(text)
    if match is None or match["unit"] not in _BYTES_PER_UNIT:
        value.fail(f"{value.text()!r} is not a size. Give it a unit, like 512MiB or 24GiB.")
    return int(float(match["number"]) * _BYTES_PER_UNIT[match["unit"]])


def budget(value: Value) -> int | Percent | None:
    """Reads the memory budget: a size, a percentage, or None for `auto`."""
    text = _normalized(value)
    if text == "auto":
        return None
    match = _SIZE.fullmatch(text)
    if match and match["unit"] == "%":
        percent = float(match["number"])
        if not 0 < percent <= 100:
            value.fail("must be from 1% to 100%.")
        return Percent(percent)
    if size(value) == 0:
        value.fail("leaves no room for a model. Write auto, or a size.")
    return size(value)


def _normalized(value: Value) -> str:
    """Returns the text in lower case, and without separators of thousands."""
    text = re.sub(r"(?<=\d)_(?=\d)", "", value.text().lower())
    if text.startswith("0,"):  # This is a decimal comma. It stays, so that the number is refused.
        return text
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)
