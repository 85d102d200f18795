"""The workers: their states, the scheduler that decides about them, and the fleet that carries its plans out."""

from .fleet import Fleet
from .states import FAILURES, End, State, Worker
from .tickets import Estimate, Grant, Ticket

__all__ = ["FAILURES", "End", "Estimate", "Fleet", "Grant", "State", "Ticket", "Worker"]
