"""Memory that a model needs whichever engine runs it."""

from dataclasses import dataclass

from .info import Shape

MIB = 2**20

# A quantised cache also stores a scale for each group of values.
_QUANTIZED_BITS = {8: 8.5, 4: 4.5}


@dataclass(frozen=True)
class Footprint:
    """A variant's memory."""

    each: int = 0  # for every worker
    shared: int = 0  # mapped weights, which its replicas hold once between them

    def of(self, workers: int) -> int:
        return self.shared + self.each * workers if workers else 0


def kv_cache_bytes(shape: Shape, tokens: int, kv_bits: int | None = None, *, requests: int = 1, batch: int = 0) -> int:
    """What these requests hold with this many tokens between them. A sliding window also holds the batch being read."""
    bits = _QUANTIZED_BITS.get(kv_bits or 16, shape.value_bits)
    values = states = 0
    for layer, count in shape.layer_counts:
        kept = min(tokens, layer.window * requests + batch) if layer.window else tokens
        values += count * layer.kv_values * kept
        states += count * layer.state_values * requests
    return int(values * bits / 8) + 4 * states


def activation_values(shape: Shape, tokens: int) -> int:
    """The values alive at once while one layer reads this many tokens."""
    return tokens * (3 * shape.feed_forward + 8 * shape.width)


def size_words(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GiB"
    return f"{size / 1024:,.0f} KiB" if 0 < size < MIB else f"{size / MIB:,.0f} MiB"
