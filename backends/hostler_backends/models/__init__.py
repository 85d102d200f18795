"""Model files: what they are, without loading them."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from .gguf import describe_gguf, projector_beside, projector_bytes, shards
from .info import Format, ModelError, ModelInfo, Task
from .mlx import describe_mlx


def describe(path: Path, projector: Path | None = None) -> ModelInfo:
    """The content decides the format; a file's name doesn't. Files that haven't changed are not read again."""
    try:
        if not (path.is_dir() or path.is_file()):
            raise ModelError(
                f"{path} doesn't exist. Name a GGUF file, an MLX folder or a Hugging Face repo (org/name)."
            )
        info = _describe(path, _stamp(path.iterdir() if path.is_dir() else shards(path)))
        if isinstance(info, str):
            raise ModelError(info)
        if info.format is Format.GGUF and info.task is Task.CHAT:
            projector = projector or projector_beside(info.path)
            if projector and (size := projector_bytes(projector)):
                return replace(info, vision=True, projector=projector, projector_bytes=size)
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}.") from None
    return info


def _stamp(files: Iterable[Path]) -> frozenset[tuple[int, int, int]]:
    stats = (file.stat() for file in files if os.path.exists(file))  # noqa: PTH110 - Path's can raise
    return frozenset((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)


@lru_cache(maxsize=4096)
def _describe(path: Path, stamp: object) -> ModelInfo | str:
    try:
        return describe_mlx(path) if path.is_dir() else describe_gguf(path)
    except ModelError as error:
        return str(error)
