"""The one relay: every request of every dialect goes through it to a worker."""

from .meter import Meter
from .relay import Call, Relay, Sink

__all__ = ["Call", "Meter", "Relay", "Sink"]
