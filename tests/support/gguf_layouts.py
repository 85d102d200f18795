"""The header keys and the tensors' shapes that llama.cpp's converter gives each architecture.

Everything follows from a family's dimensions, which are `d` throughout. Shapes are numpy's: rows, then columns.
"""

from types import SimpleNamespace

import gguf

from support.families import FULL, LINEAR, SLIDING

# The header keys that are a config's value as it is. Where two config keys give one header key, the later wins.
_COPIED = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "first_k_dense_replace": "leading_dense_block_count",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "conv_kernel": "ssm.conv_kernel",
    "ssm_state_size": "ssm.state_size",
    "n_groups": "ssm.group_count",
    "mamba_num_heads": "ssm.time_step_rank",
    "conv_L_cache": "shortconv.l_cache",
}
_ROPE_FLOATS = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}


def layout(family):
    """A family's GGUF architecture, its header keys without their prefix, and its tensors' shapes by name."""
    dimensions = family.dimensions
    d = SimpleNamespace(**dimensions)
    architecture, describe = _ARCHITECTURES[d.model_type]
    own_keys, layers = describe(d)

    keys = {key: dimensions[name] for name, key in _COPIED.items() if dimensions.get(name)}
    if "head_dim" in dimensions:
        keys |= _head_keys(d.head_dim)
    keys |= _rope_keys(dimensions) | own_keys | {"block_count": len(layers)}
    if len(layers) > d.num_hidden_layers:
        keys["nextn_predict_layers"] = len(layers) - d.num_hidden_layers

    shapes = {"token_embd.weight": (d.vocab_size, d.hidden_size), final_norm(architecture): (d.hidden_size,)}
    if not d.tie_word_embeddings:
        shapes["output.weight"] = (d.vocab_size, d.hidden_size)
    if architecture == "gemma4":
        shapes["rope_freqs.weight"] = (d.global_head_dim // 2,)
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return architecture, keys, shapes


def final_norm(architecture):
    """The name of the norm before the output head."""
    return "token_embd_norm.weight" if architecture == "lfm2" else "output_norm.weight"


def writer_for(path, architecture, keys):
    """A GGUF writer that has these header keys, each with the type that the converter gives it."""
    writer = gguf.GGUFWriter(path, architecture)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in keys.items():
        adders[type(value)](f"{architecture}.{key}", value)
    return writer


def _head_keys(size, suffix=""):
    return {f"attention.key_length{suffix}": size, f"attention.value_length{suffix}": size}


def _rope_keys(dimensions):
    rope = dimensions.get("rope_parameters") or dimensions.get("rope_scaling") or {}
    rope = {"rope_theta": dimensions.get("rope_theta")} | rope.get(FULL, rope)
    keys = {key: float(rope[name]) for name, key in _ROPE_FLOATS.items() if name in rope}
    if "factor" in rope:
        keys["rope.scaling.type"] = rope.get("rope_type") or rope["type"]
    if "original_max_position_embeddings" in rope:
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if "truncate" in rope:
        keys["rope.scaling.yarn_truncate"] = rope["truncate"]
    return keys


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _norms(d, *names):
    return {f"{name}.weight": (d.hidden_size,) for name in names}


def _attention(d, head, kv_heads, normed=True, gated=False):
    queries = d.num_attention_heads * head
    shapes = _weights(
        attn_q=(queries * (2 if gated else 1), d.hidden_size),
        attn_k=(kv_heads * head, d.hidden_size),
        attn_v=(kv_heads * head, d.hidden_size),
        attn_output=(d.hidden_size, queries),
    )
    return shapes | (_weights(attn_q_norm=(head,), attn_k_norm=(head,)) if normed else {})


def _feed_forward(d, width, suffix="", stack=(), gated=True):
    shapes = {f"ffn_{name}{suffix}": (*stack, width, d.hidden_size) for name in (("gate", "up") if gated else ("up",))}
    return _weights(**shapes, **{f"ffn_down{suffix}": (*stack, d.hidden_size, width)})


def _experts(d, count, width, gated=True):
    return _weights(ffn_gate_inp=(count, d.hidden_size)) | _feed_forward(d, width, "_exps", (count,), gated)


def _prediction_layer(d, layer):
    """A layer for multi-token prediction, which the converter adds after the model's own."""
    norms = _norms(d, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    return layer | norms | {"nextn.eh_proj.weight": (d.hidden_size, 2 * d.hidden_size)}


def _llama(d):
    layer = _norms(d, "attn_norm", "ffn_norm") | _attention(d, d.head_dim, d.num_key_value_heads, normed=False)
    keys = {"vocab_size": d.vocab_size, "rope.dimension_count": d.head_dim}
    return keys, [layer | _feed_forward(d, d.intermediate_size)] * d.num_hidden_layers


def _qwen3(d):
    layer = _norms(d, "attn_norm", "ffn_norm") | _attention(d, d.head_dim, d.num_key_value_heads)
    return {}, [layer | _feed_forward(d, d.intermediate_size)] * d.num_hidden_layers


def _qwen3_5(d):
    heads = d.linear_num_value_heads
    inner = heads * d.linear_value_head_dim
    channels = inner + 2 * d.linear_num_key_heads * d.linear_key_head_dim
    recurrent = {"ssm_a": (heads,), "ssm_dt.bias": (heads,)} | _weights(
        attn_qkv=(channels, d.hidden_size),
        attn_gate=(inner, d.hidden_size),
        ssm_conv1d=(channels, d.linear_conv_kernel_dim),
        ssm_alpha=(heads, d.hidden_size),
        ssm_beta=(heads, d.hidden_size),
        ssm_norm=(d.linear_value_head_dim,),
        ssm_out=(d.hidden_size, inner),
    )
    common = _norms(d, "attn_norm", "post_attention_norm")
    if hasattr(d, "num_experts"):
        common |= _experts(d, d.num_experts, d.moe_intermediate_size) | _norms(d, "ffn_gate_inp_shexp")
        common |= _feed_forward(d, d.shared_expert_intermediate_size, "_shexp")
    else:
        common |= _feed_forward(d, d.intermediate_size)
    kinds = {LINEAR: common | recurrent, FULL: common | _attention(d, d.head_dim, d.num_key_value_heads, gated=True)}
    layers = [kinds[kind] for kind in d.layer_types] + [_prediction_layer(d, kinds[FULL])] * d.mtp_num_hidden_layers
    keys = {
        "ssm.inner_size": inner,
        "attention.recurrent_layers": ["ssm_a" in layer for layer in layers],
        "rope.dimension_count": int(d.head_dim * d.rope_parameters["partial_rotary_factor"]),
        "rope.dimension_sections": [*d.rope_parameters["mrope_section"], 0],
    }
    return keys, layers


def _gemma_layer(d, head, kv_heads):
    norms = _norms(d, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    return norms | _attention(d, head, kv_heads) | _feed_forward(d, d.intermediate_size)


def _gemma3(d):
    return {}, [_gemma_layer(d, d.head_dim, d.num_key_value_heads)] * d.num_hidden_layers


def _gemma4(d):
    kv_heads = {SLIDING: d.num_key_value_heads, FULL: d.num_global_key_value_heads}
    kinds = {
        SLIDING: _gemma_layer(d, d.head_dim, kv_heads[SLIDING]),
        FULL: _gemma_layer(d, d.global_head_dim, kv_heads[FULL]),
    }
    del kinds[FULL]["attn_v.weight"]  # A global layer's keys serve as its values.
    common = _weights(layer_output_scale=(1,))
    if d.enable_moe_block:
        common |= _norms(d, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        common |= {"ffn_gate_inp.scale": (d.hidden_size,), "ffn_down_exps.scale": (d.num_experts,)}
        common |= _weights(
            ffn_gate_inp=(d.num_experts, d.hidden_size),
            ffn_gate_up_exps=(d.num_experts, 2 * d.moe_intermediate_size, d.hidden_size),
            ffn_down_exps=(d.num_experts, d.hidden_size, d.moe_intermediate_size),
        )
    keys = _head_keys(d.global_head_dim) | _head_keys(d.head_dim, "_swa")
    keys |= {
        "attention.head_count_kv": [kv_heads[kind] for kind in d.layer_types],
        "attention.sliding_window_pattern": [kind == SLIDING for kind in d.layer_types],
        "attention.shared_kv_layers": d.num_kv_shared_layers,
        "embedding_length_per_layer_input": d.hidden_size_per_layer_input,
        "rope.freq_base_swa": d.rope_parameters[SLIDING]["rope_theta"],
        "rope.dimension_count": d.global_head_dim,
        "rope.dimension_count_swa": d.head_dim,
    }
    return keys, [kinds[kind] | common for kind in d.layer_types]


def _gpt_oss(d):
    matrices = _attention(d, d.head_dim, d.num_key_value_heads, normed=False)
    matrices |= _experts(d, d.num_local_experts, d.intermediate_size)
    biases = {name.replace(".weight", ".bias"): shape[:-1] for name, shape in matrices.items()}
    layer = _norms(d, "attn_norm", "post_attention_norm") | _weights(attn_sinks=(d.num_attention_heads,))
    return {"expert_feed_forward_length": d.intermediate_size}, [layer | matrices | biases] * d.num_hidden_layers


def _ministral3(d):
    keys, layers = _llama(d)
    keys |= {
        "rope.scaling.yarn_log_multiplier": d.rope_parameters["mscale_all_dim"],
        "attention.temperature_scale": d.rope_parameters["llama_4_scaling_beta"],
    }
    return keys, layers


def _dense_then_sparse(d, common, has_routing_bias):
    """The layers of DeepSeek and GLM: the first have a feed-forward network, and the rest have experts."""
    dense = common | _feed_forward(d, d.intermediate_size)
    sparse = common | _experts(d, d.n_routed_experts, d.moe_intermediate_size)
    sparse |= _feed_forward(d, d.n_shared_experts * d.moe_intermediate_size, "_shexp")
    if has_routing_bias:
        sparse["exp_probs_b.bias"] = (d.n_routed_experts,)
    return [dense if index < d.first_k_dense_replace else sparse for index in range(d.num_hidden_layers)]


def _glm4_moe(d):
    attention = _attention(d, d.head_dim, d.num_key_value_heads, normed=False)
    biases = {f"attn_{name}.bias": attention[f"attn_{name}.weight"][:1] for name in "qkv"}
    common = _norms(d, "attn_norm", "post_attention_norm") | attention | biases
    layers = _dense_then_sparse(d, common, has_routing_bias=True)
    head = _weights(**dict.fromkeys(("nextn.embed_tokens", "nextn.shared_head_head"), (d.vocab_size, d.hidden_size)))
    keys = {
        "rope.dimension_count": int(d.head_dim * d.partial_rotary_factor),
        "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID.value,
    }
    return keys, layers + [_prediction_layer(d, layers[-1]) | head] * d.num_nextn_predict_layers


def _latent_attention(d):
    heads = d.num_attention_heads
    queries = heads * (d.qk_nope_head_dim + d.qk_rope_head_dim)
    shapes = _weights(
        attn_kv_a_mqa=(d.kv_lora_rank + d.qk_rope_head_dim, d.hidden_size),
        attn_kv_a_norm=(d.kv_lora_rank,),
        attn_k_b=(heads, d.kv_lora_rank, d.qk_nope_head_dim),
        attn_v_b=(heads, d.v_head_dim, d.kv_lora_rank),
        attn_output=(d.hidden_size, heads * d.v_head_dim),
    )
    if rank := d.q_lora_rank:
        return shapes | _weights(attn_q_a=(rank, d.hidden_size), attn_q_a_norm=(rank,), attn_q_b=(queries, rank))
    return shapes | _weights(attn_q=(queries, d.hidden_size))


def _deepseek2(d):
    """As the converter writes it with `--no-mtp`, because b9222 refuses a GLM that has its prediction layer."""
    common = _norms(d, "attn_norm", "ffn_norm") | _latent_attention(d)
    layers = _dense_then_sparse(d, common, has_routing_bias=d.topk_method == "noaux_tc")
    keys = {
        "vocab_size": d.vocab_size,
        "attention.head_count_kv": 1,
        "attention.key_length": d.kv_lora_rank + d.qk_rope_head_dim,
        "attention.value_length": d.kv_lora_rank,
        "attention.key_length_mla": d.qk_nope_head_dim + d.qk_rope_head_dim,
        "attention.value_length_mla": d.v_head_dim,
        "rope.dimension_count": d.qk_rope_head_dim,
        "expert_gating_func": gguf.ExpertGatingFuncType[d.scoring_func.upper()].value,
    }
    if hasattr(d, "rope_scaling"):
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * d.rope_scaling["mscale_all_dim"]
    if not d.q_lora_rank and d.num_hidden_layers != 27:
        # llama.cpp knows DeepSeek-V2-Lite by its depth, and requires this key at any other.
        keys["attention.q_lora_rank"] = 0
    return keys, layers


def _nemotron_h(d):
    heads = d.mamba_num_heads
    inner = heads * d.mamba_head_dim
    channels = inner + 2 * d.n_groups * d.ssm_state_size
    mamba = {"ssm_a": (heads, 1), "ssm_d": (heads, 1), "ssm_dt.bias": (heads,), "ssm_conv1d.bias": (channels,)}
    mamba |= _weights(
        ssm_in=(inner + channels + heads, d.hidden_size),
        ssm_conv1d=(channels, d.conv_kernel),
        ssm_norm=(d.n_groups, inner // d.n_groups),
        ssm_out=(d.hidden_size, inner),
    )
    experts = _experts(d, d.n_routed_experts, d.moe_intermediate_size, gated=False)
    experts |= _feed_forward(d, d.moe_shared_expert_intermediate_size, "_shexp", gated=False)
    experts["exp_probs_b.bias"] = (d.n_routed_experts,)
    kinds = {"M": mamba, "E": experts, "*": _attention(d, d.head_dim, d.num_key_value_heads, normed=False)}
    pattern = d.hybrid_override_pattern
    keys = {
        "vocab_size": d.vocab_size,
        "ssm.inner_size": inner,
        "feed_forward_length": [d.moe_intermediate_size if kind == "E" else 0 for kind in pattern],
        "attention.head_count_kv": [d.num_key_value_heads if kind == "*" else 0 for kind in pattern],
        "rope.dimension_count": d.head_dim,
        "rope.scaling.finetuned": False,
    }
    return keys, [_norms(d, "attn_norm") | kinds[kind] for kind in pattern]


def _lfm2(d):
    width = d.block_ff_dim * 2 // 3
    common = _norms(d, "attn_norm", "ffn_norm") | _feed_forward(d, width)
    convolution = {
        "shortconv.conv.weight": (d.hidden_size, d.conv_L_cache),
        "shortconv.in_proj.weight": (3 * d.hidden_size, d.hidden_size),
        "shortconv.out_proj.weight": (d.hidden_size, d.hidden_size),
    }
    kinds = {"conv": convolution, FULL: _attention(d, d.hidden_size // d.num_attention_heads, d.num_key_value_heads)}
    keys = {
        "vocab_size": d.vocab_size,
        "feed_forward_length": width,
        "attention.head_count_kv": [d.num_key_value_heads if kind == FULL else 0 for kind in d.layer_types],
    }
    return keys, [common | kinds[kind] for kind in d.layer_types]


# For each `model_type`: llama.cpp's name, and the function that returns its own header keys and its layers.
_ARCHITECTURES = {
    "llama": ("llama", _llama),
    "qwen3": ("qwen3", _qwen3),
    "qwen3_5_text": ("qwen35", _qwen3_5),
    "qwen3_5_moe_text": ("qwen35moe", _qwen3_5),
    "gemma3_text": ("gemma3", _gemma3),
    "gemma4_text": ("gemma4", _gemma4),
    "gpt_oss": ("gpt-oss", _gpt_oss),
    "ministral3": ("mistral3", _ministral3),
    "glm4_moe": ("glm4moe", _glm4_moe),
    "glm4_moe_lite": ("deepseek2", _deepseek2),
    "deepseek_v2": ("deepseek2", _deepseek2),
    "nemotron_h": ("nemotron_h_moe", _nemotron_h),
    "lfm2": ("lfm2", _lfm2),
}
