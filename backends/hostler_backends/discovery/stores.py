"""Where other programs keep their models."""

import os
from contextlib import suppress
from pathlib import Path

from ..models.info import ModelError
from ..models.json_file import read_json
from ..models.source import cache_home, hub_cache


def usual_folders() -> list[Path]:
    """The folders that Hugging Face, LM Studio, llama.cpp and Ollama may use. Most of them won't exist."""
    return [hub_cache(), *_lm_studio_folders(), *_llama_cpp_folders(), *_ollama_folders()]


def _lm_studio_folders() -> list[Path]:
    """LM Studio's folders. A pointer file can move its home, and its settings can move its downloads."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        moved_home = (Path.home() / ".lmstudio-home-pointer").read_text().strip()
        homes.append(Path(moved_home))

    folders = [home / "models" for home in homes]
    for home in homes:
        with suppress(ModelError):
            downloads = read_json(home / "settings.json").get("downloadsFolder")
            if isinstance(downloads, str) and downloads:
                folders.append(Path(downloads))
    return folders


def _llama_cpp_folders() -> list[Path]:
    if folder := _folder_in_variable("LLAMA_CACHE"):
        return [folder]
    return [cache_home() / "llama.cpp", Path.home() / "Library/Caches/llama.cpp"]


def _ollama_folders() -> list[Path]:
    if folder := _folder_in_variable("OLLAMA_MODELS"):
        return [folder]
    return [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]


def _folder_in_variable(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value).expanduser().absolute() if value else None
