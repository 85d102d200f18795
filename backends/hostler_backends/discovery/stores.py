"""Where other programs keep their models."""

import os
from contextlib import suppress
from pathlib import Path

from ..models.info import ModelError
from ..models.json_file import read_json
from ..models.source import cache_home, hub_cache


def usual_folders() -> list[Path]:
    return [hub_cache(), *_lm_studio(), *_llama_cpp(), *_ollama()]


def _lm_studio() -> list[Path]:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        homes.append(Path((Path.home() / ".lmstudio-home-pointer").read_text().strip()))
    folders = [home / "models" for home in homes]
    for home in homes:
        with suppress(ModelError):
            if isinstance(moved := read_json(home / "settings.json").get("downloadsFolder"), str) and moved:
                folders.append(Path(moved))
    return folders


def _llama_cpp() -> list[Path]:
    return _named("LLAMA_CACHE") or [cache_home() / "llama.cpp", Path.home() / "Library/Caches/llama.cpp"]


def _ollama() -> list[Path]:
    return _named("OLLAMA_MODELS") or [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]


def _named(variable: str) -> list[Path]:
    return [Path(os.environ[variable]).expanduser().absolute()] if os.environ.get(variable) else []
