"""Miniatures: a real family's architecture at toy size, with random weights, in float32.

    real.miniature("gemma-3-4b", engine)                        its path, in the engine's format
    real.miniature_variant("gemma-3-4b", engine, context=2048)  a config's variant that runs it

The names are those of `families.FAMILIES`. Each ASCII character is one token, and a sliding window is `WINDOW` tokens.
A greedy reply is lower-case letters that never end by themselves, and each depends on all that came before it. The
two formats have different weights.

`python -m support.miniatures gguf|mlx FOLDER` writes all of them in one format.
"""

import json
import string
import sys
import zlib
from pathlib import Path

import numpy as np
from gguf import LlamaFileType

from support import gguf_layouts
from support.families import FAMILIES
from support.vocabulary import END, Vocabulary

WINDOW = 128
WIDTH = 64
VOCABULARY = Vocabulary(272)

# The toy value of each dimension, for the families that have it. Metal's kernels want heads of a multiple of 32.
# fmt: off
_TOY = {
    "hidden_size": WIDTH, "block_dim": WIDTH, "intermediate_size": 64, "block_ff_dim": 96, "block_multiple_of": 32,
    "vocab_size": VOCABULARY.size, "sliding_window": WINDOW,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
    "num_global_key_value_heads": 1, "global_head_dim": 64,
    "q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    "mamba_num_heads": 2, "mamba_head_dim": 64, "ssm_state_size": 32, "n_groups": 1,
    "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "top_k_experts": 2,
    "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32,
}
# fmt: on
_QUERIES = tuple(f"{name}.weight" for name in ("attn_q", "attn_q_b", "q_proj", "q_b_proj", "q_norm", "q_layernorm"))
_NORMS_BEFORE_GELU = (".ffn_norm.weight", ".pre_ffw_norm_2.weight")  # as GGUF names them


def shrunk(name):
    """A family at toy size, with a layer of every kind that it has, and two at least."""
    family = FAMILIES[name]
    family = family.cut(max(2, family.least_layers))
    toy = {key: value for key, value in _TOY.items() if family.dimensions.get(key)}
    if "mrope_section" in (rope := family.dimensions.get("rope_parameters", {})):
        toy["rope_parameters"] = rope | {"mrope_section": [2, 1, 1]}
    return family.changed(**toy)


def write(name, family, vocabulary, fill, model_format, folder):
    """Writes NAME-F32.gguf or NAME-fp32/ into a folder, with the tensors that `fill(tensor_name, shape)` gives."""
    folder.mkdir(parents=True, exist_ok=True)
    if model_format == "mlx":
        _write_mlx(family, vocabulary, fill, folder / f"{name}-fp32")
    else:
        _write_gguf(family, vocabulary, fill, folder / f"{name}-F32.gguf")


def _steadied(family, name, tensor):
    """Scales the tensors that would magnify Gemma's rounding, which depends on the size of a batch."""
    model_type = family.dimensions["model_type"]
    if model_type.startswith("gemma") and name.endswith(_NORMS_BEFORE_GELU):
        # llama.cpp looks GELU up in a 16-bit table for inputs between -10 and 10, so the inputs go far outside it.
        # The norm that follows the feed-forward layer brings its output back to size.
        return tensor * 10_000
    if model_type == "gemma4_text" and name.endswith("q_norm.weight"):
        # Gemma 4 doesn't divide its scores by the root of a head's size, so its queries need less gain than others'.
        return tensor / 4
    return tensor


def _write_gguf(family, vocabulary, fill, path):
    architecture, keys, shapes = gguf_layouts.layout(family)
    writer = gguf_layouts.writer_for(path, architecture, keys)
    writer.add_file_type(LlamaFileType.ALL_F32)
    vocabulary.add_to_gguf(writer)
    for name, shape in shapes.items():
        writer.add_tensor(name, _steadied(family, name, fill(name, shape)).astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_mlx(family, vocabulary, fill, folder):
    from safetensors.numpy import save_file

    from support import mlx_layouts

    shapes = mlx_layouts.stored_tensors(family, mlx_layouts.lazy_model(family))
    tensors = {name: _steadied(family, name, fill(name, tensor.shape)).astype("f4") for name, tensor in shapes.items()}
    if family.dimensions["model_type"] == "gemma3_text":
        # Gemma 3 adds one to a norm's weights as it runs.
        tensors |= {name: tensor - 1 for name, tensor in tensors.items() if "norm" in name}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    vocabulary.save(folder)
    config = family.config() | {"torch_dtype": "float32", "eos_token_id": vocabulary.id(END)}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def is_embedding(name):
    return name.endswith(("token_embd.weight", "embed_tokens.weight", "embeddings.weight"))


def is_head(name):
    return name == "output.weight" or name.endswith("lm_head.weight")


def is_final_norm(name):
    return "norm" in name and not any(part.isdigit() for part in name.split("."))


def random_tensor(name, shape):
    """Weights that keep every layer's output about as large as its input. The name is the seed."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
    if is_embedding(name) or is_head(name):
        return _only_letters(noise) / 8
    if is_final_norm(name):
        # The head sees only the first half. The signs keep a tied head from repeating the last token.
        return np.sign(noise) * (np.arange(WIDTH) < WIDTH // 2) * 4
    if name.endswith("ssm_a"):
        return np.full(shape, -0.005)  # A recurrent state then fades over hundreds of tokens, and not over a few.
    if name.endswith("A_log"):
        return np.full(shape, np.log(0.005))
    # Large queries make attention pick out a few tokens. An even average would give one letter again and again.
    gain = 8 if name.endswith(_QUERIES) else 1
    if any(part in name for part in ("norm", "scale", "scalar", "rope_freqs")):
        return np.full(shape, gain)
    if len(shape) == 1 or name.endswith("bias"):
        return noise / 10
    inputs = np.prod(shape[1:]) if "conv" in name else shape[-1]
    return gain * noise / np.sqrt(inputs)


def _only_letters(rows):
    """Makes a letter always win: to the head, letters are opposite pairs and every other token is zero."""
    letters = [VOCABULARY.id(letter) for letter in string.ascii_lowercase]
    half = rows[letters[:13], : WIDTH // 2]
    rows[:, : WIDTH // 2] = 0
    rows[letters, : WIDTH // 2] = np.concatenate([half, -half])
    return rows


if __name__ == "__main__":
    for each in FAMILIES:
        write(each, shrunk(each), VOCABULARY, random_tensor, sys.argv[1], Path(sys.argv[2]))
