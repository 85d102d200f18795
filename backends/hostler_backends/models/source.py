"""A model's source: a file, a folder or a Hugging Face repo. Finding a downloaded repo needs no network.

Hugging Face's cache has a folder `models--OWNER--NAME` for each repo. In it, `blobs/` holds the files under their
hashes, `snapshots/REVISION/` holds links to them under their real names, and `refs/main` names the current revision.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .info import ModelError
from .names import SHARD, is_auxiliary, is_gguf, is_projector, is_weights, quantization_in, short_name

_REPO = re.compile(
    r"(?:https://huggingface\.co/|hf\.co/)?(?P<id>\w[\w.-]*/\w[\w.-]*)(?::(?P<quantization>[\w.-]+))?", re.ASCII
)

# What to take, in this order, when a source names no quantisation.
_USUAL_QUANTIZATIONS = ("q4_k_m", "q4_k_s", "q4_0", "mxfp4", "q5_k_m", "q6_k", "q8_0", "f16", "bf16")
_DYNAMIC = "ud-"  # marks Unsloth's dynamic quantisations, such as UD-Q4_K_XL


@dataclass(frozen=True)
class Repo:
    """A repo on the Hugging Face hub, and perhaps which of its GGUF quantisations is wanted."""

    id: str
    quantization: str | None = None

    def __str__(self) -> str:
        return f"{self.id}:{self.quantization}" if self.quantization else self.id

    @property
    def folder(self) -> Path:
        """Its folder in the cache."""
        return hub_cache() / f"models--{self.id.replace('/', '--')}"

    def downloaded(self) -> Path | None:
        """The model's file or folder in the cache, if any of its weights are there."""
        found = []
        for snapshot in snapshots(self.folder):
            files = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]
            try:
                shards = self.choose_gguf(files)
            except ModelError:
                continue  # the wanted quantisation may be in another snapshot
            if shards:
                found.append(snapshot / shards[0])
            elif any(map(is_weights, files)):
                found.append(snapshot)
        return next(filter(self.names_exactly, found), found[0]) if found else None

    def names_exactly(self, build: Path) -> bool:
        """Whether a build that it has chosen is no stand-in. A plain build stands in for a missing dynamic one."""
        wants_dynamic = (self.quantization or "").lower().startswith(_DYNAMIC)
        return not wants_dynamic or _DYNAMIC in build.name.lower()

    def choose_gguf(self, files: Iterable[str]) -> list[str]:
        """Picks the wanted GGUF file from the repo's files, and returns all its shards.

        The list is empty if the repo is to be used as a folder of safetensors. It raises if no file is the wanted one.
        """
        files = sorted(files)
        builds = _gguf_builds(files)
        if self.quantization is None and (not builds or any(map(is_weights, files))):
            return []

        by_quantization = self._by_quantization(builds)
        wanted = [self.quantization.lower().removeprefix(_DYNAMIC)] if self.quantization else _USUAL_QUANTIZATIONS
        for quantization in wanted:
            if quantization in by_quantization:
                return by_quantization[quantization]
        if self.quantization is None and len(builds) == 1:
            (only_build,) = builds.values()
            return only_build

        if not builds:
            raise ModelError(f"{self.id} has no GGUF files, so a quantisation can't be chosen. Use {self.id} alone.")
        offered = ", ".join(sorted(quantization.upper() for quantization in by_quantization))
        raise ModelError(f"{self} names no file. Use {self.id}:QUANT with one of {offered}.")

    def _by_quantization(self, builds: dict[str, list[str]]) -> dict[str, list[str]]:
        """Each build's shards under its quantisation, or under its whole name if that shows none."""
        by_quantization = {}
        # Where builds share a quantisation, the one with the shortest name comes last and so is the one that stays.
        for name in sorted(builds, key=len, reverse=True):
            by_quantization[quantization_in(name) or name.lower()] = builds[name]
        # A repo may have both Q4_K_M and UD-Q4_K_M. The second one wins if it was asked for.
        if self.quantization and self.quantization.lower().startswith(_DYNAMIC):
            for name, shards in builds.items():
                if _DYNAMIC in name.lower():
                    by_quantization[quantization_in(name) or ""] = shards
        return by_quantization


Source = Path | Repo


def _gguf_builds(files: list[str]) -> dict[str, list[str]]:
    """The GGUF models among a repo's files. Each one's shards are listed under its name without the shard's number."""
    ggufs = [file for file in files if is_gguf(file) and not is_projector(file)]
    # A file that is named like a draft counts as a model only in a repo that has no other.
    weights = [file for file in ggufs if not is_auxiliary(file)] or ggufs
    builds: dict[str, list[str]] = {}
    for file in weights:
        builds.setdefault(SHARD.sub(".gguf", file), []).append(file)
    return builds


def snapshots(repo_folder: Path) -> list[Path]:
    """A cached repo's snapshots, with the current one first.

    The older ones matter too: a later download may have moved `main` on, and left a quantisation in an older snapshot.
    """
    current = ""
    with suppress(OSError, ValueError):
        current = (repo_folder / "refs/main").read_text().strip()
    return sorted(repo_folder.glob("snapshots/[!.]*"), key=lambda path: (path.name != current, path.name))


def parse_repo(text: str) -> Repo | None:
    """Reads `org/name` or `org/name:QUANT`, with or without the hub's address in front."""
    match = _REPO.fullmatch(text)
    return Repo(match["id"], match["quantization"]) if match else None


def parse_source(text: str, base: Path) -> Source:
    """Reads a source as a user writes it. A relative path starts at `base`.

    `org/name` could be a repo or a path. It is a repo unless it ends in `.gguf` or names something on the disk.
    """
    path = base / os.path.expanduser(text)  # noqa: PTH111 - Path.expanduser raises for an unknown user
    repo = parse_repo(text)
    if repo and not text.endswith(".gguf") and not os.path.lexists(path):
        return repo
    return Path(os.path.normpath(path.absolute()))


def source_name(source: Source) -> str:
    """The name that a model gets from its source. A file such as `Q8_0.gguf` takes its folder's."""
    if isinstance(source, Repo):
        return short_name(source.id) or source.id.lower()
    for part in reversed(source.parts):
        if name := short_name(part):
            return name
    return "model"


def folder_name(folder: Path) -> str:
    """The name of the model in a folder. A snapshot in the hub's cache is named by a hash, so it takes its repo's."""
    if folder.parent.name == "snapshots":
        return short_name(folder.parent.parent.name.rpartition("--")[2])
    return source_name(folder)


def cache_home() -> Path:
    """The user's folder for caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


def hub_cache() -> Path:
    """The folder where huggingface-hub keeps models.

    This repeats that library's rule, because importing it to ask would cost the proxy tens of megabytes.
    """
    home = Path(os.environ.get("HF_HOME") or cache_home() / "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or home / "hub"
    return Path(os.path.expandvars(folder)).expanduser()
