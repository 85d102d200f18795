"""Where other programs keep their models."""

import os
from contextlib import closing, suppress
from pathlib import Path

from ..models.info import ModelError
from ..models.json_file import read_json
from ..models.source import cache_home, hub_cache

_LOCK_SECONDS = 0.5  # How long to wait while Ollama's app writes its settings.


def usual_folders() -> list[Path]:
    """The folders that Hugging Face, LM Studio, llama.cpp and Ollama may use. Most of them won't exist."""
    return [hub_cache(), *lm_studio_folders(), *llama_cpp_folders(), *_ollama_folders()]


def lm_studio_folders() -> list[Path]:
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


def llama_cpp_folders() -> list[Path]:
    if folder := _folder_in_variable("LLAMA_CACHE"):
        return [folder]
    return [cache_home() / "llama.cpp", Path.home() / "Library/Caches/llama.cpp"]


def _ollama_folders() -> list[Path]:
    folders = [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]
    if folder := _folder_in_variable("OLLAMA_MODELS"):
        folders = [folder]
    return folders + _ollama_app_folders()


def _ollama_app_folders() -> list[Path]:
    """The folder that was chosen in the settings of Ollama's app for macOS, if any."""
    database = Path.home() / "Library/Application Support/Ollama/db.sqlite"
    if not os.path.isfile(database):  # noqa: PTH113 - Path.is_file can raise
        return []
    import sqlite3

    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True, timeout=_LOCK_SECONDS)) as connection:
            rows = connection.execute("SELECT models FROM settings").fetchall()
    except sqlite3.Error:
        return []
    return [Path(folder) for (folder,) in rows if isinstance(folder, str) and folder]


def _folder_in_variable(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value).expanduser().absolute() if value else None
