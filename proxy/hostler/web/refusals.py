"""Logs and counts the requests that are refused for who has sent them. No client can flood the log with those."""

import logging
import time
from collections import Counter

from starlette.types import Scope

from ..errors import HostlerError
from ..metrics import Metrics

log = logging.getLogger("hostler")

_QUIET_SECONDS = 60  # After a line, further refusals of its kind are only counted for so long.
_CODES = ("invalid_api_key", "invalid_token", "not_allowed", "host_not_allowed", "origin_not_allowed")


class Refusals:
    """A kind of refusal is an error's code and a key's name. Neither is a client's text, so there are few kinds."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._quiet_until: dict[tuple[str, str], float] = {}
        self._unlogged: Counter[tuple[str, str]] = Counter()

    def note(self, error: HostlerError, key_name: str, scope: Scope) -> None:
        """Takes any error, and ignores it unless it is a refusal."""
        if error.code not in _CODES or error.status not in (401, 403):
            return
        self._metrics.request_refused(error.code, key_name)
        kind = (error.code, key_name)
        now = time.monotonic()
        if now < self._quiet_until.get(kind, 0):
            self._unlogged[kind] += 1
            return
        self._quiet_until[kind] = now + _QUIET_SECONDS
        address, *_ = scope.get("client") or ["an unknown address"]
        with_key = f" with the key {key_name}" if key_name else ""
        unlogged = self._unlogged.pop(kind, 0)
        earlier = f", and {unlogged} more since the last such line" if unlogged else ""
        log.warning("refused a request from %s%s (%s)%s", address, with_key, error.code, earlier)
