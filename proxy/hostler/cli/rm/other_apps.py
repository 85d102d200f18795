"""Says how to delete a model that is not in the Hugging Face cache."""

import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hostler_backends.discovery.ollama import MANIFEST_FOLDERS, manifest_files, read_manifest
from hostler_backends.discovery.stores import llama_cpp_folders, lm_studio_folders
from hostler_backends.models.info import ModelError
from hostler_backends.models.source import hub_cache

from ..tables import short_path


def how_to_delete(path: Path) -> str:
    """Names the app that a model's file, folder or manifest belongs to, and the way to delete it."""
    shown = short_path(path)
    if tags := [_ollama_tag(manifest) for manifest in _ollama_manifests(path)]:
        return f"{tags[0]} is Ollama's. Delete it with: ollama rm {shlex.join(tags)}"
    if _is_under(path, lm_studio_folders()):
        return f"{shown} is LM Studio's. Delete it in that app, under My Models."
    if _is_under(path, llama_cpp_folders()):
        return f"{shown} is in llama.cpp's cache. Delete it yourself."
    if _is_under(path, [hub_cache()]):
        return f"{shown} is not a model that lies in the Hugging Face cache. Name its repo, as org/name."
    return f"{shown} is not in the Hugging Face cache, which is the only place where Hostler deletes."


def _is_under(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _ollama_manifests(path: Path) -> list[Path]:
    """Takes a blob or a manifest of Ollama's, and returns the manifests that keep it on the disk."""
    if len(path.parts) > 5 and path.parts[-5] in MANIFEST_FOLDERS:
        return [path]
    store = path.parent.parent
    manifests = []
    for file in manifest_files(store):
        with suppress(ModelError):
            if read_manifest(store, file).weights == path:
                manifests.append(file)
    return manifests


def _ollama_tag(manifest: Path) -> str:
    """The name that `ollama list` shows, which leaves out Ollama's own registry and its library."""
    registry, owner, model, tag = manifest.parts[-4:]
    if registry not in ("ollama.com", "registry.ollama.ai"):
        return f"{registry}/{owner}/{model}:{tag}"
    return f"{model}:{tag}" if owner == "library" else f"{owner}/{model}:{tag}"
