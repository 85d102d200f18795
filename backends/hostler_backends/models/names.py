"""What the names of files, folders and repos say about a model: its short name, its quantisation, a file's role."""

import re
from collections.abc import Iterable

from .info import Task

# How the name of one shard of a split GGUF model ends.
SHARD = re.compile(r"-(?P<number>\d{5})-of-(?P<total>\d{5})\.gguf$")

QUANTIZATION = re.compile(
    r"[it]?q\d(?:_(?:[01]|k|nl|xxs|xs|s|m|l|xl))*"  # llama.cpp's: Q8_0, Q4_K_M, IQ2_XXS, TQ1_0
    r"|(?:bf|fp|f)(?:8|16|32)"  # floats: F16, bf16, fp8
    r"|(?:mx|nv)fp[48]"  # microscaling: mxfp4, nvfp4
    r"|\d(?:\.\d+)?bits?",  # MLX's: 4bit, 4.5bit
    re.IGNORECASE,
)
_QUANTIZATION_AS_WORD = re.compile(rf"(?:^|[-_. /])({QUANTIZATION.pattern})(?=$|[-. /]|_moe)", re.IGNORECASE)

# One of the words that packagers append to a model's name.
# Only the end of a name is trimmed, so that a fine-tune keeps whatever sets it apart.
_PACKAGING_SUFFIX = re.compile(
    r"(?:^|[-_. ])(?:"
    rf"{QUANTIZATION.pattern}|\d-bit"  # the quantisation
    r"|gguf|mlx"  # the format
    r"|ud|i1|imat|imatrix|dwq|mixed(?:[-_]\d){2}"  # the method of quantising
    r"|gs?(?:32|64|128)"  # the group size
    r"|(?<=mxfp4_)moe"  # the end of MXFP4_MOE
    r")$"
)
# Some packagers put the maker in front, as in Qwen_Qwen3-8B.
_MAKER_PREFIX = re.compile(
    r"^(?:qwen|google|meta-llama|mistralai|microsoft|deepseek-ai|openai|nvidia|ibm-granite)_(?=[a-z])"
)
# A draft model for speculative decoding is named like its main model, with one of these in front.
_DRAFT_PREFIXES = ("mtp-", "eagle3-", "dflash-", "dspark-")

# llama.cpp's cache is one flat folder, whose files are named like `unsloth_Qwen3-8B-GGUF_Qwen3-8B-Q8_0.gguf`.
# This is what ends the repo's part of such a name.
_END_OF_REPO = "gguf_"


def short_name(name: str) -> str:
    """A model's name without its owner, format and quantisation, in lower case.

    `mlx-community/Qwen3-8B-4bit` and `Qwen3-8B-Q4_K_M.gguf` both give `qwen3-8b`. `Q4_K_M` alone gives "".
    """
    name = _last_part(name.rstrip("/"))
    name = SHARD.sub("", name).lower()
    name = name.rpartition(_END_OF_REPO)[2]
    name = _MAKER_PREFIX.sub("", name)
    while suffix := _PACKAGING_SUFFIX.search(name):
        name = name[: suffix.start()]
    return one_word(name.strip("-_. "))


def one_word(name: str) -> str:
    """The name with a hyphen in place of each run of spaces and unprintable characters.

    A file's name may hold line breaks, and bytes that are not text.
    """
    printable = "".join(character if character.isprintable() else " " for character in name)
    return "-".join(printable.split())


def alphanumeric(name: str) -> str:
    """Only the name's letters and digits, in lower case, for comparing names whatever their punctuation."""
    return "".join(filter(str.isalnum, name.lower()))


def quantization_in(name: str) -> str | None:
    """The last quantisation that a file's name mentions, in lower case."""
    mentioned: list[str] = _QUANTIZATION_AS_WORD.findall(name)
    return mentioned[-1].lower() if mentioned else None


def task_in(name: str) -> Task | None:
    """The task that a model's name states, as `Qwen3-Embedding-0.6B` and `Qwen3-Reranker-4B` do."""
    words = set(re.split(r"[-_. ]", name.lower()))
    if words & {"rerank", "reranker"}:
        return Task.RERANK
    if words & {"embed", "embedding", "embeddings"}:
        return Task.EMBED
    return None


def repo_prefix(name: str) -> str:
    """The `OWNER_REPO-` in front of the name of a file in llama.cpp's cache. It is "" for any other name."""
    end = name.lower().rfind(_END_OF_REPO)
    return name[:end] if end >= 0 else ""


def is_auxiliary(name: str) -> bool:
    """Whether a GGUF file is named like one that is not a model in itself: a draft, or an importance matrix."""
    name = _last_part(name).lower()
    # A model that was quantised with an importance matrix may say "imatrix" too, but it also names its quantisation.
    is_importance_matrix = "imatrix" in name and not quantization_in(name)
    return name.startswith(_DRAFT_PREFIXES) or is_importance_matrix


def is_draft(name: str, beside: Iterable[str]) -> bool:
    """Whether a file is the draft for a model among the files beside it.

    Without that model, it may be a model of its own whose name happens to begin like a draft's.
    """
    if not name.lower().startswith(_DRAFT_PREFIXES):
        return False
    main_model = short_name(name.partition("-")[2])
    return any(short_name(other) == main_model for other in beside if other.endswith(".gguf"))


def is_weights(name: str) -> bool:
    """Whether a file of a repo is one of the safetensors that mlx-lm loads.

    A repo's other safetensors are adapters, or the same weights in another layout.
    """
    return name.startswith("model") and name.endswith(".safetensors") and "/" not in name


def is_gguf(name: str) -> bool:
    """Whether a file is named like a GGUF file. On a disk such as exFAT, macOS puts a hidden `._NAME` beside each."""
    return name.endswith(".gguf") and not _last_part(name).startswith(".")


def is_projector(name: str) -> bool:
    """Whether a file is named like a projector, which encodes images for a GGUF model."""
    return "mmproj" in name.lower()


def _last_part(path: str) -> str:
    return path.rpartition("/")[2]
