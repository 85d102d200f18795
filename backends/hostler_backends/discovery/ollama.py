"""Reads the manifests in Ollama's store.

The store keeps each file as `blobs/sha256-HASH`. For each model it has a JSON manifest at
`manifests/REGISTRY/OWNER/MODEL/TAG`, whose `layers` list the model's blobs and say what each one is.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from ..models.info import ModelError
from ..models.json_file import read_json
from ..models.names import quantization_in, short_name

_OFFICIAL_OWNER = "library"  # the owner of Ollama's own models, which their names leave out


@dataclass(frozen=True)
class Manifest:
    """One model in the store."""

    name: str  # in Hostler's spelling, such as qwen3-8b
    owner: str
    alias: str | None  # in Ollama's spelling, such as qwen3:8b
    weights: Path
    projector: Path | None


def manifest_files(store: Path) -> list[Path]:
    """The paths of all the manifests in a store."""
    return sorted(store.glob("manifests/*/*/*/[!.]*"))


def read_manifest(store: Path, file: Path) -> Manifest:
    """Reads one manifest. It raises for a model that Hostler can't serve from the store."""
    blobs = _blobs_by_kind(store, file)
    if "model" not in blobs:
        raise ModelError(f"{file} names no GGUF weights. It may be a cloud model.")
    if "adapter" in blobs:
        raise ModelError(f"{file} needs an adapter, and would be another model without it.")
    if not blobs["model"].exists():
        raise ModelError(f"{file} is a download that has not finished.")
    owner, model, tag = file.parts[-3:]
    return Manifest(
        name=_name(model, tag),
        owner="ollama" if owner == _OFFICIAL_OWNER else owner.lower(),
        alias=_alias(owner, model, tag),
        weights=blobs["model"],
        projector=blobs.get("projector"),
    )


def _blobs_by_kind(store: Path, file: Path) -> dict[str, Path]:
    """A manifest's blobs, by the last word of their media types: `model` for `application/vnd.ollama.image.model`."""
    layers = read_json(file).get("layers")
    if not isinstance(layers, list):
        return {}
    blobs = {}
    for layer in layers:
        if not isinstance(layer, dict):
            continue
        digest = str(layer.get("digest"))
        if re.fullmatch(r"sha256:\w+", digest):
            kind = str(layer.get("mediaType")).rpartition(".")[2]
            blobs[kind] = store / "blobs" / digest.replace(":", "-")
    return blobs


def _name(model: str, tag: str) -> str:
    """The model and its tag as one short name: `qwen3:8b-q8_0` gives `qwen3-8b`."""
    name = short_name(model)
    if tag != "latest":
        name = f"{name}-{tag}"
    return short_name(name) or model.lower()


def _alias(owner: str, model: str, tag: str) -> str | None:
    """The name that Ollama's clients use for the model.

    A tag that names a quantisation gets no alias, because an alias leads to any of a model's variants. The catalog
    reads such a name as a model and a selector, which leads only to that quantisation.
    """
    if quantization_in(tag):
        return None
    if owner == _OFFICIAL_OWNER:
        return f"{model}:{tag}"
    return f"{owner}/{model}:{tag}"
