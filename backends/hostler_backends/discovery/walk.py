"""Walks folders, and collects the builds in them.

Ollama's store and a repo in Hugging Face's cache are recognised by their layout, wherever they are. Any other folder
is searched for GGUF files and for folders of safetensors.

It asks `os.path` whether a path is a file or a folder, because `Path` raises where permission is denied.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from ..models import describe
from ..models.info import Format, ModelError, ModelInfo
from ..models.names import SHARD, is_draft, is_projector, short_name
from ..models.source import snapshots
from ..protocol.preset import Preset
from .naming import Location, gguf_name_and_owner, name_includes
from .ollama import MANIFEST_FOLDERS, manifest_files, read_manifest, why_only_ollama_loads

_MAX_DEPTH = 8
_UNFINISHED_SUFFIXES = (".incomplete", ".part", ".partial", ".downloadinprogress", ".crdownload", ".download")

# Subfolders of a safetensors model that hold a part of it, or the same model for another runtime.
_PARTS_OF_A_MODEL = ("1_Pooling", "onnx", "openvino", "original")

# A folder's device and inode, which are the same through whichever link it is reached.
_FolderId = tuple[int, int]

RefusalOf = Callable[[ModelInfo], str | None]
"""Returns the reason that an engine has given for not loading a model, if it has been asked and has refused."""


@dataclass(frozen=True)
class Build:
    """One GGUF file or MLX folder that was found, and what to call it."""

    info: ModelInfo
    name: str
    owner: str  # goes in front of the name if another model has that name too
    unnamed_finetune: str = ""  # of a model of Ollama's: a fine-tune that its header shows and its name doesn't
    alias: str | None = None  # its name in Ollama
    manifest: Path | None = None  # where Ollama's store lists it
    problem: str | None = None  # why no engine runs it, in words that follow its path
    is_refused: bool = False  # its engine won't load it, and it is kept so that a request for it is told why
    preset: Preset | None = None  # the system prompt and the parameters that it has in Ollama


@dataclass(frozen=True)
class Skipped:
    """Something that looked like a model and is not served. The reason is worded to follow the path."""

    path: Path
    reason: str
    names: tuple[str, ...] = ()  # what a client might call it, if it is a whole model


class Walk:
    """One search of the disk. Each call of `search` adds to `found` and `skipped`."""

    def __init__(self, refusal_of: RefusalOf) -> None:
        self._refusal_of = refusal_of
        self.found: list[Build] = []
        self.skipped: list[Skipped] = []
        # A folder that a link gives another name is searched again, because its models are named after it.
        self._visited: set[tuple[_FolderId, str]] = set()

    def search(self, root: Path, optional: bool = False) -> None:
        """Searches a folder, or takes a single file. A missing folder is listed as skipped unless it is optional."""
        if os.path.isfile(root):  # noqa: PTH113
            self._visit_file(root, Location(), siblings=[])
        elif not optional or os.path.isdir(root):  # noqa: PTH112
            self._visit_folder(root, Location().enter(root.name), ancestors=())

    def _visit_folder(self, folder: Path, location: Location, ancestors: tuple[_FolderId, ...]) -> None:
        """Searches a folder in the way that its layout calls for. `ancestors` are the folders that led to it."""
        try:
            stat = folder.stat()
            folder_id = (stat.st_dev, stat.st_ino)
            is_loop = folder_id in ancestors
            if is_loop or len(ancestors) > _MAX_DEPTH or (folder_id, location.folder) in self._visited:
                return
            self._visited.add((folder_id, location.folder))
            ancestors = (*ancestors, folder_id)

            names = sorted(entry.name for entry in os.scandir(folder) if not entry.name.startswith("."))
            if "blobs" in names and any(name in names for name in MANIFEST_FOLDERS):
                self._visit_ollama_store(folder)
            elif folder.name.startswith("models--"):
                self._visit_hub_repo(folder, ancestors)
            elif not folder.name.startswith(("datasets--", "spaces--")):  # the hub's other kinds of repo
                self._visit_plain_folder(folder, names, location, ancestors)
        except OSError as error:
            self._skip(folder, f"can't be read: {error.strerror}.")

    def _visit_plain_folder(
        self, folder: Path, names: list[str], location: Location, ancestors: tuple[_FolderId, ...]
    ) -> None:
        """Takes the folder itself if it is a safetensors model, and then looks at everything in it."""
        has_safetensors = any(name.endswith(".safetensors") for name in names)
        has_gguf = any(name.endswith(".gguf") for name in names)
        # Repos of GGUF files often have a config.json too, which doesn't make them safetensors models.
        has_model_config = "config.json" in names and not has_gguf
        if has_safetensors or has_model_config:
            self._add(folder, location.folder or folder.name.lower(), location.owner)

        for name in names:
            path = folder / name
            if not os.path.isdir(path):  # noqa: PTH112
                self._visit_file(path, location, siblings=names)
            elif not (has_model_config and name in _PARTS_OF_A_MODEL):
                self._visit_folder(path, location.enter(name), ancestors)

    def _visit_file(self, path: Path, location: Location, siblings: list[str]) -> None:
        """Takes a file if it is a GGUF model. `siblings` are the names in its folder."""
        name = path.name.lower()
        if name.endswith(_UNFINISHED_SUFFIXES):
            self._skip(path, "is a download that has not finished.")
        elif not name.endswith(".gguf"):
            return
        elif is_projector(name):
            self._skip(path, "is a projector, which is used with the model beside it.")
        elif _is_draft(path, siblings):
            self._skip(path, "is a draft for the model beside it.")
        elif _is_later_shard(path):
            self._skip(path, "is a later part of a split model.")
        else:
            model_name, owner = gguf_name_and_owner(path.name, location)
            self._add(path, model_name, owner)

    def _visit_hub_repo(self, folder: Path, ancestors: tuple[_FolderId, ...]) -> None:
        """Searches a repo in Hugging Face's cache. An older snapshot adds only builds that no earlier one had."""
        owner, _, name = folder.name.removeprefix("models--").rpartition("--")
        found_before = len(self.found)
        skipped_before = len(self.skipped)

        for snapshot in snapshots(folder):
            known = {_build_key(build) for build in self.found[found_before:]}
            first_new = len(self.found)
            self._visit_folder(snapshot, Location.of_repo(owner, name), ancestors)
            self.found[first_new:] = [build for build in self.found[first_new:] if _build_key(build) not in known]

        for partial in folder.glob("blobs/[!.]*.incomplete"):
            self._skip(partial, "is a download that has not finished.")
        if len(self.found) == found_before and len(self.skipped) == skipped_before:
            self._skip(folder, "holds neither GGUF files nor safetensors weights.")

    def _visit_ollama_store(self, store: Path) -> None:
        for file in manifest_files(store):
            try:
                manifest = read_manifest(store, file)
                info = describe(manifest.weights, manifest.projector)
            except ModelError as error:
                self._skip_for_error(file, error)
                continue
            # Ollama's names often leave the fine-tune out. Its qwen2.5:7b is the instruct model, while everywhere
            # else qwen2.5-7b is the base model, and the two must not be taken for one.
            unnamed_finetune = "" if name_includes(manifest.name, info.finetune) else short_name(info.finetune)
            problem = why_only_ollama_loads(info, self._refusal_of(info)) or info.needs_args
            build = Build(info, manifest.name, manifest.owner, unnamed_finetune, manifest.alias, file, problem)
            self.found.append(replace(build, preset=manifest.preset))

    def _add(self, path: Path, name: str, owner: str) -> None:
        """Reads a build's headers, and lists it as found or as skipped."""
        try:
            info = describe(path)
        except ModelError as error:
            self._skip_for_error(path, error)
            return
        is_refused = self._refusal_of(info) is not None
        self.found.append(Build(info, name or "model", owner, problem=info.needs_args, is_refused=is_refused))

    def _skip_for_error(self, path: Path, error: ModelError) -> None:
        # The message usually begins with the path, which a `Skipped` holds apart.
        self._skip(path, str(error).removeprefix(f"{path} "))

    def _skip(self, path: Path, reason: str) -> None:
        self.skipped.append(Skipped(path, reason))


def _is_draft(path: Path, siblings: list[str]) -> bool:
    """Whether a file is the draft for a model in its folder, or in the folder above."""
    if not siblings:
        return False  # the config names this very file
    above = (file.name for file in path.parent.parent.glob("*.gguf"))
    return is_draft(path.name.lower(), chain(siblings, above))


def _is_later_shard(path: Path) -> bool:
    shard = SHARD.search(path.name)
    return shard is not None and int(shard["number"]) > 1


def _build_key(build: Build) -> tuple[str, Format, str]:
    """What two revisions of one build have in common."""
    return build.name, build.info.format, build.info.quantization
