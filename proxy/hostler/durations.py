"""The parser of durations, for the config and for requests."""

import math
import re

_SECONDS_PER_UNIT = {
    "ns": 1e-9,
    **dict.fromkeys(("us", "µs"), 1e-6),
    **dict.fromkeys(("ms", "msec", "msecs", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
_NEVER = ("never", "forever", "infinite", "inf", ".inf")
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
# A number and its unit, with the comma or the "and" that may join them to the next number.
_PART = re.compile(rf"({_NUMBER})\s*([a-zµ]+)(?:,?\s+(?:and\s+)?(?=\d)|\s*)")


def parse_duration(text: str) -> float | None:
    """Returns the seconds in a text such as `90`, `1h30m` or `2 days`, or None if it is not a duration.

    `never` is infinity. Only a number that stands alone may leave out its unit, because `1h30` is unclear.
    """
    text = text.lower()
    if text in _NEVER:
        return math.inf
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts = _PART.findall(text)
    leftover = _PART.sub("", text)
    if leftover or not parts or any(unit not in _SECONDS_PER_UNIT for _, unit in parts):
        return None
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
