"""Holds a stream's tool calls back until the reply has ended.

No worker can go on from the middle of a call, and one that began it again might write another. So the client is sent
only the text before the calls, from which a reply can be resumed, and then all the calls at once.
"""

from hostler_backends.protocol.chunks import Chunk, choices_of, with_choices
from hostler_backends.protocol.merge import ChoiceSum
from hostler_backends.protocol.request import Json


class HeldCalls:
    """All of one try's reply from its first call on. The reply has one choice."""

    def __init__(self) -> None:
        self._held: ChoiceSum | None = None

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    def filter(self, chunks: list[Chunk]) -> list[Chunk]:
        """Takes the worker's next chunks, and returns those that the client may have now."""
        passed = []
        for chunk in chunks:
            if self._held is None and not chunk.text and _has_call(chunk):
                self._held = ChoiceSum()
            if self._held is None or not chunk.choices:
                passed.append(chunk)
                continue
            for choice in choices_of(chunk):
                self._held.add(choice)
            if any(choice.finish_reason for choice in chunk.choices):
                passed += _released(self._held, chunk)
                self._held = None
        return passed


def _has_call(chunk: Chunk) -> bool:
    return any(choice.delta and (choice.delta.tool_calls or choice.delta.function_call) for choice in chunk.choices)


def _released(held: ChoiceSum, last: Chunk) -> list[Chunk]:
    """Returns one chunk with all that was held, and one with the finish reason, as OpenAI ends a stream."""
    ending = held.whole()
    output: Json = {name: ending.pop(name) for name in ("delta", "logprobs") if name in ending}
    calls = with_choices(last, [{"index": 0, **output, "finish_reason": None}])
    calls.usage = None
    return [calls, with_choices(last, [{**ending, "delta": {}}])]
