"""A request's sampling on llama-cpp-python: the options for its sampler, and a logits processor for the rest."""

from typing import Any

import numpy

from .constraint import Constraint
from .model import NO_PENALTIES, PENALTY_WINDOW, Body, ChoiceRequest

# For each field of a request, the argument of `Llama.generate` that takes it, and that argument's type.
_SAMPLER_ARGUMENTS = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
}


def sampler_options(body: Body) -> dict[str, Any]:
    """The request's sampling fields, as keyword arguments for `Llama.generate`."""
    options = {}
    for field, (argument, convert) in _SAMPLER_ARGUMENTS.items():
        if field in body:
            options[argument] = convert(body[field])
    return options


class LogitsProcessor:
    """Applies `logit_bias`, the penalties and a constraint to each step's logits, and works out the logprobs.

    The penalties are applied here because those of `Llama` count only generated tokens, and not the prompt's.
    """

    def __init__(self, request: ChoiceRequest, vocabulary_size: int, constraint: Constraint | None) -> None:
        self._bias = request.logit_bias(vocabulary_size)
        self._constraint = constraint
        self._top_logprobs = request.top_logprobs
        self._penalties = request.penalties
        self._logprobs: Any = None  # of every token, at the latest step

    @property
    def is_needed(self) -> bool:
        """Whether it has anything to do. Without it, the logits never have to be copied into Python."""
        wants_logprobs = self._top_logprobs is not None
        return bool(self._bias or self._constraint or wants_logprobs or self._penalties != NO_PENALTIES)

    def process(self, tokens: Any, logits: Any) -> Any:
        """Changes the logits for the next token, given all the tokens so far."""
        if self._top_logprobs is not None:
            # Logprobs are the model's own, so they are taken first. This is a log-softmax.
            self._logprobs = logits - numpy.logaddexp.reduce(logits, dtype=numpy.float64)

        logits[list(self._bias)] += list(self._bias.values())

        repeat, presence, frequency = self._penalties
        seen, counts = numpy.unique(tokens[-PENALTY_WINDOW:], return_counts=True)
        # Dividing a positive logit lowers it, and so does multiplying a negative one.
        logits[seen] *= numpy.where(logits[seen] > 0, 1 / repeat, repeat)
        logits[seen] -= presence + frequency * counts

        allowed = self._constraint.allowed_tokens() if self._constraint else None
        if allowed is not None:
            logits[~allowed] = -numpy.inf
        return logits

    def accept(self, token: int) -> tuple[float, list[tuple[int, float]]]:
        """Takes the token that was sampled. It returns that token's logprob, and the likeliest tokens with theirs."""
        if self._constraint:
            self._constraint.raise_if_failed()
            self._constraint.accept(token)
        if self._top_logprobs is None:
            return 0, []
        likeliest = numpy.argpartition(-self._logprobs, self._top_logprobs)[: self._top_logprobs]
        alternatives = [(int(other), float(self._logprobs[other])) for other in likeliest]
        return float(self._logprobs[token]), alternatives
