"""Workers, their states, and their groups. Only the fleet changes these; the scheduler and the relay read them."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING

from ..caches import PromptCache, PromptFingerprint
from ..errors import HostlerError
from ..speeds import Speed
from ..upstream.feed import FarState
from ..upstream.upstream import Upstream
from ..variants import Variant

if TYPE_CHECKING:
    from .tickets import Grant


class State(StrEnum):
    STARTING = "starting"  # It has yet to produce a token.
    READY = "ready"
    CHECKING = "checking"  # It failed a request or a probe, and takes no request until its supervisor has checked it.
    FAILING = "failing"  # It failed several requests in a row, and is out of rotation until a trial request succeeds.
    DOWN = "down"  # Its server can't be reached, or doesn't list its model now.
    DRAINING = "draining"  # It finishes its requests, and then stops.
    STOPPING = "stopping"
    GONE = "gone"


class End(StrEnum):
    """Why a worker's process ended. The values are the `reason` label of its metric."""

    IDLE = "idle"
    EVICTED = "evicted"
    UNLOADED = "unloaded"
    RECONFIGURED = "reconfigured"  # Its variant changed or went, or `replicas` or `memory` was lowered.
    SHUTDOWN = "shutdown"
    CRASHED = "crashed"
    HUNG = "hung"
    UNHEALTHY = "unhealthy"  # It ran, but gave no token when it was checked.
    START_FAILED = "start_failed"


FAILURES = (End.CRASHED, End.HUNG, End.UNHEALTHY, End.START_FAILED)
SERVING = (State.READY, State.FAILING)
LEAVING = (State.DRAINING, State.STOPPING)
_WAYS_OUT = {*LEAVING, State.GONE}  # A process may exit in any state.
TRANSITIONS = {
    State.STARTING: {State.READY, *_WAYS_OUT},
    State.READY: {State.CHECKING, State.FAILING, State.DOWN, *_WAYS_OUT},
    State.CHECKING: {State.READY, State.FAILING, *_WAYS_OUT},
    State.FAILING: {State.READY, State.CHECKING, State.DOWN, *_WAYS_OUT},
    State.DOWN: {State.READY, *_WAYS_OUT},
    State.DRAINING: {State.STOPPING, State.GONE},
    State.STOPPING: {State.GONE},
    State.GONE: set(),
}


@dataclass(eq=False)
class WorkerGroup:
    """The workers of one variant, and the record of starting them. Times are on the monotonic clock."""

    variant: Variant
    workers: list["Worker"] = field(default_factory=list)
    speed: Speed = field(default_factory=Speed)
    wanted: int = 0  # How many workers should run even if no request waits: preloads, and restarts after a crash.
    failures: int = 0  # Crashes and failed starts in a row.
    failed_at: float = float("-inf")
    backoff_until: float = 0
    start_error: HostlerError | None = None  # It is set for as long as the last start is one that failed.
    lost_loads: int = 0  # The starts in a row that died, perhaps by chance, and were made again at once.
    drained_at: float = 0  # When one of its workers last had to leave.
    retired: bool = False  # The catalog no longer has the variant.
    forgone_seconds: float = 0  # What requests have lost on slower machines since it was last loaded.
    background_ran_at: float = float("-inf")  # When a background request last left one of its workers.
    last_cache: PromptCache | None = None  # That of its latest worker, which knows what is on the disk.

    def saved_bytes(self, prompt: PromptFingerprint) -> int:
        """Returns how much of a prompt is in a saved cache of the same conversation."""
        return self.last_cache.saved_match(prompt) if self.last_cache else 0

    @property
    def staying(self) -> int:
        """How many of its workers are not on their way out."""
        return sum(1 for worker in self.workers if worker.state not in LEAVING)


@dataclass(eq=False)
class Worker:
    """One running copy of a variant: a process that Hostler started, or a model on an attached server."""

    id: str
    group: WorkerGroup = field(repr=False)
    state: State
    last_used: float
    upstream: Upstream = field(init=False, repr=False)  # It is set before the worker is first ready.
    cache: PromptCache = field(default_factory=PromptCache, repr=False)
    reported_concurrency: int | None = None  # How many requests its engine says that it runs at once.
    pid: int | None = None
    started_at: float = 0
    ready_at: float | None = None
    interactive_at: float = float("-inf")  # When an interactive request last left it.
    in_flight: int = 0
    grants: list["Grant"] = field(default_factory=list, repr=False)  # Those of the requests in flight.
    far: FarState | None = None  # How it is, if it is a variant of another Hostler that has said so.
    absence: str | None = None  # Why that Hostler is down, in a whole sentence.
    exclusive: bool = False  # Its one request needs it alone.
    keep_alive: float | None = None  # What its last request asked for in place of `idle_unload`.
    strikes: int = 0  # Failed requests in a row.
    trial_at: float = 0  # When it may have a trial request, if it is failing.
    end: End | None = None  # Why the fleet has it leave, once it does.

    @property
    def variant(self) -> Variant:
        return self.group.variant

    @property
    def faulty(self) -> bool:
        """Whether it is being stopped for a fault, which counts as a crash."""
        return self.end in FAILURES

    @property
    def log_fields(self) -> dict[str, str]:
        """The `extra` of a log line about it, by which the line is filed under its model."""
        return {"model": self.variant.model}

    @property
    def concurrency(self) -> int | None:
        """How many requests it may have at once. None means no limit."""
        configured = self.variant.concurrency
        reported = self.far.slots if self.far else self.reported_concurrency
        if configured and reported:
            return min(configured, reported)
        return configured or reported

    @property
    def idle_until(self) -> float:
        """When it is to be stopped, if no request comes first."""
        stay = self.variant.settings.idle_unload if self.keep_alive is None else self.keep_alive
        return self.last_used + stay

    def become(self, state: State) -> None:
        if state is not self.state and state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"{self.id} can't go from {self.state} to {state}")
        self.state = state
