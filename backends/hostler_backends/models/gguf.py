"""Describes a GGUF model from its header."""

import os
import re
from collections import defaultdict
from pathlib import Path

from .gguf_header import Header, Skipped, Tensor, read_header
from .info import MAX_LAYERS, Format, Layer, ModelError, ModelInfo, Shape, Share, Task, count, sampling_values, text
from .names import SHARD, flat_repo, is_projector, quantization_in, short_name

_FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S",
    12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K",
    19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL",
    26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0",
    37: "TQ2_0", 38: "MXFP4", 39: "NVFP4", 40: "Q1_0",
}  # fmt: skip

# Every Nth layer attends to the whole context. llama.cpp knows these by architecture; the files don't say.
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "olmo2": 4, "exaone4": 4}
_RANK_POOLING = 4
_BLOCK = re.compile(r"blk\.(\d{1,6})\.([a-z0-9_]+)")


def describe_gguf(path: Path) -> ModelInfo:
    first, *rest = shards(path)
    header = read_header(first)
    keys = _Keys(header)
    tensors = header.tensors + [tensor for shard in rest for tensor in read_header(shard).tensors]
    if problem := _not_a_language_model(keys, tensors, len(rest) + 1):
        raise ModelError(f"{path} {problem}")
    shares: defaultdict[str, Share] = defaultdict(Share)
    for tensor in tensors:
        shares[tensor.type] += Share(tensor.parameters, tensor.bytes)
    recommended = {name: header.metadata.get(f"general.sampling.{name}") for name in ("top_k", "top_p", "min_p")}
    return ModelInfo(
        path=first,
        format=Format.GGUF,
        architecture=keys.architecture,
        task=_task(keys, tensors),
        quantization=_quantization(first, header, shares),
        context_length=keys.number("context_length") or None,
        shape=_shape(keys, tensors),
        tensors=dict(shares),
        sampling=sampling_values({**recommended, "temperature": header.metadata.get("general.sampling.temp")}),
        finetune=text(header.metadata.get("general.finetune")),
        template=text(header.metadata.get("tokenizer.chat_template")),
    )


def shards(path: Path) -> list[Path]:
    """All the files of a model, given any one of them."""
    match = SHARD.search(path.name)
    if match is None:
        return [path]
    stem, total = path.name[: match.start()], match["total"]
    paths = [path.with_name(f"{stem}-{number:05}-of-{total}.gguf") for number in range(1, int(total) + 1)]
    if missing := next((shard for shard in paths if not shard.is_file()), None):
        raise ModelError(f"{path} is one of {int(total)} parts, and {missing.name} is missing. Download the rest.")
    return paths or [path]


class _Keys:
    """The metadata under the model's architecture."""

    def __init__(self, header: Header) -> None:
        self.metadata = header.metadata
        self.architecture = str(header.metadata.get("general.architecture", ""))

    def get(self, key: str) -> object:
        return self.metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str, default: int = 0, layer: int | None = None) -> int:
        """Some keys hold one value for each layer; without a layer, the largest counts."""
        value = self.get(key)
        if type(value) is not tuple:
            return count(value, default)
        return max(map(count, value if layer is None else value[layer : layer + 1]), default=default)


def _not_a_language_model(keys: _Keys, tensors: list[Tensor], parts: int) -> str | None:
    kind = keys.metadata.get("general.type", "model")
    if keys.architecture == "clip" or kind == "mmproj":
        return "is a projector, not a model. Name the model that lies beside it."
    if kind != "model":
        return f"is not a model: its type is {kind!r}."
    if count(keys.metadata.get("split.count"), 1) != parts:
        return "is one part of a split model. Give all its parts their names back (NAME-00001-of-0000N.gguf)."
    if not any(tensor.parameters for tensor in tensors):
        return "holds no weights."
    if not 0 < keys.number("block_count") <= MAX_LAYERS or "tokenizer.ggml.model" not in keys.metadata:
        return f"is not a language model: its architecture is {keys.architecture or 'not given'}."
    return None


def _task(keys: _Keys, tensors: list[Tensor]) -> Task:
    pooling = keys.number("pooling_type")
    if pooling == _RANK_POOLING or any(tensor.name.startswith("cls.") for tensor in tensors):
        return Task.RERANK
    return Task.EMBED if pooling or keys.get("attention.causal") is False else Task.CHAT


def _quantization(path: Path, header: Header, shares: dict[str, Share]) -> str:
    file_type = header.metadata.get("general.file_type")
    commonest = max(shares, key=lambda kind: shares[kind].parameters)
    stated = _FILE_TYPES.get(file_type, commonest) if type(file_type) is int else commonest
    # Mixes such as Q4_K_XL have no number of their own, so a name that agrees with the header is more exact.
    named = quantization_in(path.name)
    return named.upper() if named and named.upper()[:4] == stated[:4] and named.endswith("l") else stated


def projector_beside(path: Path) -> Path | None:
    """A projector that carries this model's name, or a nameless one beside no other model."""
    name, repo = short_name(path.name), flat_repo(path.name)
    folder = path.parent
    if not short_name(folder.name) and not any(folder.glob("*mmproj*")):  # a repo's folder for one quantisation
        folder = folder.parent
    files = sorted(file for file in os.listdir(folder) if file.endswith(".gguf"))  # noqa: PTH208 - only names
    for projector in filter(is_projector, files):
        owner = short_name(re.sub(r"(?i)mmproj(?:-model)?[-_.]?", "", projector))
        if flat_repo(projector) == repo and name.startswith(owner):
            others = (file for file in files if flat_repo(file) == repo and not is_projector(file))
            if owner == name or all(short_name(file) == name for file in others):
                return folder / projector
    return None


def projector_bytes(path: Path) -> int:
    """0 for one that can't be used, such as a half-finished download. The model still serves text."""
    try:
        return sum(tensor.bytes for tensor in read_header(path).tensors)
    except ModelError:
        return 0


def _shape(keys: _Keys, tensors: list[Tensor]) -> Shape:
    parts: defaultdict[int, set[str]] = defaultdict(set)
    for tensor in tensors:
        if match := _BLOCK.match(tensor.name):
            parts[int(match[1])].add(match[2])
    tokens = keys.metadata.get("tokenizer.ggml.tokens")
    experts = keys.number("expert_feed_forward_length") * keys.number("expert_used_count")
    caches = keys.get("attention.causal") is not False  # an encoder remembers nothing
    return Shape(
        layers=tuple(_layer(keys, i, parts[i]) if caches else Layer() for i in range(keys.number("block_count"))),
        width=keys.number("embedding_length"),
        feed_forward=max(keys.number("feed_forward_length"), experts),
        heads=keys.number("attention.head_count"),
        vocabulary=tokens.length if isinstance(tokens, Skipped) else keys.number("vocab_size"),
    )


def _layer(keys: _Keys, index: int, parts: set[str]) -> Layer:
    width = keys.number("embedding_length")
    recurrent = any(part.startswith(("ssm_", "shortconv", "time_mix")) for part in parts)
    state = _state_values(keys, width) if recurrent else 0
    heads = keys.number("attention.head_count", layer=index)
    if not heads or (recurrent and not parts & {"attn_k", "attn_kv_a_mqa"}):
        return Layer(state_values=state)
    key = keys.number("attention.key_length", width // heads)
    if keys.number("attention.key_length_mla"):  # latent attention: the values are a view of the keys
        return Layer(key)
    value = keys.number("attention.value_length", width // heads)
    kv_heads = keys.number("attention.head_count_kv", heads, layer=index)
    return Layer(kv_heads * (key + value), _window(keys, index), state)


def _state_values(keys: _Keys, width: int) -> int:
    inner, state = keys.number("ssm.inner_size"), keys.number("ssm.state_size")
    convolution = (keys.number("ssm.conv_kernel", 1) - 1) * (inner + 2 * keys.number("ssm.group_count") * state)
    return inner * state + convolution + width * (keys.number("wkv.head_size") + keys.number("shortconv.l_cache"))


def _window(keys: _Keys, index: int) -> int | None:
    pattern = keys.get("attention.sliding_window_pattern")
    if type(pattern) is tuple:
        slides = any(pattern[index : index + 1])
    else:
        slides = (index + 1) % count(pattern, _FULL_ATTENTION_EVERY.get(keys.architecture, 1)) != 0
    return keys.number("attention.sliding_window") or None if slides else None
