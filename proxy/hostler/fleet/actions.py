"""What a plan can tell the fleet to do."""

from dataclasses import dataclass

from ..errors import HostlerError
from .states import Worker, WorkerGroup
from .tickets import Estimate, Grant, Waiter


@dataclass(slots=True)
class Admit:
    """Let a waiting request run on a worker."""

    waiter: Waiter
    grant: Grant
    is_turn: bool = False  # It is a background request that has waited for so long that it may not be paused at once.


@dataclass(slots=True)
class Pause:
    """Ask a background request to leave its worker, and to wait again."""

    grant: Grant


@dataclass(slots=True)
class Reject:
    """End a request's wait with an error."""

    waiter: Waiter
    error: HostlerError


@dataclass(slots=True)
class Predict:
    """Note what is expected for a request that has to wait, for its record."""

    waiter: Waiter
    group: WorkerGroup
    estimate: Estimate


@dataclass(slots=True)
class Regret:
    """Note that a request loses so many seconds because this variant is not loaded."""

    group: WorkerGroup
    seconds: float


@dataclass(slots=True)
class Start:
    """Start one more worker of a variant."""

    group: WorkerGroup


@dataclass(slots=True)
class Drain:
    """Give a worker no more requests, because its memory is needed."""

    worker: Worker
    for_group: WorkerGroup


@dataclass(slots=True)
class Stop:
    """Stop a worker that has no requests."""

    worker: Worker


@dataclass(slots=True)
class Wake:
    """Plan again at this time, even if nothing happens."""

    at: float


Action = Admit | Pause | Reject | Predict | Regret | Start | Drain | Stop | Wake
