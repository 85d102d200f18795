"""The description of a model, in the same terms for every format."""

import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path

# A header that claims more than these is not believed.
MAX_LAYERS = 4096
_COUNT_LIMIT = 2**40
_SAMPLING_LIMITS = {"temperature": 5, "top_p": 1, "min_p": 1, "top_k": 10_000}

_SIGNS_OF_REASONING = ("</think>", "[/THINK]", "enable_thinking", "reasoning_effort")  # in a chat template


class ModelError(Exception):
    """A source can't be used. The message names the cause and the fix."""


class Format(StrEnum):
    """How a model's weights are stored, which decides the engines that can run it."""

    MLX = "mlx"
    GGUF = "gguf"
    OTHER = "other"


class Task(StrEnum):
    """What a model is for."""

    CHAT = "chat"
    EMBED = "embed"
    RERANK = "rerank"
    TRANSCRIBE = "transcribe"
    SPEAK = "speak"


@dataclass(frozen=True)
class Share:
    """The total size of a model's tensors of one type."""

    parameters: int = 0
    bytes: int = 0

    def __add__(self, other: "Share") -> "Share":
        return Share(self.parameters + other.parameters, self.bytes + other.bytes)


@dataclass(frozen=True)
class Layer:
    """What one layer keeps in memory for a request, counted in values. memory.py turns them into bytes."""

    kv_values: int = 0  # what each token adds to the KV cache, keys and values together
    window: int | None = None  # a sliding window: only this many of the latest tokens are kept
    state_values: int = 0  # a recurrent state, whose size doesn't depend on the number of tokens


@dataclass(frozen=True)
class Shape:
    """The dimensions that decide how much memory a model needs beyond its weights."""

    layers: tuple[Layer, ...]
    width: int  # the hidden size
    feed_forward: int  # the feed-forward size; in a mixture of experts, that of the active experts together
    heads: int  # attention heads
    vocabulary: int  # tokens in the vocabulary
    value_bits: int = 16  # the size of an activation, and of a value in an unquantised KV cache
    head_size: int = 0  # that of the largest attention head; only MLX's memory depends on it

    @cached_property
    def layer_counts(self) -> tuple[tuple[Layer, int], ...]:
        """Each distinct layer, and how many of it the model has."""
        return tuple(Counter(self.layers).items())

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer keeps a recurrent state."""
        return any(layer.state_values for layer, _ in self.layer_counts)

    @cached_property
    def bounded(self) -> "Shape":
        """This shape with only the memory that stops growing: its sliding windows and its recurrent states."""
        layers = [layer if layer.window else replace(layer, kv_values=0) for layer in self.layers]
        return replace(self, layers=tuple(layers))


@dataclass(frozen=True)
class ModelInfo:
    """What the headers of a model's files say about it."""

    path: Path  # the folder, the file, or the first shard of a split file
    format: Format
    architecture: str
    task: Task
    quantization: str
    context_length: int | None  # the longest context that it was made for
    shape: Shape
    tensors: Mapping[str, Share]  # by tensor type
    sampling: Mapping[str, float] = field(default_factory=dict)  # the values that its makers recommend
    title: str = ""  # a GGUF header's `general.name`, such as "Llama 3.2 3B Instruct"
    finetune: str = ""  # a GGUF header's `general.finetune`, such as "Instruct"
    template: str = field(default="", repr=False)  # its chat template
    vision: bool = False
    projector: Path | None = None
    projector_bytes: int = 0
    hears: bool = False  # its projector encodes audio
    speaks: bool = False  # its projector makes audio
    is_foreign: bool = False  # it is safetensors that were quantised for another engine, such as AWQ
    deepstack_layers: int = 0  # how many of a GGUF model's layers take a further input from its projector
    has_encoder_inside: bool = False  # a GGUF file holds an image or audio encoder too, as Ollama's may
    lacks_pooling: bool = False  # it is a GGUF decoder whose header doesn't say how to pool its tokens' embeddings
    needs_args: str | None = None  # why it runs only with `args` of the user's, in words that follow its path
    notices: tuple[str, ...] = ()  # what is wrong with its optional files, in whole sentences

    @property
    def thinks(self) -> bool:
        """Whether its chat template shows it to be a reasoning model."""
        return any(sign in self.template for sign in _SIGNS_OF_REASONING)

    @property
    def parameters(self) -> int:
        return sum(share.parameters for share in self.tensors.values())

    @property
    def weights_bytes(self) -> int:
        return sum(share.bytes for share in self.tensors.values())

    @property
    def bits_per_weight(self) -> float:
        return self.weights_bytes * 8 / max(self.parameters, 1)


# Any key of a header may hold a value of any type. These functions take only what makes sense.


def as_text(value: object) -> str:
    """The value if it is a string, or else "". It is interned, because many models have the same long template."""
    return sys.intern(value) if isinstance(value, str) else ""


def as_section(value: object) -> Mapping[str, object]:
    """The value if it is a JSON object, or else an empty one."""
    return value if isinstance(value, dict) else {}


def as_count(value: object, default: int = 0) -> int:
    """The value if it is a positive whole number of a believable size, or else the default."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # Some tools write 4096 as 4096.0.
    return value if type(value) is int and 0 < value < _COUNT_LIMIT else default


def sampling_values(recommended: Mapping[str, object]) -> dict[str, float]:
    """Those of a model's recommended sampling values that are numbers in a usable range."""
    usable: dict[str, float] = {}
    for name, limit in _SAMPLING_LIMITS.items():
        value = recommended.get(name)
        if isinstance(value, int | float) and 0 <= value <= limit:
            # GGUF stores 32-bit floats. Rounding turns 0.949999988 back into 0.95.
            usable[name] = int(value) if name == "top_k" else round(value, 6)
    return usable


def unusable_sampling_names(recommended: Mapping[str, object]) -> list[str]:
    """The names of the recommended sampling values that `sampling_values` leaves out."""
    usable = sampling_values(recommended)
    return [name for name in _SAMPLING_LIMITS if recommended.get(name) is not None and name not in usable]
