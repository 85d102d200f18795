"""Sums the history up: who used what, what was slow, and what the caches saved."""

from typing import Any

from .store import Record, Store, record_of

_SLOWEST_SHOWN = 5
_FAILED = "outcome NOT IN ('ok', 'cancelled')"
_HAS_PREFILL = "ttft_seconds IS NOT NULL AND outcome = 'ok' AND prompt_tokens > cached_tokens"

# One pass gives each combination's sums, from which any grouping can be added up.
_SUMS = f"""
    SELECT model, key, coalesce(machine, '') AS machine, cache_miss,
        count(*) AS requests,
        sum({_FAILED}) AS errors,
        total(prompt_tokens) AS prompt_tokens,
        total(cached_tokens) AS cached_tokens,
        total(output_tokens) AS output_tokens,
        total(reread_tokens) AS reread_tokens,
        total(ttft_seconds) AS ttft_seconds,
        count(ttft_seconds) AS timed_requests,
        total(tokens_per_second) AS speeds,
        count(tokens_per_second) AS speed_count,
        total(prefill) FILTER (WHERE {_HAS_PREFILL}) AS prefill_seconds,
        total(prompt_tokens - cached_tokens) FILTER (WHERE {_HAS_PREFILL}) AS prefilled_tokens
    FROM requests WHERE +time >= ? GROUP BY 1, 2, 3, 4
"""
# Background requests are meant to wait, so they are not listed as slow.
_SLOWEST = """
    SELECT * FROM requests WHERE +time >= ? AND priority = 'interactive'
    ORDER BY queue + load + prefill DESC LIMIT ?
"""


def summarize(store: Store | None, since: float, by: str) -> dict[str, Any]:
    """`by` is model, key or machine. Without a store, the summary is empty."""
    sums = store.db.execute(_SUMS, (since,)).fetchall() if store else []
    slowest = store.db.execute(_SLOWEST, (since, _SLOWEST_SHOWN)).fetchall() if store else []
    groups = [_group(name, rows) for name, rows in _grouped(sums, by).items()]
    reread = {miss: _total(rows, "reread_tokens") for miss, rows in _grouped(sums, "cache_miss").items()}
    return {
        "since": since,
        "by": by,
        "groups": sorted(groups, key=lambda group: -group["requests"]),
        "slowest": [record_of(row) for row in slowest],
        "caches": {
            "prompt_tokens": _total(sums, "prompt_tokens"),
            "cached_tokens": _total(sums, "cached_tokens"),
            "saved_seconds": sum(map(_saved_seconds, _grouped(sums, "model").values())),
            "reread_tokens": {miss: tokens for miss, tokens in reread.items() if tokens},
        },
    }


def _group(name: str, rows: list[Any]) -> Record:
    counts = ("requests", "errors", "prompt_tokens", "cached_tokens", "output_tokens")
    return {
        "name": name,
        **{count: _total(rows, count) for count in counts},
        "mean_ttft_seconds": _ratio(rows, "ttft_seconds", "timed_requests"),
        "mean_tokens_per_second": _ratio(rows, "speeds", "speed_count"),
        "models": sorted({row["model"] for row in rows} - {""}),
        "keys": sorted({row["key"] for row in rows} - {""}),
    }


def _saved_seconds(rows_of_one_model: list[Any]) -> float:
    """Estimates the prefill that the cached tokens would have taken, at the speed of those that were read."""
    seconds_per_token = _ratio(rows_of_one_model, "prefill_seconds", "prefilled_tokens") or 0
    return _total(rows_of_one_model, "cached_tokens") * seconds_per_token


def _grouped(rows: list[Any], column: str) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for row in rows:
        groups.setdefault(row[column], []).append(row)
    return groups


def _total(rows: list[Any], column: str) -> int:
    return round(sum(row[column] for row in rows))


def _ratio(rows: list[Any], dividend: str, divisor: str) -> float | None:
    count = _total(rows, divisor)
    return sum(row[dividend] for row in rows) / count if count else None
