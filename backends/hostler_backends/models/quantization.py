"""What a quantisation's name means."""

import re

from .info import Format, ModelInfo

_MIXES = {
    "XXS": "the smallest mix of tensor types",
    "XS": "a very small mix of tensor types",
    "S": "the small mix, in which nearly every tensor has that type",
    "M": "the medium mix, in which the most sensitive tensors keep more bits",
    "L": "the large mix, in which more tensors keep more bits",
    "XL": "an extra large mix that its maker chose tensor by tensor",
}
_MICROSCALING = {
    "mxfp4": "4-bit floats, with an 8-bit power-of-two scale for each 32",
    "mxfp8": "8-bit floats, with an 8-bit power-of-two scale for each 32",
    "nvfp4": "4-bit floats, with an 8-bit float scale for each 16",
}


def explain(info: ModelInfo) -> str:
    name = info.quantization
    if name.lower() in _MICROSCALING:
        return f"microscaling: {_MICROSCALING[name.lower()]}"
    if match := re.fullmatch(r"(?:bf|fp|f)(\d+)", name.lower()):
        return f"not quantised: {match[1]}-bit floats"
    if info.format is Format.MLX:
        schemes = sorted(
            (kind for kind in info.tensors if "/" in kind), key=lambda kind: -info.tensors[kind].parameters
        )
        words = [re.sub(r"bit(?=/)", "-bit", kind).replace("/", ", group ") for kind in schemes]
        return (
            f"{'mixed: ' if words[1:] else ''}{' and '.join(words)}; each group of integers shares a scale and a bias"
        )
    return _explain_gguf(name)


def _explain_gguf(name: str) -> str:
    match = re.fullmatch(r"([IT]?)Q(\d)_(K|0|1|NL)?_?(\w*)", name)
    if match is None:
        return "a type that this Hostler doesn't know"
    family, bits, layout, mix = match.groups()
    if family == "T":
        return "ternary: each weight is -1, 0 or 1, in blocks of 256 with one scale"
    if family == "I":
        scheme = f"an i-quant: about {bits} bits a weight, as indexes into a fixed table of values"
    elif layout == "K":
        scheme = f"a k-quant: {bits}-bit integers in super-blocks of 256, whose blocks' scales are quantised too"
    else:
        block, offset = 128 if bits == "1" else 32, " and offset" if layout == "1" else ""
        scheme = f"{bits}-bit integers in blocks of {block}, each with a 16-bit scale{offset}"
    return f"{scheme}; {mix} is {_MIXES[mix]}" if mix in _MIXES else scheme
