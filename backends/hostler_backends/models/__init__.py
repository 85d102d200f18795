"""Model files: what they are, without loading them."""

from pathlib import Path

from .gguf import describe_gguf
from .info import ModelError, ModelInfo
from .mlx import describe_mlx


def describe(path: Path) -> ModelInfo:
    """The content decides the format; a file's name doesn't."""
    try:
        if path.is_dir():
            return describe_mlx(path)
        if path.is_file():
            return describe_gguf(path)
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}.") from None
    raise ModelError(f"{path} doesn't exist. Name a GGUF file, an MLX folder or a Hugging Face repo (org/name).")
