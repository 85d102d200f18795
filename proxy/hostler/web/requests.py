"""GET /hostler/requests: the requests that are running, and those of the history."""

import time
from collections.abc import Mapping
from typing import Any

from ..config import Rights
from ..durations import parse_duration
from ..errors import bad_request, not_an_admin
from ..fleet import Fleet
from ..fleet.explanations import explain_wait
from ..history import History, Query
from ..history.store import FILTERS
from ..relay import Meter, OpenMeters

_MAX_LIMIT = 1000
_MAX_RUNNING = 200
_PARAMETERS = (*FILTERS, "search", "since", "before", "limit")


class Requests:
    def __init__(self, history: History, meters: OpenMeters, fleet: Fleet) -> None:
        self._history = history
        self._meters = meters
        self._fleet = fleet

    async def as_json(self, parameters: Mapping[str, str], rights: Rights) -> dict[str, Any]:
        query = _read_query(parameters)
        if not rights.is_admin and query.equal.setdefault("key", rights.name) != rights.name:
            raise not_an_admin(rights.name)
        following = None
        if not rights.is_admin or any(name in parameters for name in _PARAMETERS):
            records, following = await self._history.page(query)
        else:
            records = self._history.recent()
        meters = [each for each in self._meters if rights.is_admin or each.sender.rights.name == rights.name]
        # In a long queue, those that run and those that have waited for the longest matter the most.
        meters.sort(key=lambda meter: (meter.worker is None, meter.sender.is_background, meter.arrived))
        return {
            "requests": records,
            "next": following,
            "running": [self._running(meter, rights) for meter in meters[:_MAX_RUNNING]],
            "history_problem": self._history.problem if rights.is_admin else None,
        }

    def _running(self, meter: Meter, rights: Rights) -> dict[str, Any]:
        progress = meter.progress()
        sender = meter.sender
        return {
            "id": sender.request_id,
            "api": meter.api,
            "key": sender.rights.name,
            "client": sender.client,
            "priority": "background" if sender.is_background else "interactive",
            "model": meter.model,
            "worker": meter.worker.id if meter.worker else None,
            "phase": "paused" if meter.is_paused else progress.phase,
            "share": progress.share,
            "waits_for": self._waits_for(meter, names_others=rights.is_admin),
            "age_seconds": time.monotonic() - meter.arrived,
            "output_chunks": meter.output_chunks,
        }

    def _waits_for(self, meter: Meter, names_others: bool) -> str | None:
        if meter.waiting_for:
            return explain_wait(meter.waiting_for, self._fleet.snapshot, names_others)
        if meter.worker and not meter.on_worker:
            return f"room in the context of {meter.worker.id}"
        return None


def _read_query(parameters: Mapping[str, str]) -> Query:
    seconds = parse_duration(parameters.get("since", "forever"))
    if seconds is None:
        raise bad_request("`since` must be a duration, such as 90m, 12h or 7d.", "since")
    limit = _whole_number(parameters, "limit")
    if limit is not None and not 0 < limit <= _MAX_LIMIT:
        raise bad_request(f"`limit` must be from 1 to {_MAX_LIMIT}.", "limit")
    return Query(
        equal={name: parameters[name] for name in FILTERS if name in parameters},
        text=parameters.get("search", "").strip()[:200],
        since=max(time.time() - seconds, 0),
        before=_whole_number(parameters, "before"),
        limit=limit or Query.limit,
    )


def _whole_number(parameters: Mapping[str, str], name: str) -> int | None:
    text = parameters.get(name)
    if text is not None and not (text.isdecimal() and len(text) < 19):
        raise bad_request(f"`{name}` must be a whole number.", name)
    return None if text is None else int(text)
