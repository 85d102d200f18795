"""Hollow models: a real family at its real size, whose weights are a sparse file of zeros that takes no disk.

    hollow.gguf("gemma-4-31B", tmp_path)            the path of gemma-4-31B-Q4_K_M.gguf
    hollow.mlx("gemma-4-31B", tmp_path, layers=6)   the path of gemma-4-31B-4bit/; it needs mlx-lm

The names are those of `families.FAMILIES`. The real engines load and run them, with the memory of the real thing.
Every token is as likely as any other, so a reply means nothing, and needs `temperature: 0` and a `max_tokens`. `layers`
keeps only the first layers, so that a model of real width fits a small machine. There is no vision tower.
"""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGUFWriter, LlamaFileType
from gguf import GGMLQuantizationType as Type

from support import gguf_layouts
from support.families import FAMILIES
from support.vocabulary import END, Vocabulary

# The matrices that llama.cpp never quantises.
_KEPT_WHOLE = ("norm", "ffn_gate_inp", "ssm_conv1d", "shortconv.conv")
# What llama.cpp uses for rows that a type's blocks of 256 don't divide.
_FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}
_SAFETENSORS_TYPES = {"bfloat16": "BF16", "float32": "F32", "uint32": "U32"}


def gguf(name, folder, layers=None, quant="Q4_K_M"):
    """Writes a family as one GGUF file in Q4_K_M or Q8_0, and returns its path."""
    family = FAMILIES[name].cut(layers)
    architecture, keys, shapes = gguf_layouts.layout(family)
    path = Path(folder) / f"{name}-{quant}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf_layouts.writer_for(path, architecture, keys)
    writer.add_name(name)
    writer.add_file_type(LlamaFileType[f"MOSTLY_{quant}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    Vocabulary(family.dimensions["vocab_size"]).add_to_gguf(writer)

    data_bytes = 0
    for tensor, shape in shapes.items():
        kind = _tensor_type(tensor, shape, quant, family)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(tensor, shape, np.dtype("f4"), size, raw_dtype=kind)
        data_bytes += GGUFWriter.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, GGUFWriter.ggml_pad(path.stat().st_size, writer.data_alignment) + data_bytes)
    return path


def mlx(name, folder, layers=None):
    """Writes a family as an MLX folder of 4-bit affine weights with bfloat16 scales, and returns its path."""
    depth = FAMILIES[name].cut(layers).dimensions["num_hidden_layers"]
    path = Path(folder).resolve() / f"{name}-4bit"
    # A child process writes it, so that the tests' own process never loads MLX.
    command = [sys.executable, "-m", "support.hollow", name, str(depth), path]
    subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.DEVNULL, check=True)
    return path


def _tensor_type(tensor, shape, quant, family):
    """The type that llama.cpp's quantiser gives a tensor, leaving out its rules for single architectures."""
    if len(shape) == 1 or not tensor.endswith(".weight") or any(part in tensor for part in _KEPT_WHOLE):
        return Type.F32
    if family.dimensions["model_type"] == "gpt_oss" and "_exps" in tensor:
        return Type.MXFP4  # These are trained in MXFP4, and every build keeps them so.
    if quant == "Q8_0":
        return Type.Q8_0
    kind = Type.Q6_K if _gets_more_bits(tensor, family.dimensions) else Type.Q4_K
    return _FALLBACKS[kind] if shape[-1] % 256 else kind


def _gets_more_bits(tensor, dimensions):
    """Whether Q4_K_M keeps a tensor at 6 bits: the head, and two matrices in about half of the layers."""
    if not tensor.startswith("blk."):
        return tensor == "output.weight" or dimensions["tie_word_embeddings"]
    _, index, matrix = tensor.split(".", 2)
    place = int(index) - dimensions["num_hidden_layers"] // 8
    in_the_middle = 0 <= place < dimensions["num_hidden_layers"] * 3 // 4
    return matrix.startswith(("attn_v.", "attn_qkv.", "ffn_down")) and (not in_the_middle or place % 3 == 2)


def _write_mlx(family, path):
    import mlx.core as mx
    from mlx_lm.utils import quantize_model

    from support import mlx_layouts

    model = mlx_layouts.lazy_model(family)
    may_cast = getattr(model, "cast_predicate", lambda _: True)
    tensors = mlx_layouts.stored_tensors(family, model)
    halved = [(name, tensor.astype(mx.bfloat16)) for name, tensor in tensors.items() if may_cast(name)]
    model.load_weights(halved, strict=False)
    model, config = quantize_model(model, family.config(), group_size=64, bits=4)

    header = {"__metadata__": {"format": "mlx"}}
    end = 0
    for name, tensor in mlx_layouts.stored_tensors(family, model).items():
        kind = _SAFETENSORS_TYPES[str(tensor.dtype).removeprefix("mlx.core.")]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    encoded = json.dumps(header).encode()
    path.mkdir(parents=True, exist_ok=True)
    with (path / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(8 + len(encoded) + end)

    vocabulary = Vocabulary(family.dimensions["vocab_size"])
    vocabulary.save(path)
    config |= {"torch_dtype": "bfloat16", "eos_token_id": vocabulary.id(END)}
    (path / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    _write_mlx(FAMILIES[sys.argv[1]].cut(int(sys.argv[2])), Path(sys.argv[3]))
