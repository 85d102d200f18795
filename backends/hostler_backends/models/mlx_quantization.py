"""Works out how a folder of safetensors is quantised, and how many parameters its packed tensors hold.

MLX writes its own scheme under `quantization` in the config. Other quantisers, such as AWQ, write theirs under
`quantization_config`, and mlx-lm converts many of those as it loads them.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from .info import Share, as_count, as_section, as_text
from .json_file import read_json
from .mlx_shape import Config
from .names import one_word, quantization_in
from .safetensors import Tensor

# MLX's defaults for a quantisation.
_DEFAULT_BITS = 4
_DEFAULT_GROUP_SIZE = 64

# The methods whose configs state no `bits`, and which don't use 4.
_BITS_BY_METHOD = {"bitnet": 2, "fp8": 8, "mxfp8": 8}

_PACKED_DTYPES = ("U8", "I32", "U32")  # Each of their values holds several weights.
_BYTE_DTYPES = ("I8", "F8_E4M3", "F8_E5M2")  # Each of their values is one weight.

# The tensors that only say how to unpack the weights, such as `qzeros`, `weight_scale_inv` and `down_proj_scales`.
_UNPACKING_TENSOR = re.compile(r"(?:[._]scales?(?:_\w+)?|qzeros|zero_point|g_idx|weight_shape)$")


def quantization_of(folder: Path, config: Config, tensors: Mapping[str, Tensor]) -> tuple[str, dict[str, Share]]:
    """The quantisation's name, which is "" if there is none, and the parameters and bytes of each tensor type."""
    if is_foreign(folder, config):
        scheme = _foreign_scheme(folder, config)
        method = _method_name(scheme)
        bits = as_count(scheme.get("bits"), _BITS_BY_METHOD.get(method, _DEFAULT_BITS))
        return method, _foreign_shares(tensors, method, bits)
    scheme = as_section(config.get("quantization"))
    name = _scheme_name(scheme) if scheme else ""
    return name, _mlx_shares(tensors, scheme)


def is_foreign(folder: Path, config: Config) -> bool:
    """Whether a model was quantised for another engine than MLX."""
    return not as_section(config.get("quantization")) and bool(_method_name(_foreign_scheme(folder, config)))


def _mlx_shares(tensors: Mapping[str, Tensor], quantization: Config) -> dict[str, Share]:
    """The parameters and bytes of each tensor type: a dtype, or a quantisation and its group size ("4bit/64").

    A quantised module is a `weight` of packed values, with `scales` and perhaps `biases`. All three take up bytes, but
    only the packed values are parameters.
    """
    shares: defaultdict[str, Share] = defaultdict(Share)
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        is_quantized = f"{module}.scales" in tensors and part in ("weight", "scales", "biases")
        if not is_quantized:
            shares[tensor.dtype] += Share(tensor.values, tensor.bytes)
            continue
        scheme = _module_scheme(quantization, module)
        group_size = as_count(scheme.get("group_size"), _DEFAULT_GROUP_SIZE)
        parameters = tensor.bytes * 8 // _bits(scheme) if part == "weight" else 0
        shares[f"{_scheme_name(scheme)}/{group_size}"] += Share(parameters, tensor.bytes)
    return dict(shares)


def _module_scheme(quantization: Config, module: str) -> Config:
    """How one module is quantised. A mixed quantisation has a section for each module that differs from the rest."""
    if own := as_section(quantization.get(module)):
        return {"group_size": quantization.get("group_size"), **own}
    return quantization


def _scheme_name(scheme: Config) -> str:
    """A name such as "4bit" for MLX's usual affine quantisation, or else the mode, such as "mxfp4"."""
    mode = scheme.get("mode", "affine")
    return f"{_bits(scheme)}bit" if mode == "affine" else str(mode)


def _bits(scheme: Config) -> int:
    return as_count(scheme.get("bits"), _DEFAULT_BITS)


def _foreign_scheme(folder: Path, config: Config) -> Config:
    """Another quantiser's settings, from the first of the three places where mlx-lm looks for them."""
    for section in (config, as_section(config.get("text_config"))):
        if scheme := as_section(section.get("quantization_config")):
            return scheme
    return as_section(read_json(folder / "hf_quant_config.json").get("quantization"))


def _method_name(scheme: Config) -> str:
    """A name such as "awq", or "" if the settings name no method.

    ModelOpt and compressed-tensors are containers for several methods, so the number format inside is a better name.
    """
    inner = as_text(scheme.get("quant_algo")) or as_text(scheme.get("format"))
    return quantization_in(inner) or one_word(as_text(scheme.get("quant_method")).lower())


def _foreign_shares(tensors: Mapping[str, Tensor], method: str, bits: int) -> dict[str, Share]:
    """The parameters and bytes of each tensor type: a dtype, or the method for all the tensors that it wrote."""
    shares: defaultdict[str, Share] = defaultdict(Share)
    for name, tensor in tensors.items():
        if _UNPACKING_TENSOR.search(name):
            shares[method] += Share(0, tensor.bytes)
        elif tensor.dtype in _PACKED_DTYPES:
            shares[method] += Share(tensor.bytes * 8 // bits, tensor.bytes)
        elif tensor.dtype in _BYTE_DTYPES:
            shares[method] += Share(tensor.values, tensor.bytes)
        else:
            shares[tensor.dtype] += Share(tensor.values, tensor.bytes)
    return dict(shares)
