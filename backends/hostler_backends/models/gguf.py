"""Describes a GGUF model from its header."""

from collections import defaultdict
from pathlib import Path

from .gguf_header import Header, Tensor, read_header
from .gguf_shape import Hyperparameters, shape_of
from .info import MAX_LAYERS, Format, ModelError, ModelInfo, Share, Task, as_count, as_text, sampling_values
from .names import SHARD, quantization_in

# The values of `general.file_type`, which are llama.cpp's `llama_ftype`.
_FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S",
    12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K",
    19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL",
    26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0",
    37: "TQ2_0", 38: "MXFP4", 39: "NVFP4", 40: "Q1_0", 41: "Q2_0", 42: "F8_E4M3",
}  # fmt: skip

_RANK_POOLING = 4  # the `pooling_type` of a reranker
_ENCODER_TENSORS = ("v.", "a.", "mm.")  # how their names begin: vision, audio, and the projection after either

# Diffusion models and speech decoders look like this too, because their attention is not causal either.
_NO_POOLING = (
    "is an encoder whose header doesn't say how to pool its tokens. If it is an embedding model, name it in the config "
    "with `args: [--pooling, mean]`, or `cls` if its makers say so."
)

# Where a header keeps the sampling values that the model's makers recommend.
_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
}


def describe_gguf(path: Path, task: Task | None = None) -> ModelInfo:
    """Describes a GGUF model, given any one of its files. A `task` overrides the header's."""
    files = shards(path)
    # The first shard holds the model's metadata, and each shard lists only its own tensors.
    header = read_header(files[0])
    tensors = list(header.tensors)
    for file in files[1:]:
        tensors += read_header(file).tensors

    hyperparameters = Hyperparameters(header)
    if problem := _why_unusable(header, hyperparameters, tensors, len(files)):
        raise ModelError(f"{path} {problem}")

    shares = _shares(tensors)
    recommended = {name: header.metadata.get(key) for name, key in _SAMPLING_KEYS.items()}
    task = task or _task(hyperparameters, tensors)
    states_pooling = bool(hyperparameters.number("pooling_type"))
    # A decoder can only be pooled at its last token, but an encoder's pooling can't be guessed.
    needs_pooling = task is Task.EMBED and hyperparameters.is_encoder and not states_pooling
    return ModelInfo(
        path=files[0],
        format=Format.GGUF,
        architecture=hyperparameters.architecture,
        task=task,
        quantization=_quantization(files[0], header, shares),
        context_length=hyperparameters.number("context_length") or None,
        shape=shape_of(header, tensors),
        tensors=shares,
        sampling=sampling_values(recommended),
        title=as_text(header.metadata.get("general.name")),
        finetune=as_text(header.metadata.get("general.finetune")),
        template=as_text(header.metadata.get("tokenizer.chat_template")),
        deepstack_layers=hyperparameters.number("n_deepstack_layers"),
        has_encoder_inside=any(tensor.name.startswith(_ENCODER_TENSORS) for tensor in tensors),
        lacks_pooling=not (states_pooling or hyperparameters.is_encoder),
        needs_args=_NO_POOLING if needs_pooling else None,
    )


def shards(path: Path) -> list[Path]:
    """All the files of a model in their order, given any one of them. It raises if one is missing."""
    match = SHARD.search(path.name)
    if match is None:
        return [path]
    stem = path.name[: match.start()]
    total = int(match["total"])
    paths = [path.with_name(f"{stem}-{number:05}-of-{match['total']}.gguf") for number in range(1, total + 1)]
    for shard in paths:
        if not shard.is_file():
            raise ModelError(f"{path} is one of {total} parts, and {shard.name} is missing. Download the rest.")
    return paths or [path]  # a name can claim to be one of 0 parts


def _why_unusable(header: Header, hyperparameters: Hyperparameters, tensors: list[Tensor], files: int) -> str | None:
    """Why this is not a whole language model, in words that follow the file's path. None if it is one."""
    architecture = hyperparameters.architecture
    kind = header.metadata.get("general.type", "model")
    if architecture == "clip" or kind == "mmproj":
        return "is a projector, not a model. Name the model that lies beside it."
    if kind != "model":
        return f"is not a model: its type is {kind!r}."
    if as_count(header.metadata.get("split.count"), default=1) != files:
        return "is one part of a split model. Give all its parts their names back (NAME-00001-of-0000N.gguf)."
    if not any(tensor.parameters for tensor in tensors):
        return "holds no weights."
    has_layers = 0 < hyperparameters.number("block_count") <= MAX_LAYERS
    has_tokenizer = "tokenizer.ggml.model" in header.metadata
    if not (has_layers and has_tokenizer):
        return f"is not a language model: its architecture is {architecture or 'not given'}."
    if _is_draft(hyperparameters):
        return "is a draft for speculative decoding, and can't run alone. Name the model that it drafts for."
    return None


def _is_draft(hyperparameters: Hyperparameters) -> bool:
    """Whether its input is another model's hidden states, or all its layers are for multi-token prediction."""
    only_predicts = hyperparameters.number("nextn_predict_layers") >= hyperparameters.number("block_count")
    return only_predicts or hyperparameters.get("target_layers") is not None


def _shares(tensors: list[Tensor]) -> dict[str, Share]:
    """The parameters and bytes of each tensor type."""
    shares: defaultdict[str, Share] = defaultdict(Share)
    for tensor in tensors:
        shares[tensor.type] += Share(tensor.parameters, tensor.bytes)
    return dict(shares)


def _task(hyperparameters: Hyperparameters, tensors: list[Tensor]) -> Task:
    """What the model is for. A reranker has a classifier head, and an embedding model pools or is an encoder."""
    pooling = hyperparameters.number("pooling_type")
    has_classifier = any(tensor.name.startswith("cls.") for tensor in tensors)
    if pooling == _RANK_POOLING or has_classifier:
        return Task.RERANK
    if pooling or hyperparameters.is_encoder:
        return Task.EMBED
    return Task.CHAT


def _quantization(path: Path, header: Header, shares: dict[str, Share]) -> str:
    """The quantisation's name: the one in the header, or else the tensor type that holds the most parameters."""
    file_type = header.metadata.get("general.file_type")
    if type(file_type) is int and file_type in _FILE_TYPES:
        stated = _FILE_TYPES[file_type]
    else:
        stated = max(shares, key=lambda tensor_type: shares[tensor_type].parameters)
    # Mixes such as Q4_K_L and Q4_K_XL have no file type of their own, so their headers state another Q4_K.
    # The file's name is more exact for them, as long as it agrees with the header about the "Q4_K".
    named = quantization_in(path.name)
    if named and named.endswith("l") and named.upper()[:4] == stated[:4]:
        return named.upper()
    return stated
