"""The history's file: its schema, and how rows are added, found and deleted. All of it blocks."""

import json
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec

from ..state import state_folder

SCHEMA_VERSION = 1
MAX_BYTES = 2**30

_BUSY_SECONDS = 2  # Another Hostler's write is waited for this long.
# Each statement gives up the GIL and must win it back from the event loop, which costs more than a row does.
_ROWS_PER_INSERT = 30
_ROWS_PER_DELETE = 5000  # Another Hostler can't write meanwhile, so each delete is kept short.
_ROWS_PER_SEARCH = 40_000  # A page looks at so many rows, unless an index finds them.

# The fields of a record's JSON, each with its column's type.
_COLUMNS = {
    **dict.fromkeys(("id", "api", "key", "client", "priority", "asked_name", "model"), "TEXT"),
    **dict.fromkeys(("format", "worker", "machine", "reason", "outcome", "error", "error_message"), "TEXT"),
    **dict.fromkeys(("cache_source", "cache_miss"), "TEXT"),
    **dict.fromkeys(("time", "ttft_seconds", "tokens_per_second"), "REAL"),
    **dict.fromkeys(("status", "prompt_tokens", "cached_tokens", "output_tokens", "reread_tokens"), "INTEGER"),
    **dict.fromkeys(("changed_message", "dropped_messages"), "INTEGER"),
}
_PHASES = ("queue", "load", "prefill", "decode")
_JSON_COLUMNS = ("predicted_seconds", "attempts")
_INDEXED = ("id", "key", "model", "outcome")
_SEARCHED = ("id", "key", "client", "asked_name", "model", "worker", "api", "outcome", "error", "error_message")

FILTERS = (*_INDEXED, "machine", "priority", "api")

_ALL_COLUMNS = {**_COLUMNS, **dict.fromkeys(_PHASES, "REAL"), **dict.fromkeys(_JSON_COLUMNS, "TEXT")}
_SCHEMA = (
    f"CREATE TABLE requests (number INTEGER PRIMARY KEY, {', '.join(map(' '.join, _ALL_COLUMNS.items()))})",
    *(f"CREATE INDEX by_{name} ON requests ({name})" for name in ("time", *_INDEXED)),
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)
_INSERT = f"INSERT INTO requests ({', '.join(_ALL_COLUMNS)}) VALUES "
_ROW = f"({', '.join('?' * len(_ALL_COLUMNS))})"
_plain_values = itemgetter(*_COLUMNS)

Record = dict[str, Any]


class HistoryError(Exception):
    """The history can't be used, for a reason that is not SQLite's."""


def history_file() -> Path:
    return state_folder() / "history.db"


@dataclass(frozen=True)
class Query:
    """Which records are wanted. A page has the newest of them."""

    equal: dict[str, str]  # By the names in FILTERS.
    text: str = ""
    since: float = 0  # As Unix time.
    before: int | None = None  # The `next` of an earlier page.
    limit: int = 200


class Store:
    """One connection, which only the thread that made it may use."""

    def __init__(self, file: Path | None, read_only: bool = False) -> None:
        """Without a file, it is in memory."""
        if file and not read_only:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Closing a descriptor of a file drops the process's locks on it, so one that exists is left alone.
            if not file.exists():
                file.touch(mode=0o600)
        self.db = sqlite3.connect(file or ":memory:", timeout=_BUSY_SECONDS, isolation_level=None)
        self.db.row_factory = sqlite3.Row
        try:
            version = self._value("PRAGMA user_version")
            if version > SCHEMA_VERSION:
                raise HistoryError(f"it has version {version}, and this Hostler reads {SCHEMA_VERSION}. Upgrade it")
            self.is_empty = version == 0
            if not read_only:
                self._prepare()
        except BaseException:
            self.db.close()
            raise

    def _prepare(self) -> None:
        # With a write-ahead log, readers never hold up a writer. A power cut then costs at most the latest rows.
        self.db.execute("PRAGMA journal_mode = WAL")
        self.db.execute("PRAGMA synchronous = NORMAL")
        self.db.execute("PRAGMA cache_size = -512")
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            # Another Hostler may have been quicker.
            if self._value("PRAGMA user_version") == 0:
                for statement in _SCHEMA:
                    self.db.execute(statement)

    def close(self) -> None:
        self.db.close()

    def add(self, records: Sequence[Record]) -> None:
        rows = [_row_of(record) for record in records]
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            for start in range(0, len(rows), _ROWS_PER_INSERT):
                batch = rows[start : start + _ROWS_PER_INSERT]
                self.db.execute(_INSERT + ", ".join([_ROW] * len(batch)), list(chain.from_iterable(batch)))

    def trim(self, max_age: float, max_bytes: int) -> bool:
        """Deletes some of what is too old or too much, and says whether there is more of that."""
        oldest = "SELECT number FROM requests WHERE time < ? ORDER BY time LIMIT ?"
        delete = f"DELETE FROM requests WHERE number IN ({oldest})"
        used_pages = self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")
        page_bytes = self._value("PRAGMA page_size")
        if used_pages * page_bytes > max_bytes:
            # A page holds several rows, so this deletes less than the excess, and the next call deletes more.
            excess_rows = used_pages - max_bytes // page_bytes
            return self.db.execute(delete, (float("inf"), min(excess_rows, _ROWS_PER_DELETE))).rowcount > 0
        return self.db.execute(delete, (time.time() - max_age, _ROWS_PER_DELETE)).rowcount == _ROWS_PER_DELETE

    def page(self, query: Query) -> tuple[list[Record], int | None]:
        """Returns the newest matches, oldest first, and the `before` of the next page if there may be one."""
        first = self._value("SELECT number FROM requests WHERE time >= ? ORDER BY time LIMIT 1", query.since)
        if first is None:
            return [], None
        before = query.before or self._value("SELECT max(number) FROM requests") + 1
        # Two Hostlers' rows are only nearly in the order of their times.
        first = max(first - _ROWS_PER_DELETE, self._value("SELECT min(number) FROM requests"))
        is_indexed = not query.text and (query.equal.keys() <= set(_INDEXED) and len(query.equal) <= 1)
        start = first if is_indexed else max(first, before - _ROWS_PER_SEARCH)

        # The plus keeps SQLite from using the index of times, which is not in the order that is wanted.
        conditions = ["number >= ?", "number < ?", "+time >= ?", *(f"{name} = ?" for name in query.equal)]
        values = [start, before, query.since, *query.equal.values()]
        if query.text:
            conditions.append(f"instr(lower(printf('{' %s' * len(_SEARCHED)}', {', '.join(_SEARCHED)})), lower(?))")
            values.append(query.text)
        statement = f"SELECT * FROM requests WHERE {' AND '.join(conditions)} ORDER BY number DESC LIMIT ?"
        rows = self.db.execute(statement, [*values, query.limit]).fetchall()
        reached = rows[-1]["number"] if len(rows) == query.limit else start
        return [record_of(row) for row in reversed(rows)], reached if reached > first else None

    def _value(self, statement: str, *values: object) -> Any:
        row = self.db.execute(statement, values).fetchone()
        return row[0] if row else None


def _row_of(record: Record) -> list[object]:
    if not (record["model"].isascii() and record["asked_name"].isascii()):
        # A name that comes from a file's may hold bytes which are not text.
        record = json.loads(json.dumps(record, ensure_ascii=False).encode(errors="replace"))
    documents = [msgspec.json.encode(record[name]).decode() for name in _JSON_COLUMNS]
    return [*_plain_values(record), *record["seconds"].values(), *documents]


def record_of(row: sqlite3.Row) -> Record:
    record = {name: row[name] for name in _COLUMNS}
    record["seconds"] = {name: row[name] for name in _PHASES}
    for name in _JSON_COLUMNS:
        record[name] = msgspec.json.decode(row[name])
    return record
