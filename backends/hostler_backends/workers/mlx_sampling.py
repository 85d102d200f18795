"""A request's sampler and logits processors on MLX. They must be built and called on the generation thread."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm import sample_utils

from .constraint import Constraint
from .model import NO_PENALTIES, PENALTY_WINDOW, ChoiceRequest

_LOWEST_TEMPERATURE = 1e-3  # dividing by less overflows a float16, so below this the sampling is greedy
_LOWEST_TOP_P = 1e-6  # a top-p of 0 would leave no token at all
_DEFAULT_XTC_THRESHOLD = 0.1

Sampler = Callable[[Any], Any]
"""Picks the next token, given the logprobs of all the tokens."""

LogitsProcessor = Callable[[Any, Any], Any]
"""Returns changed logits for the next token, given the tokens so far and the logits."""


def make_sampler(request: ChoiceRequest, vocabulary_size: int, xtc_protected: list[int]) -> Sampler:
    """A sampler that filters in llama.cpp's order, so that the same settings mean the same on every engine.

    mlx-lm's own sampler applies top-k last. XTC never drops the tokens in `xtc_protected`.
    """
    body = request.body
    temperature = float(body["temperature"])
    top_p = float(body["top_p"])
    min_p = float(body["min_p"])
    top_k = int(body["top_k"]) if body["top_k"] < vocabulary_size else 0  # mlx-lm raises for a larger one
    xtc_probability = float(body.get("xtc_probability", 0))
    xtc_threshold = float(body.get("xtc_threshold", _DEFAULT_XTC_THRESHOLD))

    if not (0 <= xtc_probability <= 1 and 0 <= xtc_threshold <= 0.5):
        raise ValueError("`xtc_probability` goes from 0 to 1, and `xtc_threshold` from 0 to 0.5.")
    if temperature < _LOWEST_TEMPERATURE:
        greedy: Sampler = sample_utils.make_sampler(temp=0)
        return greedy
    if xtc_probability and "seed" in body:
        raise ValueError("mlx-lm can't seed XTC sampling. Leave out `seed` or `xtc_probability`.")

    # Each request has a random key of its own, so that seeded requests can share a batch.
    # mlx-lm seeds the global random state instead, and so has to serve a seeded request alone.
    key = mx.random.key(request.seed())

    def sample(logprobs: Any) -> Any:
        nonlocal key
        key, step_key = mx.random.split(key)
        if top_k:
            logprobs = sample_utils.apply_top_k(logprobs, top_k)
        if top_p < 1:
            logprobs = sample_utils.apply_top_p(logprobs, max(top_p, _LOWEST_TOP_P))
        if min_p:
            logprobs = sample_utils.apply_min_p(logprobs, min_p)
        if xtc_probability:
            logprobs = sample_utils.apply_xtc(logprobs, xtc_probability, xtc_threshold, xtc_protected)
        return mx.random.categorical(logprobs / temperature, key=step_key)

    return sample


def make_logits_processors(
    request: ChoiceRequest, vocabulary_size: int, constraint: Constraint | None
) -> list[LogitsProcessor]:
    """The processors for a request's logprobs, `logit_bias`, penalties and constraint, in the order that they run."""
    penalties = request.penalties
    bias_and_penalties = sample_utils.make_logits_processors(
        logit_bias=request.logit_bias(vocabulary_size) or None,
        # mlx-lm leaves a penalty out if it is 0. It would apply a repeat penalty of 1, to no effect.
        repetition_penalty=0 if penalties.repeat == NO_PENALTIES.repeat else penalties.repeat,
        repetition_context_size=PENALTY_WINDOW,
        presence_penalty=penalties.presence,
        presence_context_size=PENALTY_WINDOW,
        frequency_penalty=penalties.frequency,
        frequency_context_size=PENALTY_WINDOW,
    )
    processors: list[LogitsProcessor] = []
    if request.top_logprobs is not None:
        processors.append(_as_float32)
    processors += bias_and_penalties
    if constraint:
        processors.append(_constraint_processor(constraint))
    return processors


def _as_float32(tokens: Any, logits: Any) -> Any:
    """Widens the logits, because a logprob that is worked out in bfloat16 has only two good digits."""
    return logits.astype(mx.float32)


def _constraint_processor(constraint: Constraint) -> LogitsProcessor:
    """A processor that rules out the tokens that a constraint forbids.

    llguidance has an MLX kernel for this, but it needs Metal, and so doesn't run on Linux.
    """
    is_first_call = True

    def process(tokens: Any, logits: Any) -> Any:
        nonlocal is_first_call
        # The last token is the one that was just sampled, except in the first call, where it is the prompt's.
        if not is_first_call:
            constraint.accept(tokens[-1].item())
        is_first_call = False

        allowed = constraint.allowed_tokens()
        if allowed is None:
            return logits
        # A model may have more logits than its tokenizer has tokens. The extra ones are never allowed.
        size = logits.shape[-1]
        extra = max(size - len(allowed), 0)
        mask = mx.pad(mx.array(allowed[:size]), (0, extra))
        return mx.where(mask, logits, -mx.inf)

    return process
