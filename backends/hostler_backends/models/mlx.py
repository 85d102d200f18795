"""Describes an MLX or plain safetensors folder from its config and its tensors' headers."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from .info import MAX_LAYERS, Format, ModelError, ModelInfo, Share, Task, as_count, as_text, sampling_values
from .json_file import read_json
from .mlx_shape import Config, first_number, layer_count, shape_of
from .safetensors import Tensor, read_tensors

_FLOAT_NAMES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}  # by safetensors dtype
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length")
_MAX_TEMPLATE_CHARACTERS = 2**20

# How the names of transformers' classes end for models that generate text.
_GENERATIVE_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")

# MLX's defaults for a quantisation.
_DEFAULT_BITS = 4
_DEFAULT_GROUP_SIZE = 64


def describe_mlx(folder: Path, task: Task | None = None) -> ModelInfo:
    """Describes the model in a folder. A `task` overrides the config's."""
    config = read_json(folder / "config.json")
    if not config:
        raise ModelError(f"{folder} has no config.json. Name an MLX or safetensors folder, or a GGUF file.")
    # A multimodal model keeps the dimensions of its language model in a section of their own.
    text_config = {**config, **_section(config, "text_config")}

    if layer_count(text_config) > MAX_LAYERS:
        raise ModelError(f"{folder} is corrupt: its config claims {layer_count(text_config):,} layers.")
    task = task or _task(folder, config, text_config)
    tensors = read_tensors(folder)
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        raise ModelError(f"{folder} has no tokenizer files. Download the rest of the model.")

    # MLX writes `quantization`. A model that has only `quantization_config` was quantised for another engine.
    quantization = _section(config, "quantization")
    other_method = _section(config, "quantization_config").get("quant_method")
    if other_method and not quantization:
        raise ModelError(
            f"{folder} is quantised with {other_method}, for other engines. Use an MLX or GGUF build of it."
        )

    shares = _shares(tensors, quantization)
    if not any(share.parameters for share in shares.values()):
        raise ModelError(f"{folder} holds no weights.")

    dtype = _float_dtype(tensors)
    return ModelInfo(
        path=folder,
        format=Format.MLX,
        architecture=str(config.get("model_type", "")),
        task=task,
        quantization=_quantization_name(quantization) if quantization else _FLOAT_NAMES[dtype],
        context_length=first_number(text_config, *_CONTEXT_KEYS) or None,
        shape=shape_of(text_config, value_bits=32 if dtype == "F32" else 16),
        tensors=shares,
        sampling=sampling_values(read_json(folder / "generation_config.json")),
        template=_chat_template(folder),
        vision="vision_config" in config,
    )


def _section(config: Config, key: str) -> Config:
    """The object under this key. Anything else there counts as an empty one."""
    value = config.get(key)
    return value if isinstance(value, dict) else {}


def _task(folder: Path, config: Config, text_config: Config) -> Task:
    """What the model is for, judged mostly by its transformers class. It raises for what is no language model."""
    classes = config.get("architectures")
    class_name = str(classes[0]) if isinstance(classes, list) and classes else ""
    has_layers = layer_count(text_config) > 0
    has_vocabulary = first_number(text_config, "vocab_size") > 0

    if has_layers and has_vocabulary and not config.get("is_encoder_decoder"):
        is_sentence_transformer = (folder / "modules.json").exists() and (folder / "1_Pooling").exists()
        if is_sentence_transformer:
            return Task.EMBED
        if not class_name or class_name.endswith(_GENERATIVE_CLASSES):
            return Task.CHAT
        if class_name.endswith("ForSequenceClassification") and len(_section(text_config, "id2label")) == 1:
            return Task.RERANK  # its one label is the score of relevance
        if class_name.endswith("Model"):
            return Task.EMBED  # a class without a head, such as BertModel

    kind = class_name or config.get("model_type", "nameless")
    raise ModelError(f"{folder} is not a language model: it is a {kind}.")


def _float_dtype(tensors: Mapping[str, Tensor]) -> str:
    """The type that the model computes in, taken to be that of its largest tensor of floats."""
    floats = [tensor for tensor in tensors.values() if tensor.dtype in _FLOAT_NAMES]
    if not floats:
        return "F16"
    return max(floats, key=lambda tensor: tensor.values).dtype


def _shares(tensors: Mapping[str, Tensor], quantization: Config) -> dict[str, Share]:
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
        shares[f"{_quantization_name(scheme)}/{group_size}"] += Share(parameters, tensor.bytes)
    return dict(shares)


def _module_scheme(quantization: Config, module: str) -> Config:
    """How one module is quantised. A mixed quantisation has a section for each module that differs from the rest."""
    if own := _section(quantization, module):
        return {"group_size": quantization.get("group_size"), **own}
    return quantization


def _quantization_name(scheme: Config) -> str:
    """A name such as "4bit" for MLX's usual affine quantisation, or else the mode, such as "mxfp4"."""
    mode = scheme.get("mode", "affine")
    return f"{_bits(scheme)}bit" if mode == "affine" else str(mode)


def _bits(scheme: Config) -> int:
    return as_count(scheme.get("bits"), _DEFAULT_BITS)


def _chat_template(folder: Path) -> str:
    """The chat template, from its own file or else from the tokenizer's config. It is "" if there is none."""
    path = folder / "chat_template.jinja"
    if path.is_file():
        with path.open(encoding="utf-8", errors="replace") as file:
            return as_text(file.read(_MAX_TEMPLATE_CHARACTERS))
    try:
        return as_text(read_json(folder / "tokenizer_config.json").get("chat_template"))
    except ModelError:
        # A broken tokenizer is left for the engine to report, because it can say more exactly what is wrong.
        return ""
