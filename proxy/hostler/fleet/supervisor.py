"""The one interface between the fleet and a worker of any kind.

Each worker has a supervisor, which does the I/O that its kind needs: process_supervisor.py for a process that Hostler
starts, and server_supervisor.py for a model on an attached server. A supervisor changes no state. It reports what
happens, and the fleet decides what that means.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ..caches import PromptCache
from ..upstream.upstream import Upstream
from .states import Worker


@dataclass(frozen=True)
class Fault:
    """What went wrong with a worker that has ended."""

    text: str  # It completes "the worker ...".
    died: bool = False  # Its process ended without being told to.
    may_be_chance: bool = False  # Another start may well go differently.
    gave_up: bool = False  # Its process exited or aborted, as opposed to being killed or frozen.
    lacks_file: bool = False  # Its program or its model is no longer on the disk.


class Supervisor(Protocol):
    """What the fleet and the watchdog can ask of a worker's supervisor."""

    def start(self) -> None:
        """Begins to look after the worker. It reports `connected`, and for a worker that loads, `became_ready`."""

    def check(self) -> None:
        """Finds out whether the worker still works after a failure, and reports `checked`."""

    async def time_without_work(self, silent_seconds: float) -> float | None:
        """Looks for a sign that a worker which has been silent for so long is at least computing.

        It returns None if there is one. Otherwise it returns the seconds that it waited for one, which may be 0.
        """

    def stop(self) -> None:
        """Ends the worker, and reports `ended`."""

    async def wait_until_ended(self) -> None: ...


class Reports(Protocol):
    """What a supervisor can tell the fleet."""

    def connected(self, worker: Worker, upstream: Upstream, pid: int | None = None) -> None:
        """This is how to reach the worker."""

    def equipped(self, worker: Worker, concurrency: int, cache: PromptCache) -> None:
        """The worker's engine has said how many requests it runs at once, and these are its slots."""

    def became_ready(self, worker: Worker) -> None:
        """The worker has produced its first token."""

    def missed_probe(self, worker: Worker) -> None:
        """The worker was idle, and did not answer."""

    def checked(self, worker: Worker, works: bool) -> None:
        """This is the outcome of `check`."""

    def ending(self, worker: Worker) -> None:
        """The worker has died or is being stopped, and still holds its memory."""

    def ended(self, worker: Worker, fault: Fault | None = None, last_output: Sequence[str] = ()) -> None:
        """The worker is gone. This comes exactly once. There is no `fault` if it stopped as it was asked to."""
