"""The memory that a model needs whichever engine runs it.

Beyond its weights, a model needs memory for what its layers keep of each request. There are three kinds of layer:

- A layer with full attention keeps a key and a value for every token. Its KV cache grows with the context.
- A layer with a sliding window keeps them only for the latest tokens. Its KV cache stops growing at the window's size.
- A recurrent layer keeps a state of a fixed size, however many tokens it has read.

A model may mix them, so its `Shape` lists every layer. It also needs scratch memory for the activations of the tokens
that it is reading. Each engine's adapter adds these up in the way that its engine allocates them.
"""

import math
from dataclasses import dataclass

from .info import Shape

_KIB = 2**10
MIB = 2**20
_GIB = 2**30

# The real bits of a value in a quantised KV cache, which also stores a 16-bit scale for each 32 values.
_QUANTIZED_BITS: dict[int | None, float] = {8: 8.5, 4: 4.5}
STATE_VALUE_BYTES = 4  # a recurrent state is counted as float32, whatever the KV cache's type is


@dataclass(frozen=True)
class Footprint:
    """The memory that a variant's workers need, in bytes."""

    each: int = 0  # what every worker needs for itself
    shared: int = 0  # memory-mapped weights, which its workers hold once between them

    def of(self, workers: int) -> int:
        """The total for this many workers."""
        if not workers:
            return 0
        return self.shared + self.each * workers


def kv_cache_bytes(
    shape: Shape, tokens: int, kv_bits: int | None = None, *, requests: int = 1, batch: int = 0, step: int = 1
) -> int:
    """The size of the KV cache and the recurrent states of `requests` requests that have `tokens` tokens between them.

    `batch` is how many tokens of a prompt the engine reads at once. A sliding window holds those on top of its size.
    The engine allocates room for `step` tokens at a time.
    """
    kv_values = 0
    state_values = 0
    for layer, count in shape.layer_counts:
        kept_tokens = tokens
        if layer.window:
            kept_tokens = min(tokens, layer.window * requests + batch)
        kv_values += count * layer.kv_values * math.ceil(kept_tokens / step) * step
        state_values += count * layer.state_values * requests
    bits = _QUANTIZED_BITS.get(kv_bits, shape.value_bits)
    return int(kv_values * bits / 8) + state_values * STATE_VALUE_BYTES


def activation_values(shape: Shape, tokens: int) -> int:
    """An estimate of how many activations are in memory at once while one layer reads this many tokens.

    For each token it allows three vectors of the feed-forward size and eight of the hidden size.
    """
    return tokens * (3 * shape.feed_forward + 8 * shape.width)


def size_words(size: float) -> str:
    """A number of bytes as people read it, such as "4.7 GiB"."""
    if size >= _GIB:
        return f"{size / _GIB:,.1f} GiB"
    if 0 < size < MIB:
        return f"{size / _KIB:,.0f} KiB"
    return f"{size / MIB:,.0f} MiB"
