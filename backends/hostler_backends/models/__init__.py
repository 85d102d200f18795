"""Describes model files from their headers, without loading them."""

import os
from functools import lru_cache
from pathlib import Path

from .gguf import describe_gguf, shards
from .info import Format, ModelError, ModelInfo, Task
from .mlx import describe_mlx
from .projector import with_projector, with_projector_beside


def describe(path: Path, projector: Path | None = None, task: Task | None = None) -> ModelInfo:
    """Describes the GGUF file or the MLX folder at this path.

    A file's name doesn't matter: Ollama's GGUF files have no suffix. Files that haven't changed are not read again.
    Without a `projector`, a GGUF chat model gets the one that lies beside it, if there is one.
    A `task` overrides what the headers say that the model is for.
    """
    try:
        if not (path.is_dir() or path.is_file()):
            raise ModelError(
                f"{path} doesn't exist. Name a GGUF file, an MLX folder or a Hugging Face repo (org/name)."
            )
        info = _describe_cached(path, task, _file_versions(path))
        if isinstance(info, str):
            raise ModelError(info)
        return _with_projector(info, projector)
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}.") from None


def _file_versions(path: Path) -> frozenset[tuple[int, int, int]]:
    """A value that changes whenever one of the model's files is added, removed, replaced or written to."""
    files = path.iterdir() if path.is_dir() else shards(path)
    stats = [file.stat() for file in files if os.path.exists(file)]  # noqa: PTH110 - Path.exists can raise
    return frozenset((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)


@lru_cache(maxsize=4096)
def _describe_cached(path: Path, task: Task | None, file_versions: object) -> ModelInfo | str:
    """The model's description, or the message that says why it can't be used.

    `file_versions` is only there to be part of the cache's key. A failure is returned because `lru_cache` doesn't
    remember exceptions, and a broken file would be read again at every scan.
    """
    try:
        return describe_mlx(path, task) if path.is_dir() else describe_gguf(path, task)
    except ModelError as error:
        return str(error)


def _with_projector(info: ModelInfo, projector: Path | None) -> ModelInfo:
    """Adds vision or audio to a GGUF model that has a usable projector."""
    if info.format is not Format.GGUF or info.task in (Task.EMBED, Task.RERANK):
        return info
    if projector:
        return with_projector(info, projector)
    return with_projector_beside(info, _describe_neighbour)


def _describe_neighbour(path: Path) -> ModelInfo | None:
    """Describes another file in a model's folder, without a projector. It is None unless that is a chat model."""
    try:
        info = _describe_cached(path, None, _file_versions(path))
    except (ModelError, OSError):
        return None
    return info if isinstance(info, ModelInfo) and info.task is Task.CHAT else None
