"""The dimensions of the models that people run, by the names of their `config.json`.

    FAMILIES[name]              a `Family`, such as that of "Qwen3.5-35B-A3B"
    family.config()             its `config.json`
    family.cut(layers)          the same with fewer layers, down to `family.least_layers`

hollow.py writes these at their real size, and miniatures.py at toy size. Each entry says where its numbers are from.
Those that are from memory have not been compared with the publisher's config.
"""

from dataclasses import dataclass, field, replace

SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"


@dataclass(frozen=True)
class Family:
    """One real model's architecture and dimensions."""

    hf_class: str  # what the config's `architectures` names
    dimensions: dict  # the language model's part of the config
    wrapper: str | None = None  # the `model_type` of a config that holds the dimensions in its `text_config`
    unpublished: tuple[str, ...] = ()  # the keys that the published config leaves to their defaults
    least_layers: int = field(default=2, kw_only=True)  # the depth that has a layer of every kind

    def cut(self, layers):
        """The same model with only its first layers, or whole if `layers` is None."""
        if layers is None:
            return self
        depth = self.dimensions["num_hidden_layers"]
        if not self.least_layers <= layers <= depth:
            raise ValueError(f"layers must be from {self.least_layers}, which has a layer of every kind, to {depth}")
        by_layer = {"layer_types", "layers_block_type", "hybrid_override_pattern"} & self.dimensions.keys()
        shortened = {key: self.dimensions[key][:layers] for key in by_layer}
        return replace(self, dimensions=self.dimensions | shortened | {"num_hidden_layers": layers})

    def changed(self, **dimensions):
        """The same model with other dimensions, which its config must then state."""
        unpublished = tuple(key for key in self.unpublished if key not in dimensions)
        return replace(self, dimensions=self.dimensions | dimensions, unpublished=unpublished)

    def kinds(self):
        """The kinds of layer that it has, in the words of docs/families.md."""
        keys = self.dimensions.keys()
        if keys & {"linear_conv_kernel_dim", "conv_kernel", "conv_L_cache"}:
            kind = "hybrid recurrent"
        elif "sliding_window" in keys:
            kind = "sliding window"
        elif "kv_lora_rank" in keys:
            kind = "latent attention"
        else:
            kind = "full attention"
        return [kind, "experts"] if keys & {"num_experts_per_tok", "top_k_experts"} else [kind]

    def config(self):
        """The `config.json`, laid out as its publisher does."""
        published = {key: value for key, value in self.dimensions.items() if key not in self.unpublished}
        if not self.wrapper:
            return {"architectures": [self.hf_class], **published}
        config = {"architectures": [self.hf_class], "model_type": self.wrapper, "text_config": published}
        # mlx-lm takes a Gemma's vocabulary from the top level alone.
        return config | {key: published[key] for key in ("vocab_size",) if key in published}


# fmt: off
_QWEN_3_5 = {
    "vocab_size": 248320, "max_position_embeddings": 262144, "rms_norm_eps": 1e-6, "tie_word_embeddings": False,
    "head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10],
    },
}
_GEMMA_4 = {
    "model_type": "gemma4_text", "vocab_size": 262144, "max_position_embeddings": 262144, "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True, "head_dim": 256, "global_head_dim": 512, "attention_k_eq_v": True,
    "sliding_window": 1024, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "use_double_wide_mlp": False,
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
}
# In the pattern M is a Mamba layer, E is experts and * is attention.
_NEMOTRON_PATTERN = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
_NEMOTRON_H = {
    "model_type": "nemotron_h", "num_hidden_layers": 52, "hybrid_override_pattern": _NEMOTRON_PATTERN,
    "hidden_size": 2688, "intermediate_size": 1856, "num_attention_heads": 32, "num_key_value_heads": 2,
    "head_dim": 128, "mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8,
    "conv_kernel": 4, "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712, "norm_topk_prob": True,
    "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1, "attention_bias": False, "mlp_bias": False,
    "mamba_proj_bias": False, "use_bias": False, "use_conv_bias": True, "vocab_size": 131072,
    "max_position_embeddings": 262144, "norm_eps": 1e-5, "layer_norm_epsilon": 1e-5, "rope_theta": 10000,
    "tie_word_embeddings": False,
}

FAMILIES = {
    # From memory, and without its scaling of RoPE.
    "Llama-3.1-8B": Family("LlamaForCausalLM", {
        "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": False,
    }, unpublished=("head_dim",), least_layers=1),
    # From memory.
    "Qwen3-8B": Family("Qwen3ForCausalLM", {
        "model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936,
        "max_position_embeddings": 40960, "rms_norm_eps": 1e-6, "rope_theta": 1e6, "tie_word_embeddings": False,
    }, least_layers=1),
    # From the publisher's config.
    "Qwen3.5-27B": Family("Qwen3_5ForConditionalGeneration", _QWEN_3_5 | {
        "model_type": "qwen3_5_text", "num_hidden_layers": 64, "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 16,
        "hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24, "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    }, "qwen3_5", least_layers=4),
    # From the publisher's config.
    "Qwen3.5-35B-A3B": Family("Qwen3_5MoeForConditionalGeneration", _QWEN_3_5 | {
        "model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 10,
        "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32,
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }, "qwen3_5_moe", least_layers=4),
    # From memory. The unpublished ones are mlx-lm's and the converter's defaults.
    "gemma-3-4b": Family("Gemma3ForConditionalGeneration", {
        "model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560, "intermediate_size": 10240,
        "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262208,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "rope_theta": 1e6, "tie_word_embeddings": True,
    }, "gemma3", (
        "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size", "max_position_embeddings",
        "rms_norm_eps", "rope_theta", "tie_word_embeddings",
    ), least_layers=6),
    # From the config of NVIDIA's build.
    "gemma-4-31B": Family("Gemma4ForConditionalGeneration", _GEMMA_4 | {
        "num_hidden_layers": 60, "layer_types": ([SLIDING] * 5 + [FULL]) * 10, "hidden_size": 5376,
        "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 16,
        "num_global_key_value_heads": 4, "enable_moe_block": False,
    }, "gemma4", least_layers=6),
    # From the publisher's config.
    "gemma-4-26B-A4B": Family("Gemma4ForConditionalGeneration", _GEMMA_4 | {
        "num_hidden_layers": 30, "layer_types": ([SLIDING] * 5 + [FULL]) * 5, "hidden_size": 2816,
        "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8,
        "num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
        "moe_intermediate_size": 704,
    }, "gemma4", least_layers=6),
    # From the publisher's config.
    "gpt-oss-20b": Family("GptOssForCausalLM", {
        "model_type": "gpt_oss", "num_hidden_layers": 24, "layer_types": [SLIDING, FULL] * 12, "hidden_size": 2880,
        "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
        "sliding_window": 128, "num_local_experts": 32, "num_experts_per_tok": 4, "vocab_size": 201088,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000, "tie_word_embeddings": False,
        "rope_scaling": {
            "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0,
            "beta_slow": 1.0, "truncate": False,
        },
    }),
    # From memory. Mistral Small 3.2 has the same sizes.
    "Devstral-Small-2-24B": Family("Mistral3ForConditionalGeneration", {
        "model_type": "ministral3", "num_hidden_layers": 40, "hidden_size": 5120, "intermediate_size": 32768,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 131072,
        "max_position_embeddings": 393216, "rms_norm_eps": 1e-5, "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e8, "factor": 48.0, "original_max_position_embeddings": 8192,
            "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
        },
    }, "mistral3", least_layers=1),
    # From memory.
    "GLM-4.5-Air": Family("Glm4MoeForCausalLM", {
        "model_type": "glm4_moe", "num_hidden_layers": 46, "hidden_size": 4096, "intermediate_size": 10944,
        "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "partial_rotary_factor": 0.5,
        "attention_bias": True, "use_qk_norm": False, "first_k_dense_replace": 1, "n_routed_experts": 128,
        "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "norm_topk_prob": True,
        "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 1,
        "vocab_size": 151552, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "rope_scaling": None, "tie_word_embeddings": False,
    }),
    # From mlx-lm's defaults, which are this model's.
    "GLM-4.7-Flash": Family("Glm4MoeLiteForCausalLM", {
        "model_type": "glm4_moe_lite", "num_hidden_layers": 47, "hidden_size": 2048, "intermediate_size": 10240,
        "num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768, "kv_lora_rank": 512,
        "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "first_k_dense_replace": 1,
        "n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
        "topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True, "routed_scaling_factor": 1.8,
        "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 1, "vocab_size": 154880,
        "max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": False,
    }),
    # From memory.
    "DeepSeek-V2-Lite": Family("DeepseekV2ForCausalLM", {
        "model_type": "deepseek_v2", "num_hidden_layers": 27, "hidden_size": 2048, "intermediate_size": 10944,
        "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 1,
        "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408,
        "topk_method": "greedy", "scoring_func": "softmax", "norm_topk_prob": False, "routed_scaling_factor": 1.0,
        "n_group": 1, "topk_group": 1, "vocab_size": 102400, "max_position_embeddings": 163840, "rms_norm_eps": 1e-6,
        "rope_theta": 10000, "tie_word_embeddings": False,
        "rope_scaling": {
            "type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1,
            "mscale": 0.707, "mscale_all_dim": 0.707,
        },
    }),
    # From the publisher's config.
    "Nemotron-3-Nano-30B-A3B": Family("NemotronHForCausalLM", _NEMOTRON_H, least_layers=6),
    # From the publisher's config, which lists the layers and doesn't count them. Its prediction layer is left out.
    "Nemotron-3.5-Lightning-30B-A3B": Family("NemotronHForCausalLM", _NEMOTRON_H | {
        "layers_block_type": [{"M": "mamba", "E": "moe", "*": "attention"}[kind] for kind in _NEMOTRON_PATTERN],
        "max_position_embeddings": 1048576,
    }, unpublished=("num_hidden_layers", "hybrid_override_pattern"), least_layers=6),
    # From public copies of the publisher's config. The feed-forward width is two thirds of `block_ff_dim`.
    "LFM2-1.2B": Family("Lfm2ForCausalLM", {
        "model_type": "lfm2", "num_hidden_layers": 16,
        "layer_types": [FULL if index in (2, 5, 8, 10, 12, 14) else "conv" for index in range(16)],
        "hidden_size": 2048, "block_dim": 2048, "block_ff_dim": 12288, "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256, "num_attention_heads": 32, "num_key_value_heads": 8,
        "conv_L_cache": 3, "conv_bias": False, "vocab_size": 65536, "max_position_embeddings": 128000,
        "norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": True,
    }, unpublished=("tie_word_embeddings",), least_layers=3),
}
# fmt: on
