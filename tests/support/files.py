"""Model files with true headers and no real weights."""

import json
import math
import struct

_TYPES = {"F32": (0, 1, 4), "F16": (1, 1, 2), "Q4_0": (2, 32, 18), "Q8_0": (8, 32, 34), "Q6_K": (14, 256, 210)}
_TYPES |= {"Q2_0": (42, 64, 18), "F8_E4M3": (43, 1, 1), "unknown": (99, 32, 12)}
_DTYPE_BYTES = {"F32": 4, "U32": 4, "F16": 2, "BF16": 2, "U8": 1, "I32": 4, "F8_E4M3": 1}


def _text(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value):
    """A metadata value's GGUF type and its bytes."""
    if isinstance(value, list):
        parts = [_value(item) for item in value]
        return 9, struct.pack("<IQ", parts[0][0], len(parts)) + b"".join(data for _, data in parts)
    if isinstance(value, str):
        return 8, _text(value)
    kind, code = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}[type(value)]
    return kind, struct.pack(f"<{code}", value)


def gguf(path, architecture="llama", tensors=None, version=3, general=None, **keys):
    """Writes a GGUF file, and returns its path.

    `keys` go under the architecture, with `__` for a dot. The file is sparse, so large tensors cost nothing.
    """
    tensors = {"token_embd.weight": ("Q8_0", 64, 64)} if tensors is None else tensors
    keys = {"block_count": 2, "context_length": 4096, "embedding_length": 64, "attention__head_count": 4, **keys}
    metadata = {"general.architecture": architecture, "tokenizer.ggml.model": "gpt2", **(general or {})}
    metadata |= {f"{architecture}.{key.replace('__', '.')}": value for key, value in keys.items()}
    entries = [(key, *_value(value)) for key, value in metadata.items() if value is not None]
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(entries))
    header += b"".join(_text(key) + struct.pack("<I", kind) + data for key, kind, data in entries)
    offset = 0
    end = 0
    for name, (kind, *shape) in tensors.items():
        number, block, block_bytes = _TYPES[kind]
        header += _text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, number, offset)
        end = offset + math.prod(shape) // block * block_bytes
        offset = -(-end // 32) * 32
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(-(-len(header) // 32) * 32 + end)
    return path


def safetensors(path, tensors):
    """Writes a sparse safetensors file. Each tensor is its dtype followed by its shape."""
    entries = {"__metadata__": {"format": "mlx"}}
    offset = 0
    for name, (dtype, *shape) in tensors.items():
        size = math.prod(shape) * _DTYPE_BYTES[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + offset)


def mlx(folder, tensors=None, **config):
    """Writes an MLX model's folder, and returns it. `config` overrides the keys of its config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    usual = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2, "hidden_size": 64}
    usual |= {"num_attention_heads": 4, "vocab_size": 64, "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(usual | config))
    (folder / "tokenizer.json").write_text("{}")
    safetensors(folder / "model.safetensors", tensors or {"embed.weight": ("BF16", 64, 64)})
    return folder


def quantized(name, rows, columns, bits=4, group=64, scales="F16", biases=True):
    """The tensors of one MLX-quantised module."""
    tensors = {
        f"{name}.weight": ("U32", rows, columns * bits // 32),
        f"{name}.scales": (scales, rows, columns // group),
    }
    return tensors | ({f"{name}.biases": (scales, rows, columns // group)} if biases else {})
