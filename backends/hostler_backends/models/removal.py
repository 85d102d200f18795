"""Deletes models from the Hugging Face cache, whose layout source.py describes.

A build's files are chosen here, in every revision of its repo, because an older revision would otherwise take its
place. huggingface-hub then works out which blobs no other file links to, and does the deleting.

That library would follow a link out of the cache and delete what it found. So it is given only the files that really
lie in the cache, and of any other it deletes just the link.
"""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from huggingface_hub import CachedFileInfo, CachedRepoInfo, DeleteCacheStrategy, scan_cache_dir

from .info import ModelError
from .names import SHARD, is_gguf, is_projector
from .source import Repo, hub_cache

# The files that are of no use without weights: configs, templates, tokenizers, and the repo's own papers.
_COMPANION_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".md", ".py", ".gitattributes", "LICENSE")
_OWN_FOLDERS = ("blobs", "refs", "snapshots", "trees")


@dataclass(frozen=True)
class Removal:
    """What is to be deleted of one repo."""

    repo: Repo
    is_whole: bool
    deleted: list[str]  # The names of its files in the repo.
    kept: list[str]
    strategy: DeleteCacheStrategy

    @property
    def freed_bytes(self) -> int:
        return self.strategy.expected_freed_size

    def includes(self, path: Path) -> bool:
        """Whether it deletes the GGUF file at this path, or weights in the folder. Ask before it is carried out."""
        path = _location(path)
        if any(path.resolve().is_relative_to(folder) for folder in self.strategy.repos):
            return True
        if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir can raise
            return any(file.parent == path and file.suffix == ".safetensors" for file in self.strategy.files)
        return path in self.strategy.files or path.resolve() in self.strategy.blobs

    def carry_out(self) -> None:
        try:
            self.strategy.execute()
        except OSError as error:
            raise ModelError(f"{error.filename} can't be deleted: {error.strerror}.") from None
        # huggingface-hub only logs some of its failures.
        for path in (*self.strategy.repos, *self.strategy.blobs):
            if os.path.lexists(path):
                raise ModelError(f"{path} can't be deleted. Check its owner and its permissions.")


class HubCache:
    """The cache as it was when it was scanned. The cache's folder must exist."""

    def __init__(self) -> None:
        self._folder = hub_cache().resolve()
        try:
            self._scan = scan_cache_dir(self._folder)
        except OSError as error:
            raise ModelError(f"{error.filename} can't be read: {error.strerror}. Check its permissions.") from None
        # A damaged repo is not among these.
        self._repos = {repo.repo_path: repo for repo in self._scan.repos}

    def plan_repo(self, repo: Repo) -> Removal:
        """Plans to delete all of a repo, even if it is damaged or its download has not finished."""
        folder = self._folder_of(repo)
        files = _named_files(self._repos[folder]) if folder in self._repos else {}
        strategy = self._strategy(folder, files)
        counted = strategy.files | strategy.blobs
        others = [path for path in folder.rglob("*") if path not in counted and not path.is_symlink()]
        other_bytes = sum(path.stat().st_size for path in others if path.is_file())
        freed_bytes = strategy.expected_freed_size + other_bytes
        # The files and the blobs go with the folder, and the library would warn of each blob that it no longer found.
        strategy = replace(strategy, repos=frozenset([folder]), blobs=frozenset(), expected_freed_size=freed_bytes)
        deleted = _names([*files.values(), *_strays(folder)])
        return Removal(Repo(repo.id), is_whole=True, deleted=deleted, kept=[], strategy=strategy)

    def plan_builds(self, repo: Repo, builds: Collection[Path]) -> Removal:
        """Plans to delete some GGUF files or folders of safetensors from a repo, and what only they needed."""
        folder = self._folder_of(repo)
        if folder not in self._repos:
            raise ModelError(
                f"{folder} is damaged, so what its files share is not known. "
                f"To delete all of it, run: hostler rm {repo.id}"
            )
        files = _named_files(self._repos[folder])
        names = set(files.values())
        kept = {name for name in names if not any(_is_part_of(build, name) for build in builds)}
        if not any(is_gguf(name.name) or name.suffix == ".safetensors" for name in names - kept):
            raise ModelError(f"That is no build of {repo.id}. Name one of its GGUF files, or the whole repo.")
        # An unfinished download is another build, and needs the projector and the configs that came before it.
        if not any(folder.glob("blobs/*.incomplete")):
            if not any(_is_gguf_model(name.name) for name in kept):
                kept = {name for name in kept if not is_gguf(name.name)}
            if all(name.name.endswith(_COMPANION_SUFFIXES) for name in kept) and not _strays(folder):
                return self.plan_repo(repo)
        strategy = self._strategy(folder, [file for file, name in files.items() if name not in kept])
        return Removal(Repo(repo.id), False, _names(names - kept), _names(kept), strategy)

    def _folder_of(self, repo: Repo) -> Path:
        """Returns a repo's folder, once it is sure that what is in it may be deleted."""
        folder = self._folder / repo.folder.name
        if folder.is_symlink():
            raise ModelError(f"{folder} is a link to {folder.resolve()}. Delete that yourself, and then the link.")
        # A failure halfway would leave blobs that nothing links to.
        for subfolder, _, _ in os.walk(folder):
            if not os.access(subfolder, os.W_OK):
                raise ModelError(f"{subfolder} can't be written to. Check its owner and its permissions.")
        return folder

    def _strategy(self, folder: Path, files: Iterable[CachedFileInfo]) -> DeleteCacheStrategy:
        inside = [file for file in files if file.file_path.parent.resolve().is_relative_to(folder)]
        strategy = self._scan.delete_files(*(file for file in inside if self._owns_blob(folder, file)))
        return replace(strategy, files=frozenset(file.file_path for file in inside))

    def _owns_blob(self, folder: Path, file: CachedFileInfo) -> bool:
        """Whether a file's contents are where a download puts them. Without symlinks, that is in the file itself."""
        if file.blob_path == file.file_path:
            return True
        # A blob may be a link in its turn, to the store that all the cache's repos share.
        return file.blob_path.parent == folder / "blobs" and file.blob_path.resolve().is_relative_to(self._folder)


def cached_repos() -> list[Repo]:
    """The repos that have a folder in the cache."""
    return [_repo_in(folder.name) for folder in sorted(hub_cache().glob("models--*"))]


def repo_holding(path: Path) -> Repo | None:
    """The repo in one of whose snapshots a GGUF file or a model's folder lies, if there is one."""
    parts = _parts_in_cache(path)
    if len(parts) >= 3 and parts[0].startswith("models--") and parts[1] == "snapshots":
        return _repo_in(parts[0])
    return None


def _repo_in(folder_name: str) -> Repo:
    return Repo(folder_name.removeprefix("models--").replace("--", "/"))


def _location(path: Path) -> Path:
    """A path without the links that lead to it. A file's own link is kept, because that is what bears its name."""
    return path.resolve() if os.path.isdir(path) else path.parent.resolve() / path.name  # noqa: PTH112


def _parts_in_cache(path: Path) -> tuple[str, ...]:
    """The steps from the cache's folder to a path. There are none if it lies elsewhere."""
    location = _location(path)
    cache = hub_cache().resolve()
    return location.relative_to(cache).parts if location.is_relative_to(cache) else ()


def _named_files(repo: CachedRepoInfo) -> dict[CachedFileInfo, PurePath]:
    """The files of all a repo's revisions, each with its name in the repo."""
    return {
        file: file.file_path.relative_to(revision.snapshot_path)
        for revision in repo.revisions
        for file in revision.files
    }


def _strays(folder: Path) -> list[PurePath]:
    """The names of whatever a user has put into a repo's folder, beside the library's own folders."""
    names = [PurePath(path.name) for path in folder.iterdir()]
    return [name for name in names if name.name not in _OWN_FOLDERS and not name.name.startswith(".")]


def _is_part_of(build: Path, name: PurePath) -> bool:
    """Whether a repo's file belongs to this build alone."""
    build_name = PurePath(*_parts_in_cache(build)[3:])
    if not build.is_dir():
        return SHARD.sub(".gguf", str(name)) == SHARD.sub(".gguf", str(build_name))
    if name.parent != build_name:
        return False
    # The configs at the top of a repo may serve other weights too.
    is_in_subfolder = bool(build_name.parts)
    return name.suffix == ".safetensors" or (is_in_subfolder and name.name.endswith(_COMPANION_SUFFIXES))


def _is_gguf_model(name: str) -> bool:
    return is_gguf(name) and not is_projector(name)


def _names(names: Iterable[PurePath]) -> list[str]:
    return sorted({str(name) for name in names})
