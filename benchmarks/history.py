"""How long a page of a history of a million requests takes. Exits 1 on a miss."""

import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from hostler.history import Store
from running import conclude, hostler
from support.records import record

ROWS = 1_000_000
DAYS = 29
QUERIES = (
    "limit=200",
    "limit=200&before=1000",
    "model=model-7",
    "model=rare",
    "id=r5",
    "outcome=worker_error",
    "since=1h",
    "key=key-1&model=model-7&machine=local",
    "key=key-1&model=rare",
    "search=model-7",
    "search=nothing-has-this",
)


def fill(file: Path) -> None:
    began = time.time() - DAYS * 86400
    with closing(Store(file)) as store:
        for start in range(0, ROWS, 10_000):
            store.add([made_up(number, began) for number in range(start, start + 10_000)])


def made_up(number: int, began: float) -> dict:
    return record(
        number,
        time=began + number * DAYS * 86400 / ROWS,
        model="rare" if number == 3 else f"model-{random.randrange(60)}",
        key=f"key-{random.randrange(5)}",
        outcome="worker_error" if number % 10_000 == 0 else "ok",
    )


def main() -> None:
    random.seed(0)
    slowest = 0
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "hostler/history.db")
        fill(file)
        print(f"{ROWS:,} rows take {file.stat().st_size >> 20} MiB")
        with hostler(state=Path(folder)) as http:
            for query in QUERIES:
                replies = [http.get(f"/hostler/requests?{query}") for _ in range(5)]
                milliseconds = median(reply.elapsed.total_seconds() for reply in replies) * 1000
                print(f"{query:40}{len(replies[0].json()['requests']):4} rows {milliseconds:6.1f} ms")
                slowest = max(slowest, milliseconds)
        for since in ("7d", "30d"):
            began = time.monotonic()
            command = [sys.executable, "-m", "hostler", "history", "--since", since]
            subprocess.run(command, env=os.environ | {"XDG_STATE_HOME": folder}, check=True, stdout=subprocess.DEVNULL)
            print(f"hostler history --since {since}: {time.monotonic() - began:.1f} s")
    conclude({f"a page takes {slowest:.0f} ms, under 100": slowest < 100})


if __name__ == "__main__":
    main()
