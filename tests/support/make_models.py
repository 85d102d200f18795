"""Builds small real models in both formats from public checkpoints: `make_models.py PATH`.

The last part of PATH says which one. It runs as a program, so that the tests' own process never loads MLX.
"""

import fcntl
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import parrot
from checkpoints import fetch

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBED = "sentence-transformers/all-MiniLM-L6-v2"
RERANK = "cross-encoder/ms-marco-MiniLM-L6-v2"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
WHISPER = "openai/whisper-tiny"
Q = gguf.GGMLQuantizationType
Kind = gguf.TokenType
FILE_TYPES = {Q.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0, Q.Q4_0: gguf.LlamaFileType.MOSTLY_Q4_0}
SCORING_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


def weights(folder: Path) -> dict[str, np.ndarray]:
    """As float32. numpy has no bfloat16, which is the upper half of a float32."""
    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8:start]).items():
        if entry.get("dtype") in ("F32", "BF16"):
            raw = data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
            bits = (
                np.frombuffer(raw, "<u4") if entry["dtype"] == "F32" else np.frombuffer(raw, "<u2").astype("<u4") << 16
            )
            tensors[name] = bits.view("<f4").reshape(entry["shape"])
    return tensors


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def interleave_rope(matrix: np.ndarray, heads: int) -> np.ndarray:
    """The checkpoint stores each head's rotary halves apart; llama.cpp wants them in pairs."""
    rows, columns = matrix.shape
    return matrix.reshape(heads, 2, -1, columns).transpose(0, 2, 1, 3).reshape(rows, columns)


def chat_gguf(source: Path, out: Path, quant: Q) -> None:
    config = json.loads((source / "config.json").read_text())
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"]
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_name("SmolLM2 135M Instruct")
    writer.add_basename("SmolLM2")
    writer.add_size_label("135M")
    writer.add_finetune("Instruct")
    writer.add_file_type(FILE_TYPES[quant])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    head = config.get("head_dim", config["hidden_size"] // heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_vocab_size(config["vocab_size"])

    vocabulary = tokenizer["model"]["vocab"]
    types = {t["id"]: Kind.CONTROL if t["special"] else Kind.USER_DEFINED for t in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([types.get(i, Kind.NORMAL) for i in range(len(vocabulary))])
    if not tokenizer["model"]["merges"]:
        writer.add_token_merges(["\u0100 \u0100"])  # llama.cpp wants one; this joins two NULs
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in weights(source).items():
        if "q_proj" in name or "k_proj" in name:
            tensor = interleave_rope(tensor, heads if "q_proj" in name else kv_heads)
        kind = Q.F32 if tensor.ndim == 1 else quant
        if kind == Q.Q4_0 and "embed_tokens" in name:
            kind = Q.Q8_0
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(tensor, kind), raw_dtype=kind)
    finish(writer)


def bert_gguf(source: Path, out: Path, reranks: bool) -> None:
    config = json.loads((source / "config.json").read_text())
    writer = gguf.GGUFWriter(out, "bert")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    if not reranks:
        writer.add_pooling_type(gguf.PoolingType.MEAN)

    pieces = (source / "vocab.txt").read_text().splitlines()
    control = [piece.startswith("[") and piece.endswith("]") for piece in pieces]
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(config["type_vocab_size"])
    tokens = []
    for piece, is_control in zip(pieces, control, strict=True):
        # llama.cpp marks word starts where WordPiece marks continuations.
        if is_control:
            tokens.append(piece)
        elif piece.startswith("##"):
            tokens.append(piece.removeprefix("##"))
        else:
            tokens.append("\u2581" + piece)
    writer.add_token_list(tokens)
    writer.add_token_types([Kind.CONTROL if c else Kind.NORMAL for c in control])
    writer.add_bos_token_id(pieces.index("[CLS]"))
    writer.add_eos_token_id(pieces.index("[SEP]"))
    writer.add_sep_token_id(pieces.index("[SEP]"))
    writer.add_unk_token_id(pieces.index("[UNK]"))
    writer.add_pad_token_id(pieces.index("[PAD]"))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, tensor in weights(source).items():
        module, _, part = name.removeprefix("bert.").rpartition(".")
        if module in SCORING_HEAD:
            if reranks:
                writer.add_tensor(f"{SCORING_HEAD[module]}.{part}", tensor)
        else:
            writer.add_tensor(f"{names.get_name(module)}.{part}", tensor)
    finish(writer)


def chat_mlx(source: Path, out: Path) -> None:
    from mlx_lm import convert

    # MLX's CPU backend is fastest in float32.
    convert(str(source), str(out), quantize=True, q_bits=4, q_group_size=64, dtype="float32")


def wide_checkpoint(out: Path) -> Path:
    """Random weights with a large model's KV cache and a small one's compute, to test memory estimates on a CPU."""
    from safetensors.numpy import save_file

    shutil.copytree(fetch(CHAT), out, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 8, "head_dim": 128}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16}
    config = json.loads((out / "config.json").read_text()) | sizes
    (out / "config.json").write_text(json.dumps(config))
    layer = {f"self_attn.{each}_proj": (2048, 128) for each in "qkv"} | {"self_attn.o_proj": (128, 2048)}
    layer |= {"mlp.gate_proj": (256, 128), "mlp.up_proj": (256, 128), "mlp.down_proj": (128, 256)}
    layer |= {"input_layernorm": (128,), "post_attention_layernorm": (128,)}
    shapes = {f"layers.{n}.{name}": shape for n in range(8) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (config["vocab_size"], 128), "norm": (128,)}
    random = np.random.default_rng(0)
    tensors = {f"model.{name}.weight": random.normal(0, 0.02, shape).astype("f4") for name, shape in shapes.items()}
    save_file(tensors, out / "model.safetensors")
    return out


def gguf_of(checkpoint, out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        chat_gguf(checkpoint(Path(folder)), out, Q.Q8_0)


def seeing_parrot(out: Path) -> None:
    """The parrot beside a projector of random weights. An image changes nothing of what it says, but it is read."""
    out.mkdir()
    gguf_of(parrot.checkpoint, out / "parrot-Q8_0.gguf")
    writer = gguf.GGUFWriter(out / "mmproj-parrot-F32.gguf", "clip")
    writer.add_string("clip.projector_type", "gemma3")
    writer.add_bool("clip.has_vision_encoder", True)
    sizes = {"image_size": 112, "patch_size": 14, "embedding_length": 32, "feed_forward_length": 64, "block_count": 1}
    for name, size in (sizes | {"projection_dim": parrot.WIDTH, "attention.head_count": 1}).items():
        writer.add_uint32(f"clip.vision.{name}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for name in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{name}", [0.5] * 3)
    shapes = {f"v.blk.0.attn_{each}": (32, 32) for each in ("q", "k", "v", "out")}
    shapes |= {"v.blk.0.ffn_up": (64, 32), "v.blk.0.ffn_down": (32, 64), "v.blk.0.ln1": (32,), "v.blk.0.ln2": (32,)}
    shapes |= {"v.patch_embd": (32, 3, 14, 14), "v.position_embd": (64, 32), "v.post_ln": (32,)}
    shapes |= {"mm.soft_emb_norm": (32,), "mm.input_projection": (32, parrot.WIDTH)}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.random.default_rng(0).normal(0, 0.1, shape).astype("f4"))
    finish(writer)


def copy_of(repo: str, out: Path) -> None:
    shutil.copytree(fetch(repo), out)


def vision_mlx(out: Path) -> None:
    """SmolVLM in float32 and with one tile for an image, where it would have 17. A CPU then needs far less time."""
    from safetensors.numpy import save_file

    source = fetch(VISION)
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(weights(source), out / "model.safetensors", {"format": "pt"})
    changes = {"config.json": {"torch_dtype": "float32"}, "preprocessor_config.json": {"do_image_splitting": False}}
    for name, change in changes.items():
        (out / name).write_text(json.dumps(json.loads((out / name).read_text()) | change))


RECIPES = {
    "all-MiniLM-L6-v2": partial(copy_of, EMBED),
    "ms-marco-MiniLM-L6-v2": partial(copy_of, RERANK),
    "whisper-tiny": partial(copy_of, WHISPER),
    "SmolVLM-256M-Instruct": vision_mlx,
    "parrot-vision": seeing_parrot,
    "wide-fp32": wide_checkpoint,
    "wide-Q8_0.gguf": lambda out: gguf_of(wide_checkpoint, out),
    "parrot-fp32": parrot.checkpoint,
    "parrot-coder-fp32": partial(parrot.checkpoint, fills_in=True),
    "parrot-coder-Q8_0.gguf": lambda out: gguf_of(partial(parrot.checkpoint, fills_in=True), out),
    "parrot-Q8_0.gguf": lambda out: gguf_of(parrot.checkpoint, out),
    "SmolLM2-135M-Instruct-Q8_0.gguf": lambda out: chat_gguf(fetch(CHAT), out, Q.Q8_0),
    "SmolLM2-135M-Instruct-Q4_0.gguf": lambda out: chat_gguf(fetch(CHAT), out, Q.Q4_0),
    "SmolLM2-135M-Instruct-4bit": lambda out: chat_mlx(fetch(CHAT), out),
    "all-MiniLM-L6-v2-F32.gguf": lambda out: bert_gguf(fetch(EMBED), out, reranks=False),
    "ms-marco-MiniLM-L6-v2-F32.gguf": lambda out: bert_gguf(fetch(RERANK), out, reranks=True),
}

if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_name(f".{target.name}.partial")
    with target.with_name(f".{target.name}.lock").open("w") as lock:
        # Two test processes may want the same model.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            RECIPES[target.name](unfinished)
            unfinished.rename(target)
