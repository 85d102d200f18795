"""The one relay: every request of every dialect goes through it to a worker."""

from .call import COUNT, LOAD, Call
from .meter import Meter
from .relay import Relay, Sink

__all__ = ["COUNT", "LOAD", "Call", "Meter", "Relay", "Sink"]
