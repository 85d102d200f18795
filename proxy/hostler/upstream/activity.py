"""What a worker has been asked and has shown, for telling a long silence from a hang."""

from dataclasses import dataclass, field

_BYTES_A_TOKEN = 3
_LONGEST_TOOL_CALL = 8192  # tokens
_UNMEASURED = 0.3  # seconds a token; MLX on a CPU is near it
_MARGIN = 8  # a token late in a long context costs several times an early one
_FEWEST_TO_MEASURE = 32


@dataclass(eq=False, slots=True)
class Errand:
    """One open request."""

    size: int = 0  # of its body
    has_tools: bool = False
    answered: bool = False  # its first output has come
    awaited: bool = True  # false while Hostler isn't reading, because its own client isn't


@dataclass(eq=False)
class Activity:
    progress: int = 0  # rises with each event, prefill report and step heartbeat
    errands: set[Errand] = field(default_factory=set)
    slowest_prefill: float | None = None  # seconds a token
    slowest_decode: float | None = None

    def measured(self, read: int, reading: float, written: int, writing: float) -> None:
        if read >= _FEWEST_TO_MEASURE:
            self.slowest_prefill = max(self.slowest_prefill or 0, reading / read)
        if written >= _FEWEST_TO_MEASURE:
            self.slowest_decode = max(self.slowest_decode or 0, writing / written)

    @property
    def expected_silence(self) -> float:
        """The longest that the open requests may take to show anything: a prefill, or a tool call written unseen."""
        prefill, decode = (
            each * _MARGIN if each else _UNMEASURED for each in (self.slowest_prefill, self.slowest_decode)
        )
        reading = sum(errand.size for errand in self.errands if not errand.answered) / _BYTES_A_TOKEN * prefill
        return reading + any(errand.has_tools for errand in self.errands) * _LONGEST_TOOL_CALL * decode
