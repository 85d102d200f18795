"""Explains in words what a quantisation's name means, for `hostler inspect`."""

import re

from .info import Format, ModelInfo

_FLOAT_NAME = re.compile(r"(?:bf|fp|f)(?P<bits>\d+)")

# A name of llama.cpp's, such as Q8_0, Q4_K_M or IQ2_XXS.
_GGUF_NAME = re.compile(r"(?P<family>[IT]?)Q(?P<bits>\d)_(?P<layout>K|0|1|NL)?_?(?P<mix>\w*)")

# A GGUF file mixes several tensor types. The end of its quantisation's name says which mix it is.
_MIXES = {
    "XXS": "the smallest mix of tensor types",
    "XS": "a very small mix of tensor types",
    "S": "the small mix, in which nearly every tensor has that type",
    "M": "the medium mix, in which the most sensitive tensors keep more bits",
    "L": "the large mix, in which more tensors keep more bits",
    "XL": "an extra large mix that its maker chose tensor by tensor",
}
_BLOCK_VALUES = {"1": 128, "2": 64}  # By bits, for Q1_0 and Q2_0. The other plain types have blocks of 32.
_MICROSCALING = {
    "mxfp4": "4-bit floats, with an 8-bit power-of-two scale for each 32",
    "mxfp8": "8-bit floats, with an 8-bit power-of-two scale for each 32",
    "nvfp4": "4-bit floats, with an 8-bit float scale for each 16",
}
_OTHER_METHODS = {
    "awq": "AWQ: groups of integers that share a scale, chosen to spare the weights that meet large activations",
    "gptq": "GPTQ: groups of integers that share a scale, rounded so that each makes up for the errors before it",
    "bitnet": "ternary: each weight is -1, 0 or 1, stored in 2 bits",
    "fp8": "8-bit floats, with a scale for each tensor or block",
    "f8_e4m3": "8-bit floats, with 4 bits of exponent and 3 of mantissa",
}
_UNKNOWN = "a type that this Hostler doesn't know"


def explain(info: ModelInfo) -> str:
    """One line on how this model's weights are stored."""
    name = info.quantization.lower()
    if name in _MICROSCALING:
        return f"microscaling: {_MICROSCALING[name]}"
    if name in _OTHER_METHODS:
        return _OTHER_METHODS[name]
    if match := _FLOAT_NAME.fullmatch(name):
        return f"not quantised: {match['bits']}-bit floats"
    if info.format is Format.MLX:
        return _explain_mlx(info)
    return _explain_gguf(info.quantization)


def _explain_mlx(info: ModelInfo) -> str:
    """Lists the model's quantised tensor types, with the one that holds the most parameters first."""
    # A quantised type is named like "4bit/64", and is written out as "4-bit, group 64".
    quantized = [tensor_type for tensor_type in info.tensors if "/" in tensor_type]
    if not quantized:
        return _UNKNOWN
    quantized.sort(key=lambda tensor_type: info.tensors[tensor_type].parameters, reverse=True)
    schemes = [tensor_type.replace("bit/", "-bit/").replace("/", ", group ") for tensor_type in quantized]
    prefix = "mixed: " if len(schemes) > 1 else ""
    return f"{prefix}{' and '.join(schemes)}; each group of integers shares a scale and a bias"


def _explain_gguf(name: str) -> str:
    match = _GGUF_NAME.fullmatch(name)
    if match is None:
        return _UNKNOWN
    family, bits, layout, mix = match.groups()
    if family == "T":
        return "ternary: each weight is -1, 0 or 1, in blocks of 256 with one scale"
    if family == "I":
        scheme = f"an i-quant: about {bits} bits a weight, as indexes into a fixed table of values"
    elif layout == "K":
        scheme = f"a k-quant: {bits}-bit integers in super-blocks of 256, whose blocks' scales are quantised too"
    else:
        block = _BLOCK_VALUES.get(bits, 32)
        offset = " and offset" if layout == "1" else ""
        scheme = f"{bits}-bit integers in blocks of {block}, each with a 16-bit scale{offset}"
    if mix in _MIXES:
        return f"{scheme}; {mix} is {_MIXES[mix]}"
    return scheme
