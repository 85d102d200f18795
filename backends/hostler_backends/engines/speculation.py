"""Speculative decoding, in the same terms for every engine.

Something cheap guesses the next few tokens, which are called a draft. The model checks them all in one step, and keeps
those that it would have chosen itself. So the reply is the model's own, and only its speed depends on the guesses.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from ..models.info import ModelInfo
from ..models.measurement import Measurement


class Drafter(StrEnum):
    """What makes the drafts."""

    OFF = "off"
    NGRAM = "ngram"  # Text that the worker has seen before.
    MTP = "mtp"  # The model's own layers for multi-token prediction.
    MODEL = "draft"  # A small model with the same vocabulary.


@dataclass(frozen=True)
class Speculation:
    """How a worker speculates."""

    drafter: Drafter = Drafter.OFF
    draft: ModelInfo | None = None  # The draft model. One that `args` name may be unknown.
    prediction_layers: int = 1  # How many of the last layers draft, with multi-token prediction.
    by_args: bool = False  # The user's own flags choose it, so Hostler passes none.
    loses_logprobs: bool = False  # The engine reports none for the tokens of a draft.
    draft_measurement: Measurement | None = field(default=None, compare=False)

    @property
    def has_own_cache(self) -> bool:
        """Whether the drafter has a KV cache of each conversation, beside the model's."""
        return self.drafter in (Drafter.MTP, Drafter.MODEL)


def flag_values(args: Sequence[str], *flags: str) -> list[str]:
    """Returns the word after each use of one of these flags, or after its equals sign. It is empty at the end."""
    values = []
    for word, following in zip(args, [*args[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name.replace("_", "-") in flags:
            values.append(value if equals else following)
    return values


def flag_number(args: Sequence[str], *flags: str, default: int) -> int:
    """Returns the last positive number that is given to one of these flags."""
    numbers = [int(value) for value in flag_values(args, *flags) if value.isdecimal() and int(value)]
    return numbers[-1] if numbers else default
