"""What a plan can tell the fleet to do."""

from dataclasses import dataclass

from ..errors import HostlerError
from .states import Pool, Waiter, Worker


@dataclass(slots=True)
class Grant:
    waiter: Waiter
    worker: Worker
    reason: str


@dataclass(slots=True)
class Reject:
    waiter: Waiter
    error: HostlerError


@dataclass(slots=True)
class Start:
    pool: Pool


@dataclass(slots=True)
class Drain:
    """Give it no more requests."""

    worker: Worker


@dataclass(slots=True)
class Stop:
    worker: Worker


@dataclass(slots=True)
class Wake:
    """Plan again then."""

    at: float


Action = Grant | Reject | Start | Drain | Stop | Wake
