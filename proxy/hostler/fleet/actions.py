"""What a plan can tell the fleet to do."""

from dataclasses import dataclass

from ..errors import HostlerError
from .states import Worker, WorkerGroup
from .tickets import Grant, Waiter


@dataclass(slots=True)
class Admit:
    """Let a waiting request run on a worker."""

    waiter: Waiter
    grant: Grant


@dataclass(slots=True)
class Reject:
    """End a request's wait with an error."""

    waiter: Waiter
    error: HostlerError


@dataclass(slots=True)
class Start:
    """Start one more worker of a variant."""

    group: WorkerGroup


@dataclass(slots=True)
class Drain:
    """Give a worker no more requests, because its memory is needed."""

    worker: Worker


@dataclass(slots=True)
class Stop:
    """Stop a worker that has no requests."""

    worker: Worker


@dataclass(slots=True)
class Wake:
    """Plan again at this time, even if nothing happens."""

    at: float


Action = Admit | Reject | Start | Drain | Stop | Wake
