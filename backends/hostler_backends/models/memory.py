"""Memory that a model needs whichever engine runs it."""

from .info import Shape

# A quantised cache also stores a scale for each group of values.
_QUANTIZED_BITS = {8: 8.5, 4: 4.5}


def kv_cache_bytes(shape: Shape, tokens: int, kv_bits: int | None = None) -> int:
    """What one request of this many tokens holds."""
    bits = _QUANTIZED_BITS.get(kv_bits or 16, shape.value_bits)
    values = sum(layer.kv_values * min(tokens, layer.window or tokens) for layer in shape.layers)
    return int(values * bits / 8) + 4 * sum(layer.state_values for layer in shape.layers)


def size_words(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
