"""Decodes with a draft model. It takes the place of mlx-lm's `speculative_generate_step`.

mlx-lm passes the draft's guesses through the request's sampler and logits processors. Ours keep state, such as a seed's
random numbers and a grammar's position, so they must see each token of the reply once and no other. Here the draft only
guesses greedily, and the model's tokens are sampled one by one, just as they are without a draft.

A KV cache is the model's layers followed by the draft's.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache

from .mlx_layers import Cache, can_rewind, layers_of
from .mlx_sampling import LogitsProcessor, Sampler
from .model import PENALTY_WINDOW


@dataclass
class _Reader:
    """One of the two models, and how far it has read."""

    model: Any
    cache: Cache  # That of both.
    layers: slice
    quantize: Callable[[Cache], None]
    position: int = 0

    def read(self, tokens: mx.array) -> mx.array:
        """Reads the next tokens, and returns the logits after each."""
        logits: mx.array = self.model(tokens[None], cache=self.cache[self.layers])[0]
        self.quantize(self.cache)
        self.position += tokens.size
        return logits

    def rewind_to(self, position: int) -> None:
        if self.position > position:
            _trim(self.cache[self.layers], self.position - position)
            self.position = position


def generate_with_draft(
    prompt: mx.array,
    model: Any,
    draft_model: Any,
    stream: Any,
    *,
    prompt_cache: Cache,
    sampler: Sampler,
    logits_processors: Sequence[LogitsProcessor],
    max_tokens: int,
    num_draft_tokens: int,
    prefill_step_size: int,
    on_progress: Callable[[int, int], None],
    **quantization: Any,
) -> Iterator[tuple[int, mx.array, bool]]:
    """Yields each token of the reply, its logprobs, and whether the draft had guessed it. The caller ends it."""
    depth = len(make_prompt_cache(model))
    quantize = partial(maybe_quantize_kv_cache, **quantization)
    checker = _Reader(model, prompt_cache, slice(depth), quantize)
    drafter = _Reader(draft_model, prompt_cache, slice(depth, None), quantize)
    tokens: Any = prompt.tolist()
    limit = len(tokens) + max_tokens

    with mx.stream(stream):
        for start in range(0, len(tokens) - 1, prefill_step_size):
            step = prompt[:-1][start : start + prefill_step_size]
            for reader in (checker, drafter):
                reader.read(step)
                mx.eval([layer.state for layer in prompt_cache[reader.layers]])
            on_progress(checker.position, len(tokens))
            mx.clear_cache()

    # The first token comes by itself, so that it is not late, and the speed after it is the true one.
    draft: list[int] = []
    while True:
        with mx.stream(stream):
            all_logits = checker.read(mx.array([tokens[-1], *draft]))
        for index, guess in enumerate([*draft, None]):
            with mx.stream(stream):
                token, logprobs = _sample(all_logits[index][None], tokens, sampler, logits_processors)
            tokens.append(token)
            yield token, logprobs, token == guess
            if token != guess:
                break
        for reader in (checker, drafter):
            reader.rewind_to(len(tokens) - 1)
        with mx.stream(stream):
            count = min(num_draft_tokens, limit - len(tokens) - 1)
            draft = _guess(drafter, tokens, count, vocabulary_size=all_logits.shape[-1])


def _sample(
    logits: mx.array, tokens: list[int], sampler: Sampler, processors: Sequence[LogitsProcessor]
) -> tuple[int, mx.array]:
    for process in processors:
        logits = process(mx.array(tokens[-PENALTY_WINDOW:]), logits)
    logprobs = logits - mx.logsumexp(logits, keepdims=True)
    return int(sampler(logprobs).item()), logprobs[0]


def _guess(drafter: _Reader, tokens: list[int], count: int, vocabulary_size: int) -> list[int]:
    """Returns the draft model's next tokens. Its vocabulary may be padded further than the model's."""
    guesses = []
    unread = mx.array(tokens[drafter.position :])
    for _ in range(count):
        unread = mx.argmax(drafter.read(unread)[-1:, :vocabulary_size], axis=-1)
        mx.async_eval(unread)
        guesses.append(unread)
    return [int(guess.item()) for guess in guesses]


def without_guesses(tokens: list[int], cache: Cache) -> list[int]:
    """Cuts the cache of an ended reply back to what both models have read of it, and returns those tokens."""
    layers = layers_of(cache)
    # In the place of the reply's last token, a cache may hold a wrong guess.
    length = min(len(tokens) - 1, *(layer.offset for layer in layers))
    for layer in layers:
        _trim([layer], layer.offset - length)
    return tokens[:length]


def _trim(cache: Cache, tokens: int) -> None:
    if not can_rewind(cache):
        raise ValueError("mlx-lm can't rewind recurrent layers or a full sliding window, so it can't use a draft.")
    for layer in layers_of(cache):
        layer.trim(tokens)
