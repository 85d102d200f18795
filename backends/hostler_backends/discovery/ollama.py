"""Ollama's store: manifests that name GGUF blobs."""

import re
from dataclasses import dataclass
from pathlib import Path

from ..models.info import ModelError
from ..models.json_file import read_json
from ..models.names import quantization_in, short_name


@dataclass(frozen=True)
class Manifest:
    name: str
    owner: str
    alias: str | None  # its name in Ollama
    model: Path
    projector: Path | None


def read_manifest(store: Path, file: Path) -> Manifest:
    """`file` is manifests/REGISTRY/OWNER/MODEL/TAG."""
    layers = read_json(file).get("layers")
    blobs = {
        str(layer.get("mediaType")).rpartition(".")[2]: store / "blobs" / digest.replace(":", "-")
        for layer in (layers if isinstance(layers, list) else ())
        if isinstance(layer, dict) and re.fullmatch(r"sha256:\w+", digest := str(layer.get("digest")))
    }
    if "model" not in blobs:
        raise ModelError(f"{file} names no GGUF weights. It may be a cloud model.")
    if "adapter" in blobs:
        raise ModelError(f"{file} needs an adapter, and would be another model without it.")
    if not blobs["model"].exists():
        raise ModelError(f"{file} is a download that has not finished.")
    owner, model, tag = file.parts[-3:]
    tagged = short_name(model) if tag == "latest" else f"{short_name(model)}-{tag}"
    # A tag that names a quantisation must not lead to another one, so it is left to Hostler's own pins.
    alias = None if quantization_in(tag) else f"{model}:{tag}" if owner == "library" else f"{owner}/{model}:{tag}"
    return Manifest(short_name(tagged) or model.lower(), owner, alias, blobs["model"], blobs.get("projector"))
