"""What a worker has been asked and has shown, for telling a long silence from a hang."""

import re
from dataclasses import dataclass, field

from ..speeds import Speed

BYTES_A_TOKEN = 3.5  # on the low side: a client that is told too few tokens overflows its context
_IMAGE = re.compile(rb'"data:[^"]*"')
_IMAGE_TOKENS = 1000
_LONGEST_TOOL_CALL = 4096  # tokens
_UNMEASURED = 0.3  # seconds a token; MLX on a CPU is near it
_MARGIN = 8  # a token late in a long context costs several times an early one
_FEWEST_TO_MEASURE = 32


def estimate_tokens(body: bytes) -> int:
    text, images = _IMAGE.subn(b"", body)
    return round(len(text) / BYTES_A_TOKEN) + images * _IMAGE_TOKENS


@dataclass(eq=False, slots=True)
class Errand:
    """One open request."""

    may_call_unseen: bool  # it has tools, and its worker may be silent while it writes a call
    unread: bytes = b""  # its body, until the first output
    alone: bool = False  # no other was open when it began
    awaited: bool = True  # false while Hostler isn't reading, because its own client isn't


@dataclass(eq=False)
class Activity:
    speed: Speed = field(default_factory=Speed)  # its variant's
    progress: int = 0  # rises with each event, prefill report and step heartbeat
    errands: set[Errand] = field(default_factory=set)
    slowest_prefill: float = 0  # seconds a token
    slowest_decode: float = 0

    def measured(self, errand: Errand, read: int, reading: float, written: int, writing: float) -> None:
        prefill = reading / read if read >= _FEWEST_TO_MEASURE else 0
        decode = writing / (written - 1) if written >= _FEWEST_TO_MEASURE // 4 else 0
        self.slowest_prefill, self.slowest_decode = max(self.slowest_prefill, prefill), max(self.slowest_decode, decode)
        if errand.alone and len(self.errands) == 1:
            self.speed.note(prefill, decode)

    @property
    def expected_silence(self) -> float:
        """The longest that the open requests may take to show anything: a prefill, or a tool call written unseen."""
        prefill, decode = (
            each * _MARGIN if each else _UNMEASURED for each in (self.slowest_prefill, self.slowest_decode)
        )
        reading = sum(estimate_tokens(errand.unread) for errand in self.errands) * prefill
        return reading + any(errand.may_call_unseen for errand in self.errands) * _LONGEST_TOOL_CALL * decode
