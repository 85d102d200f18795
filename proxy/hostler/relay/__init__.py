"""The one relay: every request of every dialect goes through it to a worker."""

from .attempt import Sink
from .calls import Call, Caller, Count, Load
from .meter import Meter
from .relay import Relay

__all__ = ["Call", "Caller", "Count", "Load", "Meter", "Relay", "Sink"]
