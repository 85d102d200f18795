"""Finds a GGUF model's projector: the separate `mmproj` file that encodes images or audio for it.

A projector turns an image into vectors that take the place of token embeddings, so llama.cpp refuses to start if they
are not as wide as the model's. The headers therefore decide which projectors could be a model's, and the names choose
among those.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from .gguf_header import Header, read_header
from .info import ModelError, ModelInfo, Task, as_count, as_text
from .names import alphanumeric, is_gguf, is_projector, repo_prefix, short_name

_MMPROJ = re.compile(r"mmproj(?:-model)?[-_.]?", re.IGNORECASE)

_PROJECTION_TENSORS = ("mm.", "resampler.", "adapter.")  # How the names of the layers after the encoder begin.
_DEEPSTACK_TENSOR = re.compile(r"v\.deepstack\.\d+\.fc1\.weight")


@dataclass(frozen=True)
class _Projector:
    """What a projector's header says."""

    title: str  # The name of the model that it was converted from.
    widths: frozenset[int]  # Its output has one of these widths. The set is empty if the header doesn't show any.
    deepstack_layers: int
    bytes: int
    sees: bool
    hears: bool
    speaks: bool

    def fits(self, model: ModelInfo) -> bool:
        has_width = not self.widths or model.shape.width in self.widths
        return has_width and self.deepstack_layers == model.deepstack_layers


def with_projector(model: ModelInfo, path: Path) -> ModelInfo:
    """Adds this projector to a model, or else a notice that says why the model serves only text."""
    try:
        projector = _read(path)
        if not projector.fits(model):
            raise ModelError(f"{path} is another model's projector. Download this model's own.")
    except ModelError as error:
        return replace(model, notices=(*model.notices, f"{error} Until then, the model takes no images."))
    # llama-server refuses a chat for such a model.
    only_speaks = projector.speaks and not model.template
    return replace(
        model,
        task=Task.SPEAK if only_speaks else model.task,
        vision=projector.sees,
        hears=projector.hears,
        speaks=projector.speaks,
        projector=path,
        projector_bytes=projector.bytes,
    )


def with_projector_beside(model: ModelInfo, describe: Callable[[Path], ModelInfo | None]) -> ModelInfo:
    """Adds the projector in a model's folder that belongs to it, if any. `describe` reads the other models there.

    If the projectors that seem to be its own are all unusable, the model gets a notice about the first.
    """
    folder = _projector_folder(model.path)
    # llama.cpp's cache holds the files of many repos in one folder, so only those of this model's repo count.
    repo = repo_prefix(model.path.name)
    names = sorted(name for name in os.listdir(folder) if is_gguf(name) and repo_prefix(name) == repo)  # noqa: PTH208
    projectors = [folder / name for name in names if is_projector(name)]
    if not projectors:
        return model

    own_name = short_name(model.path.name)
    others = [folder / name for name in names if not is_projector(name) and short_name(name) != own_name]
    # A projector that is named after the model comes before one that is not.
    projectors.sort(key=lambda path: _named_after(path) != own_name)
    outcomes = [with_projector(model, path) for path in projectors if _is_meant_for(model, path, others, describe)]
    usable = [outcome for outcome in outcomes if outcome.projector]
    return (usable or outcomes or [model])[0]


def _is_meant_for(
    model: ModelInfo, path: Path, others: list[Path], describe: Callable[[Path], ModelInfo | None]
) -> bool:
    """Whether a projector seems to be this model's, and not that of one of the other models in the folder."""
    own_name = short_name(model.path.name)
    named_after = _named_after(path)
    # This holds too for a projector that has no name at all, such as `mmproj-F16.gguf`.
    name_allows = own_name.startswith(named_after)
    if named_after == own_name or (name_allows and not others):
        return True

    try:
        projector = _read(path)
    except ModelError:
        return False
    if not projector.fits(model):
        return False
    if projector.title and alphanumeric(projector.title) == alphanumeric(model.title):
        return True
    rivals = (describe(other) for other in others)
    return name_allows and not any(rival and projector.fits(rival) for rival in rivals)


def _named_after(projector: Path) -> str:
    """The short name of the model that a projector's file is named after, or "" if it has no such name."""
    return short_name(_MMPROJ.sub("", projector.name))


def _projector_folder(model: Path) -> Path:
    """Where to look for a model's projector.

    Some repos have a folder for each quantisation, such as `Q8_0/`, and keep the projector in the folder above.
    """
    folder = model.parent
    is_quantization_folder = not short_name(folder.name)
    if is_quantization_folder and not any(is_gguf(file.name) for file in folder.glob("*mmproj*")):
        return folder.parent
    return folder


def _read(path: Path) -> _Projector:
    """Reads a projector's header, unless the file is unchanged since the last time."""
    try:
        stat = path.stat()
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}. Download it again.") from None
    return _read_cached(path, (stat.st_ino, stat.st_size, stat.st_ctime_ns))


@lru_cache(maxsize=1024)
def _read_cached(path: Path, file_version: object) -> _Projector:
    header = read_header(path)
    metadata = header.metadata
    if metadata.get("general.architecture") != "clip" or not header.tensors:
        raise ModelError(f"{path} is not a projector. Download the model's `mmproj` file.")
    if metadata.get("clip.has_llava_projector") and "clip.projector_type" not in metadata:
        raise ModelError(f"{path} states no projector type, which llama.cpp now needs. Download a newer one.")
    hears = bool(metadata.get("clip.has_audio_encoder"))
    speaks = bool(metadata.get("clip.has_gen_audio_encoder"))
    return _Projector(
        title=as_text(metadata.get("general.name")),
        widths=_output_widths(header),
        deepstack_layers=sum(1 for tensor in header.tensors if _DEEPSTACK_TENSOR.fullmatch(tensor.name)),
        bytes=sum(tensor.bytes for tensor in header.tensors),
        sees=bool(metadata.get("clip.has_vision_encoder", not (hears or speaks))),
        hears=hears,
        speaks=speaks,
    )


def _output_widths(header: Header) -> frozenset[int]:
    """The widths that a projector's output may have.

    Today's converter states the width as `projection_dim`. Older ones put a number of the image encoder's there, so
    it is believed only if the projection's tensors bear it out. Otherwise any of their dimensions may be the width.
    """
    dimensions: set[int] = set()
    for tensor in header.tensors:
        if tensor.name.startswith(_PROJECTION_TENSORS):
            dimensions.update(tensor.shape)

    for encoder in ("vision", "audio"):
        stated = as_count(header.metadata.get(f"clip.{encoder}.projection_dim"))
        encoder_width = header.metadata.get(f"clip.{encoder}.embedding_length")
        if stated in dimensions and stated != encoder_width:
            return frozenset({stated})
        if stated:
            dimensions.add(stated)
    return frozenset(dimensions)
