"""Works out from a GGUF header what each layer of a model keeps in memory for a request.

memory.py has the theory. The tensors' names show which layers are recurrent, and the hyperparameters give the sizes.
This is only the first guess, which the engine's measurement replaces.
"""

import re
from collections import defaultdict

from .gguf_header import Header, Skipped, Tensor
from .info import Layer, Shape, as_count

# In these architectures every Nth layer attends to the whole context, and the others use a sliding window.
# llama.cpp has N built in, so the files don't say.
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "olmo2": 4, "exaone4": 4}

# A layer's tensor is named like `blk.7.attn_k.weight`, which is the module `attn_k` of layer 7.
_LAYER_TENSOR = re.compile(r"blk\.(?P<layer>\d{1,6})\.(?P<module>[a-z0-9_]+)")
_RECURRENT_MODULES = ("ssm_", "shortconv", "time_mix")  # how their names begin in Mamba, LFM2 and RWKV
_KEY_PROJECTIONS = {"attn_k", "attn_kv_a_mqa"}


class Hyperparameters:
    """The metadata under the model's architecture: `block_count` is `llama.block_count` in a Llama's header."""

    def __init__(self, header: Header) -> None:
        self._metadata = header.metadata
        self.architecture = str(header.metadata.get("general.architecture", ""))

    @property
    def is_encoder(self) -> bool:
        return self.get("attention.causal") is False

    def get(self, key: str) -> object:
        return self._metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str, default: int = 0, layer: int | None = None) -> int:
        """The number under this key, or the default.

        Some keys hold one number for each layer. Those give that of `layer`, or without a layer the largest.
        """
        value = self.get(key)
        if type(value) is not tuple:
            return as_count(value, default)
        if layer is None:
            return max(map(as_count, value), default=default)
        return as_count(value[layer]) if layer < len(value) else default


def shape_of(header: Header, tensors: list[Tensor]) -> Shape:
    """The model's shape. `tensors` are those of all its shards."""
    hyperparameters = Hyperparameters(header)
    modules = _modules_by_layer(tensors)
    layers = [_layer(hyperparameters, index, modules[index]) for index in range(hyperparameters.number("block_count"))]

    # In a mixture of experts, each token goes through several experts' feed-forward networks.
    expert_width = hyperparameters.number("expert_feed_forward_length")
    active_experts = hyperparameters.number("expert_used_count")

    tokens = header.metadata.get("tokenizer.ggml.tokens")
    return Shape(
        layers=tuple(layers),
        width=hyperparameters.number("embedding_length"),
        feed_forward=max(hyperparameters.number("feed_forward_length"), expert_width * active_experts),
        heads=hyperparameters.number("attention.head_count"),
        vocabulary=tokens.length if isinstance(tokens, Skipped) else hyperparameters.number("vocab_size"),
    )


def _modules_by_layer(tensors: list[Tensor]) -> defaultdict[int, set[str]]:
    modules: defaultdict[int, set[str]] = defaultdict(set)
    for tensor in tensors:
        if match := _LAYER_TENSOR.match(tensor.name):
            modules[int(match["layer"])].add(match["module"])
    return modules


def _layer(hyperparameters: Hyperparameters, index: int, modules: set[str]) -> Layer:
    """What one layer keeps. In some hybrid models a layer has both attention and a recurrent state."""
    if hyperparameters.is_encoder:
        return Layer()  # an encoder reads its whole input at once, so it has no KV cache

    is_recurrent = any(module.startswith(_RECURRENT_MODULES) for module in modules)
    state_values = _state_values(hyperparameters) if is_recurrent else 0
    heads = hyperparameters.number("attention.head_count", layer=index)
    is_only_recurrent = is_recurrent and modules.isdisjoint(_KEY_PROJECTIONS)
    if not heads or is_only_recurrent:
        return Layer(state_values=state_values)

    head_size = hyperparameters.number("embedding_length") // heads
    key_size = hyperparameters.number("attention.key_length", default=head_size)
    if hyperparameters.number("attention.key_length_mla"):
        # Multi-head latent attention keeps one compressed key for each token, and its values are a view of that.
        return Layer(kv_values=key_size)

    value_size = hyperparameters.number("attention.value_length", default=head_size)
    kv_heads = hyperparameters.number("attention.head_count_kv", default=heads, layer=index)
    window = _sliding_window(hyperparameters, index)
    if window:
        key_size = hyperparameters.number("attention.key_length_swa", default=key_size)
        value_size = hyperparameters.number("attention.value_length_swa", default=value_size)
    return Layer(kv_values=kv_heads * (key_size + value_size), window=window, state_values=state_values)


def _state_values(hyperparameters: Hyperparameters) -> int:
    """How many values a recurrent layer's state holds. A model has the keys of one kind, so the other terms are 0."""
    width = hyperparameters.number("embedding_length")
    inner_size = hyperparameters.number("ssm.inner_size")
    state_size = hyperparameters.number("ssm.state_size")

    # Mamba keeps its state, and the last few inputs of the convolution in front of it.
    kept_inputs = hyperparameters.number("ssm.conv_kernel", default=1) - 1
    input_size = inner_size + 2 * hyperparameters.number("ssm.group_count") * state_size
    mamba = inner_size * state_size + kept_inputs * input_size

    rwkv = width * hyperparameters.number("wkv.head_size")
    short_convolution = width * hyperparameters.number("shortconv.l_cache")
    return mamba + rwkv + short_convolution


def _sliding_window(hyperparameters: Hyperparameters, index: int) -> int | None:
    """How many tokens this layer's window holds. None if it attends to the whole context."""
    # The pattern is either a flag for each layer, or the N of "every Nth layer has full attention".
    pattern = hyperparameters.get("attention.sliding_window_pattern")
    if type(pattern) is tuple:
        slides = index < len(pattern) and bool(pattern[index])
    else:
        period = as_count(pattern, default=_FULL_ATTENTION_EVERY.get(hyperparameters.architecture, 1))
        slides = (index + 1) % period != 0
    if not slides:
        return None
    return hyperparameters.number("attention.sliding_window") or None
