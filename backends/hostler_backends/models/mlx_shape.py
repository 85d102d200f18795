"""Works out from a folder's config.json what each layer of a model keeps in memory for a request.

memory.py has the theory. Architectures have different names for the same dimension, so most lookups try several keys.
This is only the first guess, which the engine's measurement replaces.
"""

from collections.abc import Mapping

from .info import Layer, Shape, as_count

Config = Mapping[str, object]

_RECURRENT_LAYER_TYPES = ("linear_attention", "mamba", "conv", "recurrent")

# In these architectures every Nth layer attends to the whole context, and the others use a sliding window.
# A config may leave N out.
_FULL_ATTENTION_EVERY = {"gemma3": 6, "gemma3_text": 6, "cohere2": 4}

# What is assumed where a config doesn't say, as multiples of the hidden size.
_USUAL_FEED_FORWARD_RATIO = 4
_USUAL_MAMBA_EXPANSION = 2

_CONVOLUTION_VALUES = 8  # an allowance, in each channel, for the short convolution in front of a recurrent layer


def first_number(config: Config, *keys: str) -> int:
    """The number under the first of these keys that has one, or 0."""
    for key in keys:
        if number := as_count(config.get(key)):
            return number
    return 0


def layer_count(config: Config) -> int:
    return first_number(
        config, "num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "n_audio_layer"
    )


def shape_of(config: Config, value_bits: int) -> Shape:
    """The model's shape. `value_bits` is the size of the floats that it computes with."""
    width = first_number(config, "hidden_size", "n_embd", "d_model", "n_audio_state")
    heads = first_number(config, "num_attention_heads", "n_head", "n_heads", "encoder_attention_heads", "n_audio_head")
    head_size = first_number(config, "head_dim") or width // max(heads, 1)
    layers = [_layer(config, index, width, heads, head_size) for index in range(layer_count(config))]

    # In a mixture of experts, each token goes through several experts' feed-forward networks.
    experts_width = first_number(config, "moe_intermediate_size") * first_number(config, "num_experts_per_tok")
    feed_forward = max(first_number(config, "intermediate_size", "n_inner"), experts_width)

    return Shape(
        layers=tuple(layers),
        width=width,
        feed_forward=feed_forward or _USUAL_FEED_FORWARD_RATIO * width,
        heads=heads,
        vocabulary=first_number(config, "vocab_size"),
        value_bits=value_bits,
        head_size=max(head_size, first_number(config, "global_head_dim")),
    )


def _layer(config: Config, index: int, width: int, heads: int, head_size: int) -> Layer:
    """What one layer keeps."""
    layer_type = _layer_type(config, index)
    if layer_type in _RECURRENT_LAYER_TYPES or not heads:
        return Layer(state_values=_state_values(config, width))

    if latent_size := first_number(config, "kv_lora_rank"):
        # Multi-head latent attention keeps one compressed vector for each token, and the part of its key that has RoPE.
        return Layer(kv_values=latent_size + first_number(config, "qk_rope_head_dim"))

    window = None
    if layer_type == "sliding_attention":
        window = first_number(config, "sliding_window") or None
    kv_heads = first_number(config, "num_key_value_heads") or heads
    return Layer(kv_values=2 * kv_heads * head_size, window=window)  # a key and a value for each head


def _layer_type(config: Config, index: int) -> str:
    """One layer's type, as `layer_types` would name it. Configs without that list have three other ways to say it."""
    layer_types = config.get("layer_types")
    if isinstance(layer_types, list) and index < len(layer_types):
        return str(layer_types[index])

    # One character for each layer, where "*" is attention.
    pattern = config.get("hybrid_override_pattern")
    if isinstance(pattern, str) and index < len(pattern):
        return "full_attention" if pattern[index] == "*" else "mamba"

    # Every Nth layer has full attention, and the others are recurrent.
    if period := first_number(config, "full_attention_interval"):
        return "full_attention" if (index + 1) % period == 0 else "linear_attention"

    # Every Nth layer has full attention, and the others have a sliding window. N is 1 in a plain transformer.
    usual_period = _FULL_ATTENTION_EVERY.get(str(config.get("model_type")), 1)
    period = first_number(config, "sliding_window_pattern") or usual_period
    return "full_attention" if (index + 1) % period == 0 else "sliding_attention"


def _state_values(config: Config, width: int) -> int:
    """How many values the state of a linear attention or Mamba layer holds."""
    if heads := first_number(config, "linear_num_value_heads"):
        channels = heads * first_number(config, "linear_value_head_dim")
        state_size = first_number(config, "linear_key_head_dim")
    else:
        channels = width * (first_number(config, "mamba_expand", "expand") or _USUAL_MAMBA_EXPANSION)
        state_size = first_number(config, "mamba_d_state", "ssm_state_size", "state_size")
    return channels * (state_size + _CONVOLUTION_VALUES)
