"""Finds a GGUF model's projector: the separate `mmproj` file that encodes images for it."""

import os
import re
from pathlib import Path

from .gguf_header import read_header
from .info import ModelError
from .names import is_projector, repo_prefix, short_name

_MMPROJ = re.compile(r"mmproj(?:-model)?[-_.]?", re.IGNORECASE)


def projector_beside(path: Path) -> Path | None:
    """The projector in this model's folder that belongs to it, if any.

    A projector belongs to the model that it is named after. One that has only the start of the model's name, or no
    name at all (`mmproj-F16.gguf`), belongs to it only if the folder holds no other model.
    """
    name = short_name(path.name)
    folder = _projector_folder(path)
    # llama.cpp's cache holds the files of many repos in one folder, so only those of this model's repo count.
    repo = repo_prefix(path.name)
    ggufs = sorted(file for file in os.listdir(folder) if file.endswith(".gguf"))  # noqa: PTH208 - only names
    for projector in filter(is_projector, ggufs):
        named_after = short_name(_MMPROJ.sub("", projector))
        if repo_prefix(projector) != repo or not name.startswith(named_after):
            continue
        models = (file for file in ggufs if repo_prefix(file) == repo and not is_projector(file))
        if named_after == name or all(short_name(file) == name for file in models):
            return folder / projector
    return None


def _projector_folder(model: Path) -> Path:
    """Where to look for a model's projector.

    Some repos have a folder for each quantisation, such as `Q8_0/`, and keep the projector in the folder above.
    """
    folder = model.parent
    is_quantization_folder = not short_name(folder.name)
    if is_quantization_folder and not any(folder.glob("*mmproj*")):
        return folder.parent
    return folder


def projector_bytes(path: Path) -> int:
    """The size of a projector's weights.

    It is 0 for one that can't be used, such as a half-finished download, so that the model still serves text.
    """
    try:
        return sum(tensor.bytes for tensor in read_header(path).tensors)
    except ModelError:
        return 0
