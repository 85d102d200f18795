"""The workers: their states, the scheduler that decides about them, and the fleet that carries its plans out."""

from .fleet import Fleet
from .states import State, Ticket, Worker

__all__ = ["Fleet", "State", "Ticket", "Worker"]
