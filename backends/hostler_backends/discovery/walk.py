"""Walks folders for models. A store is known by its layout, wherever it is."""

import os
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ..models import describe
from ..models.info import ModelError, ModelInfo
from ..models.names import SHARD, alphanumeric, is_draft, is_projector, repo_prefix, short_name
from ..models.source import snapshots
from .ollama import read_manifest

_MAX_DEPTH = 8
_UNFINISHED = (".incomplete", ".part", ".partial", ".downloadinprogress", ".crdownload", ".download")
_NAMELESS = {"", "model", "models", "ggml-model", "unsloth", "merged", "output", "weights", "main", "final"}


@dataclass(frozen=True)
class Found:
    info: ModelInfo
    name: str
    owner: str  # tells it from another model of the same name
    mark: str = ""  # a fine-tune that its name doesn't show
    alias: str | None = None


@dataclass(frozen=True)
class Skipped:
    path: Path
    reason: str


@dataclass(frozen=True)
class _Place:
    """The nearest folder that has a name of its own, and the repo that it is in."""

    name: str = ""
    owner: str = ""
    repo: str = ""

    @classmethod
    def of_repo(cls, owner: str, name: str) -> "_Place":
        return cls(short_name(name), owner.lower(), short_name(name))

    def enter(self, folder: str) -> "_Place":
        name = short_name(folder)
        if name in _NAMELESS or name.startswith("checkpoint-"):
            return self
        return _Place(name, self.name, self.repo or (name if folder.lower().endswith("gguf") else ""))

    def name_for(self, file: str) -> str:
        """A fine-tune's folder or repo often holds files that are still named after its base."""
        own = short_name(file)
        if own in _NAMELESS:
            return self.name or own
        if self.name.startswith(f"{own}-"):
            return self.name
        if self.repo in _NAMELESS or alphanumeric(self.repo) in alphanumeric(own):
            return own
        return self.repo if alphanumeric(own) in alphanumeric(self.repo) else f"{self.repo}/{own}"


class Walk:
    def __init__(self) -> None:
        self.found: list[Found] = []
        self.skipped: list[Skipped] = []
        self._seen: set[tuple[int, int, str]] = set()

    def search(self, root: Path, optional: bool = False) -> None:
        if os.path.isfile(root):  # noqa: PTH113 - Path's raises for a folder that is closed to us
            self._file(root, _Place(), [])
        elif not optional or os.path.isdir(root):  # noqa: PTH112
            self._folder(root, _Place().enter(root.name), ())

    def _folder(self, folder: Path, place: _Place, parents: tuple[tuple[int, int], ...]) -> None:
        try:
            stat = folder.stat()
            identity = stat.st_dev, stat.st_ino
            if identity in parents or (*identity, place.name) in self._seen or len(parents) > _MAX_DEPTH:
                return
            self._seen.add((*identity, place.name))
            names = sorted(entry.name for entry in os.scandir(folder) if not entry.name.startswith("."))
            parents = (*parents, identity)
            if "manifests" in names and "blobs" in names:
                self._ollama(folder)
            elif folder.name.startswith("models--"):
                self._hub_repo(folder, parents)
            elif not folder.name.startswith(("datasets--", "spaces--")):
                self._plain(folder, names, place, parents)
        except OSError as error:
            self._skip(folder, f"can't be read: {error.strerror}.")

    def _plain(self, folder: Path, names: list[str], place: _Place, parents: tuple[tuple[int, int], ...]) -> None:
        has_gguf = any(name.endswith(".gguf") for name in names)
        if any(name.endswith(".safetensors") for name in names) or ("config.json" in names and not has_gguf):
            self._add(folder, place.name or folder.name.lower(), place.owner)
        for name in names:
            path = folder / name
            if os.path.isdir(path):  # noqa: PTH112
                if "config.json" not in names or has_gguf or name not in ("1_Pooling", "onnx", "openvino", "original"):
                    self._folder(path, place.enter(name), parents)
            else:
                self._file(path, place, names)

    def _file(self, path: Path, place: _Place, beside: list[str]) -> None:
        lower = path.name.lower()
        if lower.endswith(_UNFINISHED):
            self._skip(path, "is a download that has not finished.")
        elif not lower.endswith(".gguf"):
            return
        elif is_projector(lower):
            self._skip(path, "is a projector, which is used with the model beside it.")
        elif beside and is_draft(lower, chain(beside, (each.name for each in path.parent.parent.glob("*.gguf")))):
            self._skip(path, "is a draft for the model beside it.")
        elif (shard := SHARD.search(path.name)) and int(shard["number"]) > 1:
            self._skip(path, "is a later part of a split model.")
        else:
            if repo := repo_prefix(path.name):
                place = _Place.of_repo(*repo.partition("_")[::2])
            name = place.name_for(path.name)
            self._add(path, name, place.owner if place.repo or place.name == name else place.name)

    def _hub_repo(self, folder: Path, parents: tuple[tuple[int, int], ...]) -> None:
        owner, _, name = folder.name.removeprefix("models--").rpartition("--")
        first, skipped = len(self.found), len(self.skipped)
        for snapshot in snapshots(folder):
            known = {(each.name, each.info.format, each.info.quantization) for each in self.found[first:]}
            start = len(self.found)
            self._folder(snapshot, _Place.of_repo(owner, name), parents)
            self.found[start:] = [
                e for e in self.found[start:] if (e.name, e.info.format, e.info.quantization) not in known
            ]
        for partial in folder.glob("blobs/*.incomplete"):
            self._skip(partial, "is a download that has not finished.")
        if (len(self.found), len(self.skipped)) == (first, skipped):
            self._skip(folder, "holds neither GGUF files nor safetensors weights.")

    def _ollama(self, store: Path) -> None:
        for file in sorted(store.glob("manifests/*/*/*/[!.]*")):
            try:
                manifest = read_manifest(store, file)
                info = describe(manifest.model, manifest.projector)
            except ModelError as error:
                self._skip(file, str(error).removeprefix(f"{file} "))
                continue
            # Ollama's qwen2.5:7b is the instruct model, and elsewhere qwen2.5-7b is the base.
            mark = "" if alphanumeric(info.finetune) in alphanumeric(manifest.name) else short_name(info.finetune)
            owner = "ollama" if manifest.owner == "library" else manifest.owner.lower()
            self.found.append(Found(info, manifest.name, owner, mark, manifest.alias))

    def _add(self, path: Path, name: str, owner: str) -> None:
        try:
            self.found.append(Found(describe(path), name or "model", owner))
        except ModelError as error:
            self._skip(path, str(error).removeprefix(f"{path} "))

    def _skip(self, path: Path, reason: str) -> None:
        self.skipped.append(Skipped(path, reason))
