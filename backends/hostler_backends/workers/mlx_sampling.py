"""A request's sampler and logits processors on MLX. Build and call them on the generation thread."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm import sample_utils

from .constraint import Constraint
from .model import PENALTY_WINDOW, Body, Job


def sampler(body: Body, vocabulary: int, protected: list[int]) -> Any:
    """`protected` are the tokens that XTC never drops."""
    heat, top_p, min_p = (float(body[name]) for name in ("temperature", "top_p", "min_p"))
    top_k = int(body["top_k"]) if body["top_k"] < vocabulary else 0
    top_p = max(top_p, 1e-6)  # to mlx-lm, 0 is "off"
    xtc = {name: float(body[name]) for name in ("xtc_probability", "xtc_threshold") if name in body}
    if not (0 <= xtc.get("xtc_probability", 0) <= 1 and 0 <= xtc.get("xtc_threshold", 0) <= 0.5):
        raise ValueError("`xtc_probability` goes from 0 to 1, and `xtc_threshold` from 0 to 0.5.")
    if "seed" not in body or heat == 0:
        xtc = {"xtc_threshold": 0.1, **xtc}
        return sample_utils.make_sampler(heat, top_p, min_p, top_k=top_k, xtc_special_tokens=protected, **xtc)
    if xtc.get("xtc_probability"):
        raise ValueError("mlx-lm can't seed XTC sampling. Leave out `seed` or `xtc_probability`.")
    key = mx.random.key(body["seed"])

    def seeded(logprobs: Any) -> Any:
        """With a key of its own. mlx-lm seeds the global state, and so serves a seeded request alone."""
        nonlocal key
        key, now = mx.random.split(key)
        logprobs = sample_utils.apply_top_p(logprobs, top_p) if top_p < 1 else logprobs
        logprobs = sample_utils.apply_min_p(logprobs, min_p) if min_p else logprobs
        logprobs = sample_utils.apply_top_k(logprobs, top_k) if top_k else logprobs
        return mx.random.categorical(logprobs / heat, key=now)

    return seeded


def processors(job: Job, vocabulary: int, constraint: Constraint | None) -> list[Any]:
    penalties = (float(job.body.get(f"{kind}_penalty", 0)) for kind in ("repeat", "presence", "frequency"))
    windowed = (each for penalty in penalties for each in (penalty, PENALTY_WINDOW))
    usual = sample_utils.make_logits_processors(job.bias(vocabulary) or None, *windowed)
    return [*usual, _masking(constraint)] if constraint else list(usual)


def _masking(constraint: Constraint) -> Callable[[Any, Any], Any]:
    """llguidance's own MLX kernel needs Metal."""
    started = False

    def mask(tokens: Any, logits: Any) -> Any:
        nonlocal started
        if started:  # the first call's last token is the prompt's
            constraint.take(tokens[-1].item())
        started = True
        if (allowed := constraint.allowed()) is None:
            return logits
        size = logits.shape[-1]  # the model's vocabulary may be padded
        return mx.where(mx.pad(mx.array(allowed[:size]), (0, max(size - len(allowed), 0))), logits, -mx.inf)

    return mask
