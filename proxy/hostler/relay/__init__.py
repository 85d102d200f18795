"""The one relay: every request of every dialect goes through it to a worker."""

from ..upstream.upstream import Sender
from .attempt import Sink
from .calls import Call, Count, Load
from .meter import Meter, OpenMeters
from .relay import Relay

__all__ = ["Call", "Count", "Load", "Meter", "OpenMeters", "Relay", "Sender", "Sink"]
