"""What a worker has been asked and has shown so far. The watchdog tells a long silence from a hang by it."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..speeds import Speed
from .connection import Connection

BYTES_PER_TOKEN = 3.5  # This is on the low side, because a client that is told too few tokens overflows its context.
IMAGE_TOKENS = 1000

_IMAGE = re.compile(rb'"data:[^"]*"')
_LONGEST_TOOL_CALL = 4096  # In tokens.
_STEP_TOKENS = 512  # An engine reports after so much of a prompt. On a GPU it reads more, in less time.
_UNMEASURED_SECONDS_PER_TOKEN = 0.3  # MLX on a CPU is nearly this slow.
_MARGIN = 4  # A token late in a long context costs several times as much as an early one.
_MARGIN_OF_PROBE = 2  # A token by itself already costs far more than one in a batch.
_REORDERING_SECONDS = 1  # Requests that are sent closer together may enter a queue in any order.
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
    reports_steps: bool = False  # The worker reports after each step of the prompt.
    slot: int | None = None
    own_seconds: float = 0  # How long it may take, if it is a save or a restore.
    unread_tokens: int = 0  # Those of its prompt, until the first output shows that they have been read.
    connection: Connection | None = None
    number: int = 0  # Its place among all that the worker has been sent.
    opened_at: float = 0
    progress: int = 0  # It rises with each event, prefill report and keepalive comment.
    first_neighbours: int = 0  # The other requests that were open when it began.
    awaited: bool = True  # It is False while Hostler isn't reading, such as when its own client has stopped.
    share: float | None = None  # How much of its prompt has been read, or of a far load done, if the worker says.
    # The rest is for a request to another Hostler.
    id: str = ""
    can_move: Callable[[], bool] | None = None  # Says whether another machine could take it over now.
    far_phases: dict[str, float] = field(default_factory=dict)  # When each was first reported, in their order.
    known_at: float = 0  # When that Hostler last showed that it has the request.
    progress_at_report: int = 0

    def far_seconds(self, phase: str, until: float) -> float:
        """Returns how long the other Hostler had it in a phase, up to a moment by which that phase was surely over."""
        began = self.far_phases.get(phase)
        if began is None:
            return 0
        later_starts = [start for start in self.far_phases.values() if start > began]
        return max(min([*later_starts, until]) - began, 0)


@dataclass(eq=False)
class Activity:
    """One worker's open requests, its progress, and its speed."""

    speed: Speed = field(default_factory=Speed)  # That of its variant, which all of the variant's workers measure.
    probe_seconds: float = 0  # What an engine took for one token, when it had just loaded.
    progress: int = 0  # It rises with that of any request.
    open_requests: set[OpenRequest] = field(default_factory=set)
    sent: int = 0  # The number of its latest request.
    has_own_queue: bool = False  # It may be sent more than it runs at once, and may answer before a request's turn.
    last_served_opened_at: float = 0  # When the newest of the requests that it has finished was opened.
    shows_slots: bool = False  # It tells how far each slot has got, which is progress even during a silent call.

    def open(self, request: OpenRequest) -> None:
        self.sent += 1
        request.number = self.sent
        request.opened_at = time.monotonic()
        request.first_neighbours = len(self.open_requests)
        self.open_requests.add(request)

    @contextmanager
    def opened(self, request: OpenRequest) -> Iterator[None]:
        self.open(request)
        try:
            yield
        finally:
            self.open_requests.remove(request)

    def note_progress(self, request: OpenRequest) -> None:
        request.progress += 1
        self.progress += 1

    def note_served(self, request: OpenRequest) -> None:
        self.last_served_opened_at = max(self.last_served_opened_at, request.opened_at)

    def may_be_queued(self, request: OpenRequest) -> bool:
        """Says whether a request may be waiting for its turn. It isn't once a clearly later one has been served."""
        has_begun = not request.unread_tokens or (request.progress and not self.has_own_queue)
        return not has_begun and self.last_served_opened_at < request.opened_at + _REORDERING_SECONDS

    def is_alone(self, request: OpenRequest) -> bool:
        """Says whether a request has had the worker to itself so far."""
        return not request.first_neighbours and request.number == self.sent

    def measure(
        self, request: OpenRequest, prefilled: int, prefill_seconds: float, generated: int, decode_seconds: float
    ) -> None:
        """Takes note of the speed of a request that has just ended, from its token counts and times."""
        prefill = prefill_seconds / prefilled if prefilled >= _LEAST_PREFILL_TO_MEASURE else 0
        # The first token came with the prefill.
        decode = decode_seconds / (generated - 1) if generated >= _LEAST_OUTPUT_TO_MEASURE else 0
        if self.is_alone(request):
            self.speed.note(prefill, decode)
        else:
            self.speed.note_shared(prefill, decode, (request.first_neighbours + len(self.open_requests) - 1) / 2)
        if generated > 1:
            self.speed.note_reply(generated)

    def expected_silence(self, request: OpenRequest) -> float:
        """Returns the longest that a request may take to show anything while the worker works on it, in seconds."""
        tokens = min(request.unread_tokens, _STEP_TOKENS) if request.reports_steps else request.unread_tokens
        seconds = request.own_seconds + tokens * self._allowance(self.speed.prefill, request)
        if request.may_write_silently and not self.shows_slots:
            seconds += _LONGEST_TOOL_CALL * self._allowance(self.speed.decode, request)
        return seconds

    @property
    def expected_silence_of_all(self) -> float:
        """The longest that the worker may take to show anything at all. One step of any prompt would do."""
        steps = [self.expected_silence(each) for each in self.open_requests if each.reports_steps]
        others = [self.expected_silence(each) for each in self.open_requests if not each.reports_steps]
        return max(steps, default=0) + sum(others)

    def _allowance(self, measured: float, request: OpenRequest) -> float:
        """Returns the seconds that one token may take, given what has been measured."""
        if request.reports_steps:
            bounds = (measured * _MARGIN, self.probe_seconds * _MARGIN_OF_PROBE)
            return min(filter(None, bounds), default=_UNMEASURED_SECONDS_PER_TOKEN)
        # Far less is known of a worker that is silent throughout, or that has images to encode.
        return measured * 2 * _MARGIN or _UNMEASURED_SECONDS_PER_TOKEN
