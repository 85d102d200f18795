"""The dry run on mlx-lm. It takes a model's folder, and prints a `Measurement` as JSON on its last line.

MLX is lazy: an array has its shape and type long before it has any values. So the model is built and given a few
tokens, nothing is evaluated, and the shapes of its cache say what it needs. A folder with only a config works too.
"""

import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import msgspec
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model, load_tokenizer

from ..models.info import Layer
from ..models.measurement import Attention, Measurement
from ..models.memory import STATE_VALUE_BYTES
from .mlx_config import tolerate_damaged_generation_config
from .mlx_layers import arrays_in, layers_of

_TOKENS = [[0, 0, 0]]  # With more than one, the model takes the path of a prefill.
_BITS_PER_BYTE = 8
_LONGEST_REFUSAL = 300


def measure(folder: Path) -> Measurement:
    has_weights = any(folder.glob("*.safetensors"))
    try:
        model, _ = load_model(folder, lazy=True, strict=has_weights, model_config=None if has_weights else _UNQUANTIZED)
        if has_weights:
            load_tokenizer(folder, {"trust_remote_code": False})
        return measure_decoder(model, make_prompt_cache(model), forward=model)
    except Exception as error:
        # A worker takes these same steps, and would fail in the same way.
        return refusal_for(error)


def measure_decoder(model: Any, cache: list[Any], forward: Callable[..., Any]) -> Measurement:
    """Measures a model whose `forward(tokens, cache=cache)` gives its logits."""
    attention = mx.fast.scaled_dot_product_attention
    with patch.object(mx.fast, "scaled_dot_product_attention", wraps=attention) as attention_calls:
        logits = forward(mx.array(_TOKENS), cache=cache)
    value_bits = logits.dtype.size * _BITS_PER_BYTE
    # mlx-lm's store keeps each layer apart, but a measurement must fit on a short line. So like layers are added up.
    counts = Counter(_describe(layer, value_bits) for layer in layers_of(cache))
    layers = [Layer(each.kv_values * count, each.window, each.state_values * count) for each, count in counts.items()]
    return Measurement(
        layers=tuple(layers),
        vocabulary=logits.shape[-1],
        value_bits=value_bits,
        attention=_largest_attention(attention_calls.call_args_list),
        weights_bytes=weights_bytes(model),
    )


def weights_bytes(model: Any) -> int:
    return sum(array.nbytes for array in arrays_in(model.parameters()))


# Quantising needs the weights' names, and changes nothing in the cache.
_UNQUANTIZED = {"quantization": None, "quantization_config": None}


def _describe(layer: Any, value_bits: int) -> Layer:
    """Says what a layer of the cache keeps. Keys and values have a row for each token, and anything else is a state."""
    rows = arrays_in([getattr(layer, "keys", None), getattr(layer, "values", None)])
    bytes_per_token = sum(array.nbytes // array.shape[-2] for array in rows)
    state_bytes = layer.nbytes - sum(array.nbytes for array in rows)
    return Layer(
        kv_values=bytes_per_token * _BITS_PER_BYTE // value_bits,
        window=getattr(layer, "max_size", None),
        state_values=max(state_bytes, 0) // STATE_VALUE_BYTES,
    )


def _largest_attention(calls: list[Any]) -> Attention | None:
    """Reads the sizes from the calls of MLX's attention, whose arrays are all (batch, heads, tokens, head size)."""
    if not calls:
        return None
    heads = 0
    head_size = 0
    kv_values = 0
    scores_in_mask = False
    for call in calls:
        queries, keys, values = call.args[:3]
        mask = call.kwargs.get("mask")
        heads = max(heads, queries.shape[1])
        head_size = max(head_size, queries.shape[-1], values.shape[-1])
        kv_values = max(kv_values, (keys.size + values.size) // keys.shape[-2])
        if isinstance(mask, mx.array) and mask.ndim == queries.ndim and mask.shape[1] > 1:
            scores_in_mask = True
    return Attention(heads, head_size, kv_values, scores_in_mask)


def refusal_for(error: Exception) -> Measurement:
    """Returns the answer for a model that can't be built, with the error in one line."""
    # A KeyError's text is only the key, and a mismatch of weights lists hundreds of them.
    text = f"{error} is missing" if isinstance(error, KeyError) else str(error) or type(error).__name__
    words = " ".join(text.split())
    return Measurement(refusal=words if len(words) <= _LONGEST_REFUSAL else f"{words[:_LONGEST_REFUSAL]}...")


if __name__ == "__main__":
    tolerate_damaged_generation_config()
    print(msgspec.json.encode(measure(Path(sys.argv[1]))).decode())
