"""Reads the manifests in Ollama's store.

The store keeps each file as `blobs/sha256-HASH`. For each model it has a JSON manifest at
`manifests-v2/REGISTRY/OWNER/MODEL/TAG`, or in older versions under `manifests/`. A manifest's `layers` list the model's
blobs and say what each one is.

In `manifests-v2`, a tag may instead be a list of manifests, one for each of Ollama's runners. The one for the runner
`llamacpp` is a build that llama.cpp loads. When Ollama converts a model to such a build, it also files that under the
name `llamacpp:DIGEST`, only so that its older versions don't delete the blobs.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..models.info import ModelError, ModelInfo, as_section
from ..models.json_file import read_json
from ..models.names import quantization_in, short_name
from ..protocol.preset import Preset
from .ollama_settings import read_preset

MANIFEST_FOLDERS = ("manifests-v2", "manifests")  # Where both have a tag, the first one's is the current one.

OFFICIAL_OWNER = "ollama"  # what Hostler calls the owner of Ollama's own models
_LIBRARY = "library"  # what the store calls that owner, and their names leave out
_OFFICIAL_REGISTRIES = ("ollama.com", "registry.ollama.ai")  # its name in the new folder, and in the old one
_LLAMA_CPP_RUNNER = "llamacpp"
_DIGEST_AS_TAG = re.compile(r"[0-9a-f]{64}")

# The architectures that only Ollama's own converter writes. llama.cpp has other names and layouts for them.
_OLLAMA_ARCHITECTURES = {
    "deepseekocr", "glm4moelite", "glmocr", "gptoss", "mllama", "nemotron_h_omni", "olmo3", "qwen25vl",
}  # fmt: skip
_FIX = "pull a GGUF build from Hugging Face, or attach Ollama under `servers`."


@dataclass(frozen=True)
class Manifest:
    """One model in the store."""

    name: str  # in Hostler's spelling, such as qwen3-8b
    owner: str
    alias: str | None  # in Ollama's spelling, such as qwen3:8b
    weights: Path
    projector: Path | None
    preset: Preset


def manifest_files(store: Path) -> list[Path]:
    """The path of the current manifest of each model in a store."""
    files: dict[tuple[str, ...], Path] = {}
    for folder in MANIFEST_FOLDERS:
        for file in sorted(store.glob(f"{folder}/*/*/*/[!.]*")):
            registry, owner, model, tag = file.parts[-4:]
            if registry in _OFFICIAL_REGISTRIES:
                registry = _OFFICIAL_REGISTRIES[0]
            is_second_name = model == _LLAMA_CPP_RUNNER and _DIGEST_AS_TAG.fullmatch(tag)
            if not is_second_name:
                files.setdefault((registry, owner, model, tag), file)
    return list(files.values())


def read_manifest(store: Path, file: Path) -> Manifest:
    """Reads one manifest. It raises for a model that Hostler can't serve from the store."""
    blobs = _best_build(store, file)
    if "tensor" in blobs and "model" not in blobs:
        raise ModelError(f"{file} is stored tensor by tensor, which only Ollama reads. Pull an MLX or GGUF build.")
    if "model" not in blobs:
        raise ModelError(f"{file} names no GGUF weights. It may be a cloud model.")
    if "adapter" in blobs:
        raise ModelError(f"{file} needs an adapter, and would be another model without it.")
    if not blobs["model"].exists():
        raise ModelError(f"{file} is a download that has not finished.")
    try:
        preset = read_preset(blobs)
    except (OSError, ModelError):
        raise ModelError(f"{file} has a system prompt or parameters that can't be read. Pull it again.") from None
    owner, model, tag = file.parts[-3:]
    return Manifest(
        name=_name(model, tag),
        owner=OFFICIAL_OWNER if owner == _LIBRARY else owner.lower(),
        alias=_alias(owner, model, tag),
        weights=blobs["model"],
        projector=blobs.get("projector"),
        preset=preset,
    )


def why_only_ollama_loads(info: ModelInfo, refusal: str | None) -> str | None:
    """Why llama.cpp can't load one of Ollama's blobs, in words that follow its path. None if no reason shows.

    The header shows the commonest reasons at once. For the others there is the engine's `refusal`, once it is asked.
    """
    if info.architecture in _OLLAMA_ARCHITECTURES:
        cause = f"its architecture, {info.architecture}, is Ollama's own"
    elif info.has_encoder_inside:
        cause = "it has an image or audio encoder among its weights"
    elif refusal:
        return f"is refused by llama.cpp: {refusal.rstrip('.')}. Unless a newer llama.cpp loads it, {_FIX}"
    else:
        return None
    return f"loads only in Ollama: {cause}. To serve the model, {_FIX}"


def _best_build(store: Path, file: Path) -> dict[str, Path]:
    """The blobs of a tag's build that llama.cpp is likeliest to load. Ollama downloads only some of a list's builds."""
    manifest = read_json(file)
    entries = _objects(manifest.get("manifests"))
    if not entries:
        return _blobs_by_kind(store, manifest)

    entries.sort(key=lambda entry: entry.get("runner") != _LLAMA_CPP_RUNNER)
    builds = []
    for entry in entries:
        # An entry is the digest of a manifest among the blobs, or else the manifest itself.
        blob = _blob(store, entry)
        builds.append(_blobs_by_kind(store, read_json(blob) if blob else entry))
    downloaded = [blobs for blobs in builds if "model" in blobs and blobs["model"].exists()]
    begun = [blobs for blobs in builds if blobs]
    return (downloaded or begun or builds)[0]


def _blobs_by_kind(store: Path, manifest: Mapping[str, object]) -> dict[str, Path]:
    """A manifest's blobs, by the last word of their media types: `model` for `application/vnd.ollama.image.model`."""
    blobs = {}
    for layer in _objects(manifest.get("layers")):
        if blob := _blob(store, layer):
            kind = str(layer.get("mediaType")).rpartition(".")[2]
            blobs[kind] = blob
    return blobs


def _blob(store: Path, entry: Mapping[str, object]) -> Path | None:
    """The file that a layer or a list's entry names by its digest."""
    digest = str(entry.get("digest"))
    if not re.fullmatch(r"sha256:\w+", digest):
        return None
    return store / "blobs" / digest.replace(":", "-")


def _objects(value: object) -> list[Mapping[str, object]]:
    """The objects in a JSON array. Any other value has none."""
    return [as_section(item) for item in value] if isinstance(value, list) else []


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
    if owner == _LIBRARY:
        return f"{model}:{tag}"
    return f"{owner}/{model}:{tag}"
