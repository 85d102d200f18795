"""What a worker has been asked and has shown so far. The watchdog tells a long silence from a hang by it."""

import re
from dataclasses import dataclass, field

from ..speeds import Speed

BYTES_PER_TOKEN = 3.5  # This is on the low side, because a client that is told too few tokens overflows its context.
IMAGE_TOKENS = 1000

_IMAGE = re.compile(rb'"data:[^"]*"')
_LONGEST_TOOL_CALL = 4096  # In tokens.
_UNMEASURED_SECONDS_PER_TOKEN = 0.3  # MLX on a CPU is nearly this slow.
_MARGIN = 8  # A token late in a long context costs several times as much as an early one.
_LEAST_PREFILL_TO_MEASURE = 32  # In tokens. Fewer would mostly measure the request's fixed costs.
_LEAST_OUTPUT_TO_MEASURE = 8


def estimate_tokens(body: bytes) -> int:
    """Guesses the tokens in a piece of JSON from its size, counting each inline image as an image."""
    text, images = _IMAGE.subn(b"", body)
    return round(len(text) / BYTES_PER_TOKEN) + images * IMAGE_TOKENS


@dataclass(eq=False, slots=True)
class OpenRequest:
    """One request that a worker has been sent and has not finished."""

    may_write_silently: bool = False  # The worker may send nothing while it writes a tool call.
    unanswered_body: bytes = b""  # The request's body, until the first output shows that the prompt has been read.
    began_alone: bool = False  # No other request was open when it began.
    awaited: bool = True  # It is False while Hostler isn't reading, such as when its own client has stopped.


@dataclass(eq=False)
class Activity:
    """One worker's open requests, its progress, and the slowest that it has been."""

    speed: Speed = field(default_factory=Speed)  # That of its variant, which all of the variant's workers measure.
    progress: int = 0  # It rises with each event, prefill report and keepalive comment.
    open_requests: set[OpenRequest] = field(default_factory=set)
    slowest_prefill: float = 0  # In seconds for each token, or 0 until it has been measured.
    slowest_decode: float = 0

    def measure(
        self, request: OpenRequest, prefilled: int, prefill_seconds: float, generated: int, decode_seconds: float
    ) -> None:
        """Takes note of the speed of a request that has just ended, from its token counts and times."""
        prefill = prefill_seconds / prefilled if prefilled >= _LEAST_PREFILL_TO_MEASURE else 0
        # The first token came with the prefill.
        decode = decode_seconds / (generated - 1) if generated >= _LEAST_OUTPUT_TO_MEASURE else 0
        self.slowest_prefill = max(self.slowest_prefill, prefill)
        self.slowest_decode = max(self.slowest_decode, decode)
        if request.began_alone and len(self.open_requests) == 1:
            self.speed.note(prefill, decode)

    @property
    def expected_silence(self) -> float:
        """The longest that the open requests may take to show anything, in seconds."""
        unread_tokens = sum(estimate_tokens(request.unanswered_body) for request in self.open_requests)
        seconds = unread_tokens * _allowance(self.slowest_prefill)
        if any(request.may_write_silently for request in self.open_requests):
            seconds += _LONGEST_TOOL_CALL * _allowance(self.slowest_decode)
        return seconds


def _allowance(slowest: float) -> float:
    """Returns the seconds that one token may take, given the slowest that has been measured."""
    return slowest * _MARGIN if slowest else _UNMEASURED_SECONDS_PER_TOKEN
