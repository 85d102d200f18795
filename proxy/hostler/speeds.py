"""How fast each variant is. The figures start from `hostler bench`'s stored results, and follow live requests."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from .state import state_folder

FORMAT_VERSION = 1
# These stand in until a variant has been measured. The first two are the seconds for each token.
USUAL_PREFILL = 0.002
USUAL_DECODE = 0.03
USUAL_REPLY_TOKENS = 250
_USUAL_SLOWDOWN = 0.3
_LEAST_SLOWDOWN = 0.02

# Variants are compared on a typical request, which prefills this many uncached tokens and generates this many.
_TYPICAL_PREFILL_TOKENS = 500
_TYPICAL_DECODE_TOKENS = 250
_NEW_WEIGHT = 0.2  # The weight of a new measurement in the moving average.


@dataclass(slots=True)
class Speed:
    """A variant's seconds per token, for a request that has its worker to itself. A figure is 0 if it is unknown."""

    prefill: float = 0
    decode: float = 0
    load: float = 0  # The seconds from a worker's start to its first token.
    slowdown: float = _USUAL_SLOWDOWN  # What each further request adds to a token's time, as a share of that.
    reply_tokens: float = 0  # The length of its usual reply.

    def slowdown_beside(self, neighbours: float) -> float:
        """Returns how many times as long a token takes beside so many other requests."""
        return 1 + self.slowdown * max(neighbours, 0)

    def note_reply(self, tokens: int) -> None:
        self.reply_tokens = _moving_average(self.reply_tokens, tokens)

    def note_shared(self, prefill: float, decode: float, neighbours: float) -> None:
        """Adds the measurement of a request that had company. By itself it would have been at least as fast."""
        if prefill:
            self.prefill = min(self.prefill or prefill, prefill)
        if decode and not self.decode:
            self.decode = decode / self.slowdown_beside(neighbours)
        elif decode and neighbours:
            self.decode = min(self.decode, decode)
            slowdown = (decode / self.decode - 1) / neighbours
            self.slowdown = _moving_average(self.slowdown, min(max(slowdown, _LEAST_SLOWDOWN), 1))

    def note_load(self, seconds: float) -> None:
        self.load = _moving_average(self.load, seconds)

    def note(self, prefill: float, decode: float) -> None:
        """Adds a measurement to the averages. A figure of 0 was not measured, and changes nothing."""
        self.prefill = _moving_average(self.prefill, prefill)
        self.decode = _moving_average(self.decode, decode)

    def seconds(self, with_prefill: bool) -> float:
        """Returns how long a typical request takes, with or without its prefill."""
        seconds = self.decode * _TYPICAL_DECODE_TOKENS
        if with_prefill:
            seconds += self.prefill * _TYPICAL_PREFILL_TOKENS
        return seconds


def _moving_average(old: float, new: float) -> float:
    if not old:
        return new
    if not new:
        return old
    return old + (new - old) * _NEW_WEIGHT


class _Level(msgspec.Struct):
    """A bench's figures at one level of concurrency."""

    concurrency: int
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None


class _Result(msgspec.Struct):
    """The part of one variant's bench result that is read here."""

    levels: list[_Level]


class _File(msgspec.Struct, omit_defaults=True):
    """The contents of bench.json. Both its tables go by the variants' keys."""

    version: int
    results: dict[str, dict[str, Any]]
    tunings: dict[str, dict[str, Any]] = {}  # What `--tune` found. Each one's `speculate` is the winner.


def results_file() -> Path:
    """Returns the path at which `hostler bench` stores its results."""
    return state_folder() / "bench.json"


def _read() -> _File:
    """Returns what is stored. It raises ValueError or OSError for a file that is there but can't be used."""
    try:
        stored = msgspec.json.decode(results_file().read_bytes(), type=_File)
    except FileNotFoundError:
        return _File(FORMAT_VERSION, {})
    except msgspec.DecodeError:
        raise ValueError("it is damaged. Delete it") from None
    if stored.version > FORMAT_VERSION:
        raise ValueError("it is from a newer Hostler")
    return stored


def add_results(results: dict[str, dict[str, Any]]) -> None:
    """Stores bench results, in the place of any earlier ones for the same variants."""
    stored = _read()
    stored.results |= results
    _write(stored)


def add_tunings(tunings: dict[str, dict[str, Any]]) -> None:
    """Stores what `--tune` found, in the place of what it found before for the same variants."""
    stored = _read()
    stored.tunings |= tunings
    _write(stored)


def stored_winners() -> dict[str, str]:
    """Returns the best value of `speculate` for each tuned variant, by its key. A damaged file has none."""
    try:
        tunings = _read().tunings
    except (OSError, ValueError):
        return {}  # The server warns of it as it starts.
    return {key: tuning["speculate"] for key, tuning in tunings.items() if isinstance(tuning.get("speculate"), str)}


def _write(stored: _File) -> None:
    file = results_file()
    file.parent.mkdir(parents=True, exist_ok=True)
    # The file is replaced in one step, so that no reader sees half of it.
    temporary = file.with_suffix(f".{os.getpid()}")
    temporary.write_bytes(msgspec.json.format(msgspec.json.encode(stored)))
    temporary.replace(file)


def stored_speeds() -> dict[str, Speed]:
    """Returns the speed that each benched variant had with one request at a time, by its key."""
    speeds = {}
    for key, result in _read().results.items():
        for level in msgspec.convert(result, _Result).levels:
            if level.concurrency == 1:
                speeds[key] = Speed(
                    prefill=_seconds_per_token(level.prefill_tokens_per_second),
                    decode=_seconds_per_token(level.decode_tokens_per_second),
                )
    return speeds


def _seconds_per_token(tokens_per_second: float | None) -> float:
    if tokens_per_second and tokens_per_second > 0:
        return 1 / tokens_per_second
    return 0
