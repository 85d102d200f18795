"""Downloads one model from the Hugging Face hub into its usual cache, whose layout source.py describes."""

import fcntl
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, cast

from huggingface_hub import HfApi, hf_hub_download, hf_hub_url
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.file_download import are_symlinks_supported, http_get
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils._headers import build_hf_headers
from tqdm import tqdm

from .gguf import describe_gguf
from .info import Format, ModelError, ModelInfo
from .memory import MIB, size_words
from .mlx import describe_mlx, describe_mlx_config
from .names import is_gguf, is_projector, is_weights
from .preview import fetch_hollow, fetch_whole
from .source import Repo, hub_cache

# What a folder of safetensors needs beside its weights: configs, the chat template and the tokenizer.
_SUPPORT_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
_POOLING_CONFIG = "1_Pooling/config.json"  # marks an embedding model
_DENSE_FILE = re.compile(r"\d_Dense/(config\.json|model\.safetensors)")

_LEAST_PREVIEWED_BYTES = 32 * MIB  # Smaller weights arrive about as fast as their headers would.
_SPARE_DISK_BYTES = 256 * MIB
_MAX_PLAIN_HTTP_BYTES = 50 * 10**9  # the hub serves larger files only through its Xet protocol

# How often the progress bar is drawn. In a log, each drawing is a line.
_TERMINAL_PROGRESS_SECONDS = 0.1
_LOG_PROGRESS_SECONDS = 10

Check = Callable[[ModelInfo], None]
"""Judges a model by its preview, and raises a ModelError if it should not be downloaded."""


@dataclass(frozen=True)
class _File:
    """One file of a repo, and where the cache keeps it."""

    name: str
    size: int
    sha256: str | None  # the hub gives one only for large files
    blob: Path

    @property
    def partial(self) -> Path:
        """Where it lies until it is whole."""
        return self.blob.with_name(f"{self.blob.name}.incomplete")

    @property
    def missing_bytes(self) -> int:
        if self.blob.exists():
            return 0
        downloaded = self.partial.stat().st_size if self.partial.exists() else 0
        return max(self.size - downloaded, 0)


def download(repo: Repo, unusable: Mapping[str, str], check: Check | None = None) -> Path:
    """Downloads what the cache lacks of a model, and returns its GGUF file or its folder.

    `unusable` has a reason for each format that can't run here. A model of such a format is refused with that reason
    before anything is downloaded. With a `check`, so is a model whose preview can't be described or fails it.
    """
    try:
        return _download(repo, unusable, check)
    except ModelError:
        raise
    except GatedRepoError:
        raise ModelError(f"{repo.id} is gated. Accept its terms on huggingface.co, then set HF_TOKEN.") from None
    except RepositoryNotFoundError:
        raise ModelError(
            f"{repo.id} is neither a path here nor a repo on the hub. Check its spelling; a private one needs HF_TOKEN."
        ) from None
    except Exception as error:  # huggingface-hub lets the errors of its HTTP library through
        one_line = " ".join(str(error).split())
        raise ModelError(f"{repo} could not be downloaded: {one_line}") from None


def _download(repo: Repo, unusable: Mapping[str, str], check: Check | None) -> Path:
    model_format, files = _needed_files(repo, _list_files(repo))
    if model_format in unusable:
        raise ModelError(unusable[model_format])
    _check_disk(repo, sum(file.missing_bytes for file in files))
    if check:
        _check_preview(repo, model_format, files, check)

    # hf_hub_download finds a blob that is already there, and only links it into the snapshot.
    # Without symlinks it would copy the blob, and the disk would hold the file twice.
    can_link = are_symlinks_supported(hub_cache())
    for file in files:
        if can_link and file.sha256 and file.size < _MAX_PLAIN_HTTP_BYTES:
            _download_blob(repo, file)
        last_path = Path(hf_hub_download(repo.id, file.name, cache_dir=hub_cache()))
    return last_path if model_format is Format.GGUF else last_path.parent


def _check_preview(repo: Repo, model_format: Format, files: list[_File], check: Check) -> None:
    """Raises if the model is not worth downloading. Nothing is put in the cache."""
    with TemporaryDirectory(prefix="hostler-") as scratch:
        # The folder's name counts, because it may say what the model is for.
        folder = Path(scratch, repo.id.partition("/")[2])
        folder.mkdir()
        try:
            info = _preview(repo, model_format, files, folder)
            if info is None:
                return
            if info.needs_args:
                raise ModelError(f"It {info.needs_args}")
            check(info)
        except ModelError as error:
            # The readers' advice is for files that have been downloaded.
            reason = str(error).replace(f"{folder}/", "").replace(str(folder), "It").removesuffix(" Download it again.")
            raise ModelError(
                f"{repo} was not downloaded. {reason} To download it anyway, run: hostler pull --force {repo}"
            ) from None


def _preview(repo: Repo, model_format: Format, files: list[_File], folder: Path) -> ModelInfo | None:
    """Builds the model's preview in a folder and describes it. It is None if there is no download to spare."""
    weights = [file for file in files if is_weights(file.name) or (is_gguf(file.name) and not is_projector(file.name))]
    missing_bytes = sum(file.missing_bytes for file in weights)
    if not missing_bytes:
        return None
    previewed = weights if missing_bytes >= _LEAST_PREVIEWED_BYTES else []
    hollow = [fetch_hollow(repo, file.name, file.size, folder) for file in previewed]
    if model_format is Format.GGUF:
        return describe_gguf(hollow[0]) if hollow else None

    for file in files:
        if _is_support_file(file.name):
            fetch_whole(repo, file.name, file.size, folder)
    return describe_mlx(folder) if hollow else describe_mlx_config(folder)


def _list_files(repo: Repo) -> dict[str, _File]:
    """Asks the hub for all the files of a repo."""
    files = {}
    for entry in HfApi().list_repo_tree(repo.id, recursive=True):
        if isinstance(entry, RepoFile):
            sha256 = entry.lfs.sha256 if entry.lfs else None
            # The hash comes from the server. Taking only its last part keeps the blob inside the cache.
            blob = repo.folder / "blobs" / Path(sha256 or entry.blob_id).name
            files[entry.path] = _File(entry.path, entry.size, sha256, blob)
    return files


def _needed_files(repo: Repo, files: Mapping[str, _File]) -> tuple[Format, list[_File]]:
    """The model's format, and the files to download in their order.

    The weights come last, so that an interrupted download never looks like a whole model.
    """
    if shards := repo.choose_gguf(files):
        needed = [files[name] for name in shards]
        projectors = [file for name, file in files.items() if is_projector(name) and is_gguf(name)]
        if projectors:
            needed.insert(0, min(projectors, key=lambda file: file.size))
        return Format.GGUF, needed

    weights = [name for name in files if is_weights(name)]
    if not weights:
        raise ModelError(f"{repo.id} has neither GGUF files nor safetensors weights. Choose another build of it.")
    names = [name for name in files if _is_support_file(name)]
    if _POOLING_CONFIG in files:
        names.append(_POOLING_CONFIG)
        # Some embedding models keep their last layers in folders of their own.
        names += [name for name in files if _DENSE_FILE.fullmatch(name)]
    return Format.MLX, [files[name] for name in names + weights]


def _is_support_file(name: str) -> bool:
    return "/" not in name and any(fnmatch(name, pattern) for pattern in _SUPPORT_FILES)


def _check_disk(repo: Repo, missing_bytes: int) -> None:
    """Raises if the download would leave the cache's disk nearly full."""
    cache = hub_cache()
    cache.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache).free
    needed = missing_bytes + _SPARE_DISK_BYTES
    if missing_bytes and needed > free:
        raise ModelError(
            f"{repo} needs {size_words(needed)} of disk, and {cache} has {size_words(free)} free. "
            "Make room, or set HF_HUB_CACHE to a folder on another disk."
        )


def _download_blob(repo: Repo, file: _File) -> None:
    """Downloads a large file into the cache's blobs, and checks its SHA-256.

    Unlike hf_hub_download, it resumes a partial file, and its progress shows in a log.
    """
    if file.blob.exists():
        return
    file.blob.parent.mkdir(parents=True, exist_ok=True)
    with file.partial.open("a+b") as partial:
        fcntl.flock(partial, fcntl.LOCK_EX)
        if file.blob.exists():
            return  # another download finished it while this one waited for the lock
        _download_rest(repo, file, partial)
        partial.seek(0)
        if hashlib.file_digest(partial, "sha256").hexdigest() != file.sha256:
            file.partial.unlink()
            raise ModelError(f"{file.name} arrived damaged, and was deleted. Download {repo} again.")
        file.partial.rename(file.blob)


def _download_rest(repo: Repo, file: _File, partial: BinaryIO) -> None:
    """Appends to the partial file whatever it still lacks."""
    downloaded = partial.seek(0, os.SEEK_END)
    if downloaded >= file.size:
        return
    url = hf_hub_url(repo.id, file.name)
    headers = build_hf_headers()
    try:
        http_get(
            url,
            partial,
            resume_size=downloaded,
            headers=headers,
            expected_size=file.size,
            displayed_filename=file.name,
            tqdm_class=cast(Any, _progress_bar),
        )
    finally:
        # A refused download leaves an empty file, which `hostler models` would list as an unfinished download.
        if partial.seek(0, os.SEEK_END) == 0:
            file.partial.unlink()


def _progress_bar(*, desc: str, total: int, initial: int, **ignored: object) -> Any:
    """Makes the progress bar for `http_get`. That function's own bar shows only on a terminal."""
    interval = _TERMINAL_PROGRESS_SECONDS if sys.stderr.isatty() else _LOG_PROGRESS_SECONDS
    return tqdm(desc=desc, total=total, initial=initial, unit="B", unit_scale=True, mininterval=interval)
