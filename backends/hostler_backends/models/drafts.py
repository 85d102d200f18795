"""What a model's files say about speculative decoding: whether it can draft for itself, or for another model."""

import mmap
import struct
from functools import lru_cache
from pathlib import Path

import msgspec

from .gguf import shards
from .gguf_header import read_header
from .gguf_shape import Hyperparameters
from .info import Format, ModelError, ModelInfo

# These two are llama.cpp's rule. The models of one family pad their vocabularies differently, and some rename the
# first few control tokens.
_MOST_SURPLUS_TOKENS = 128
_FIRST_COMPARED_TOKEN = 5

_TOKENS_KEY = b"tokenizer.ggml.tokens"
_TOKENS_START = struct.pack(f"<Q{len(_TOKENS_KEY)}sII", len(_TOKENS_KEY), _TOKENS_KEY, 9, 8)  # An array of strings.
_LENGTH = struct.Struct("<Q")


def prediction_layers(info: ModelInfo) -> int:
    """Counts a GGUF model's layers for multi-token prediction. Some builds state them but leave their weights out."""
    headers = [read_header(file) for file in shards(info.path)]
    has_weights = any(".nextn." in tensor.name for header in headers for tensor in header.tensors)
    return Hyperparameters(headers[0]).number("nextn_predict_layers") if has_weights else 0


def check_draft(model: ModelInfo, draft: ModelInfo) -> None:
    """Raises a ModelError unless the draft's tokens mean to the model what they mean to the draft."""
    if draft.format is not model.format:
        wanted = model.format.upper()
        raise ModelError(
            f"The draft {draft.path} is {draft.format.upper()}, and the model is {wanted}. Use its {wanted} build."
        )
    files = [info.path / "tokenizer.json" if info.format is Format.MLX else info.path for info in (model, draft)]
    difference = _size_difference(model.shape.vocabulary, draft.shape.vocabulary)
    # An MLX model may have another kind of tokenizer, and then only the sizes can be compared.
    if not difference and all(file.is_file() for file in files):
        difference = _token_difference(model.format, *files, versions=tuple(file.stat().st_ctime_ns for file in files))
    if difference:
        raise ModelError(
            f"The draft {draft.path} has another vocabulary: {difference}. Use a small model of the same family."
        )


def _size_difference(model_tokens: int, draft_tokens: int) -> str | None:
    if abs(model_tokens - draft_tokens) > _MOST_SURPLUS_TOKENS:
        return f"it has {draft_tokens:,} tokens, and the model has {model_tokens:,}"
    return None


@lru_cache(maxsize=1024)
def _token_difference(kind: Format, model_file: Path, draft_file: Path, versions: object) -> str | None:
    """Describes the first token in which two vocabularies differ. `versions` is only part of the cache's key."""
    read_tokens = _mlx_tokens if kind is Format.MLX else _gguf_tokens
    pairs = zip(read_tokens(model_file), read_tokens(draft_file), strict=False)
    for number, (wanted, found) in enumerate(pairs):
        if wanted != found and number >= _FIRST_COMPARED_TOKEN:
            return f"its token {number} is {found!r}, and the model's is {wanted!r}"
    return None


def _gguf_tokens(path: Path) -> list[str]:
    """Reads the tokens that the header's reader skips. That reader has already checked their lengths."""
    if _TOKENS_KEY.decode() not in read_header(path).metadata:
        return []
    tokens = []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.find(_TOKENS_START)
        if start < 0:
            return []
        data.seek(start + len(_TOKENS_START))
        (count,) = _LENGTH.unpack(data.read(_LENGTH.size))
        for _ in range(count):
            (length,) = _LENGTH.unpack(data.read(_LENGTH.size))
            tokens.append(data.read(length).decode(errors="replace"))
    return tokens


class _TokenizerModel(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # A Unigram model lists each token with its score.


class _Tokenizer(msgspec.Struct):
    """The part of a tokenizer.json that is read here."""

    model: _TokenizerModel


def _mlx_tokens(file: Path) -> list[str]:
    try:
        vocabulary = msgspec.json.decode(file.read_bytes(), type=_Tokenizer).model.vocab
    except (OSError, ValueError):
        return []  # The engine says what is wrong with it.
    if isinstance(vocabulary, dict):
        return sorted(vocabulary, key=vocabulary.__getitem__)
    return [token for token, _ in vocabulary]
