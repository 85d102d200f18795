"""Describes an MLX or plain safetensors folder from its config and its tensors' headers.

The description is a first guess, and refuses only what is plainly damaged or plainly no language model. mlx-lm fills
in whatever a config leaves out, and learns new architectures and quantisations, so only it can say what it runs.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from .info import (
    MAX_LAYERS,
    Format,
    ModelError,
    ModelInfo,
    Task,
    as_section,
    as_text,
    sampling_values,
    unusable_sampling_names,
)
from .json_file import read_json, read_optional_json
from .mlx_quantization import is_foreign, quantization_of
from .mlx_shape import Config, first_number, layer_count, shape_of
from .names import task_in
from .safetensors import Tensor, read_tensors
from .source import folder_name

_FLOAT_NAMES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}  # by safetensors dtype
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "max_target_positions", "n_text_ctx")
_MAX_TEMPLATE_CHARACTERS = 2**20

# The files that sentence-transformers adds to a model. A conversion to MLX may keep any of them.
_SENTENCE_TRANSFORMER_FILES = ("modules.json", "config_sentence_transformers.json", "1_Pooling")

# How the names of transformers' classes end for models that generate text.
_GENERATIVE_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_CLASS_WITH_HEAD = re.compile(r"For[A-Z]")  # as in BertForMaskedLM


def describe_mlx(folder: Path, task: Task | None = None) -> ModelInfo:
    """Describes the model in a folder. A `task` overrides the config's."""
    config = _read_config(folder)
    task = task or _task(folder, config)
    tensors = read_tensors(folder)
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        raise ModelError(f"{folder} has no tokenizer files. Download the rest of the model.")
    info = _describe(folder, config, task, tensors)
    if not info.parameters:
        raise ModelError(f"{folder} holds no weights.")
    return info


def describe_mlx_config(folder: Path, task: Task | None = None) -> ModelInfo:
    """Describes a model whose weights have not been downloaded. It has no tensors."""
    config = _read_config(folder)
    return _describe(folder, config, task or _task(folder, config), tensors={})


def read_generation_config(folder: Path) -> tuple[Config, tuple[str, ...]]:
    """The settings that a model's makers recommend, and notices of what is wrong with them. The file is optional."""
    path = folder / "generation_config.json"
    recommended, notices = read_optional_json(path, loss="its sampling values and its stop tokens")
    if names := unusable_sampling_names(recommended):
        notices += (f"{path} has no usable number for {' or '.join(names)}, so Hostler's default is used.",)
    return recommended, notices


def _read_config(folder: Path) -> Config:
    config = read_json(folder / "config.json")
    if not config:
        raise ModelError(f"{folder} has no config.json. Name an MLX or safetensors folder, or a GGUF file.")
    layers = layer_count(_text_config(config))
    if layers > MAX_LAYERS:
        raise ModelError(f"{folder} is corrupt: its config claims {layers:,} layers.")
    return config


def _text_config(config: Config) -> Config:
    """The config of the language model. A multimodal model keeps that in a section of its own."""
    return {**config, **as_section(config.get("text_config"))}


def _describe(folder: Path, config: Config, task: Task, tensors: Mapping[str, Tensor]) -> ModelInfo:
    text_config = _text_config(config)
    dtype = _float_dtype(tensors)
    quantization, shares = quantization_of(folder, config, tensors)
    recommended, notices = read_generation_config(folder)
    return ModelInfo(
        path=folder,
        format=Format.MLX,
        architecture=str(config.get("model_type", "")),
        task=task,
        quantization=quantization or _FLOAT_NAMES[dtype],
        context_length=_context_length(text_config),
        shape=shape_of(text_config, value_bits=32 if dtype == "F32" else 16),
        tensors=shares,
        sampling=sampling_values(recommended),
        template=_chat_template(folder),
        vision="vision_config" in config,
        is_foreign=is_foreign(folder, config),
        notices=notices + _tokenizer_notices(folder),
    )


def _context_length(text_config: Config) -> int | None:
    positions = first_number(text_config, *_CONTEXT_KEYS)
    if "roberta" in as_text(text_config.get("model_type")):
        # Its first token has position 2.
        positions = max(positions - 2, 0)
    return positions or None


def _task(folder: Path, config: Config) -> Task:
    """What the model is for, judged mostly by its transformers class. It raises for what is no language model."""
    text_config = _text_config(config)
    class_name = _class_name(config)
    kind = class_name or as_text(config.get("model_type"))
    if not kind:
        raise ModelError(f"{folder} is not a language model: its config.json names no model type.")
    refusal = ModelError(f"{folder} is not a language model: it is a {kind}.")
    if config.get("model_type") == "whisper":
        return Task.TRANSCRIBE
    if config.get("is_encoder_decoder"):
        raise refusal

    if class_name.endswith("ForSequenceClassification") and len(as_section(text_config.get("id2label"))) == 1:
        return Task.RERANK  # Its one label is the score of relevance.

    # An embedding model or a reranker that was made from a chat model keeps that model's class.
    named_task = task_in(folder_name(folder))
    is_sentence_transformer = any((folder / name).exists() for name in _SENTENCE_TRANSFORMER_FILES)
    if is_sentence_transformer:
        return named_task or Task.EMBED
    if class_name.endswith(_GENERATIVE_CLASSES):
        return named_task or Task.CHAT

    if _CLASS_WITH_HEAD.search(class_name):
        raise refusal
    if class_name.endswith("Model"):
        # A class without a head gives vectors: BertModel those of text, and ViTModel those of images.
        if not first_number(text_config, "vocab_size"):
            raise refusal
        return Task.EMBED
    return named_task or Task.CHAT


def _class_name(config: Config) -> str:
    """The name of the model's class in transformers, or "" if the config gives none."""
    classes = config.get("architectures")
    if isinstance(classes, list) and classes:
        return str(classes[0])
    return as_text(classes)


def _float_dtype(tensors: Mapping[str, Tensor]) -> str:
    """The type that the model computes in, taken to be that of its largest tensor of floats."""
    floats = [tensor for tensor in tensors.values() if tensor.dtype in _FLOAT_NAMES]
    if not floats:
        return "F16"
    return max(floats, key=lambda tensor: tensor.values).dtype


def _chat_template(folder: Path) -> str:
    """The chat template, from its own file or else from the tokenizer's config. It is "" if there is none."""
    path = folder / "chat_template.jinja"
    if path.is_file():
        with path.open(encoding="utf-8", errors="replace") as file:
            return as_text(file.read(_MAX_TEMPLATE_CHARACTERS))
    try:
        template = read_json(folder / "tokenizer_config.json").get("chat_template")
        # An older model that sees may have its template only in its processor's file.
        template = template or read_json(folder / "chat_template.json").get("chat_template")
    except ModelError:
        return ""
    if isinstance(template, list):
        # Some models have several templates, each with a name. A GGUF file of such a model holds the default one.
        defaults = [entry for entry in map(as_section, template) if entry.get("name") == "default"]
        template = defaults[0].get("template") if defaults else None
    return as_text(template)


def _tokenizer_notices(folder: Path) -> tuple[str, ...]:
    """Names the tokenizer's small files that are damaged.

    Only the engine knows whether it needs them. If it does, its error doesn't say which file it was reading.
    """
    notices = []
    for name in _TOKENIZER_SETTINGS:
        try:
            read_json(folder / name)
        except ModelError as error:
            notices.append(str(error))
    template = folder / "chat_template.jinja"
    try:
        if template.is_file():
            with template.open(encoding="utf-8") as file:
                if not file.read(_MAX_TEMPLATE_CHARACTERS).strip():
                    notices.append(f"{template} is empty. Download it again.")
    except UnicodeDecodeError:
        notices.append(f"{template} is not UTF-8 text. Download it again.")
    return tuple(notices)
