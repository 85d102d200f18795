"""How fast each variant is: from `hostler bench`'s stored results, and then from live requests."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

FORMAT_VERSION = 1

_TYPICAL = 500, 250  # tokens that a request reads beyond its cache, and writes
_WEIGHT = 0.2  # of a new measurement


@dataclass(slots=True)
class Speed:
    """Seconds a token, for a request that has its worker to itself; 0 where unknown."""

    prefill: float = 0
    decode: float = 0

    def note(self, prefill: float, decode: float) -> None:
        self.prefill, self.decode = _blend(self.prefill, prefill), _blend(self.decode, decode)

    def seconds(self, with_prefill: bool) -> float:
        return self.prefill * _TYPICAL[0] * with_prefill + self.decode * _TYPICAL[1]


def _blend(old: float, new: float) -> float:
    return old + (new - old) * _WEIGHT if old and new else old or new


class _Level(msgspec.Struct):
    concurrency: int
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None


class _Result(msgspec.Struct):
    levels: list[_Level]


class _File(msgspec.Struct):
    version: int
    results: dict[str, dict[str, Any]]


def results_file() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "hostler" / "bench.json"


def read_results() -> dict[str, dict[str, Any]]:
    """By their variants' keys. Raises ValueError or OSError for a file that is there but can't be used."""
    try:
        stored = msgspec.json.decode(results_file().read_bytes(), type=_File)
    except FileNotFoundError:
        return {}
    except msgspec.DecodeError:
        raise ValueError("it is damaged. Delete it") from None
    if stored.version > FORMAT_VERSION:
        raise ValueError("it is from a newer Hostler")
    return stored.results


def add_results(results: dict[str, dict[str, Any]]) -> None:
    file, merged = results_file(), _File(FORMAT_VERSION, read_results() | results)
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(f".{os.getpid()}")
    partial.write_bytes(msgspec.json.format(msgspec.json.encode(merged)))
    partial.replace(file)


def stored_speeds() -> dict[str, Speed]:
    speeds = {}
    for key, result in read_results().items():
        for level in (each for each in msgspec.convert(result, _Result).levels if each.concurrency == 1):
            rates = (level.prefill_tokens_per_second, level.decode_tokens_per_second)
            speeds[key] = Speed(*(1 / rate if rate and rate > 0 else 0 for rate in rates))
    return speeds
