"""Finds what Hostler needs in the folders that macOS keeps from a launchd job.

macOS lets a program into some folders only by the user's grant. A command in a terminal has the terminal's grants, and
a launchd job has only those of its own program. So a folder that can be read at installation may be closed to the
service, and trying to read it shows nothing. The folders are known by their paths instead.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from hostler_backends.discovery.stores import usual_folders
from hostler_backends.models.source import Repo, cache_home

from ..catalog import Catalog
from ..config import Settings
from ..config.variables import variables_file
from ..variants import AnyVariant, environment

_PROTECTED_IN_HOME = (
    "Desktop",
    "Documents",
    "Downloads",
    "Library/Mobile Documents",  # iCloud Drive
    "Library/CloudStorage",  # Dropbox, Google Drive and OneDrive
    "Library/Containers",  # the data of sandboxed apps
    "Library/Group Containers",
)
_VOLUMES = Path("/Volumes")  # External and network disks are mounted in it.
_DATA_VOLUME = Path("/System/Volumes/Data")  # Paths such as /Users have a second name under it, which is no link.
_MAX_NAMES_SHOWN = 4


def privacy_warnings(settings: Settings, catalog: Catalog, home: Path) -> list[str]:
    """Returns a warning for each protected folder that holds something that the service needs."""
    needs_by_folder: dict[Path, list[str]] = {}
    for name, path in _needs(settings, catalog, home):
        for folder in protected_folders(path, home):
            names = needs_by_folder.setdefault(folder, [])
            if name not in names:
                names.append(name)
    return [_warning(folder, names) for folder, names in needs_by_folder.items()]


def protected_folders(path: Path, home: Path) -> Iterator[Path]:
    """Yields the protected folders that opening a path enters, whether it ends in one or follows a link in one."""
    real_home = _real(home)
    for place in _places(path.absolute(), followed=set()):
        if _is_within(place.parent, _VOLUMES):
            yield Path(*place.parts[: len(_VOLUMES.parts) + 1])
        for name in _PROTECTED_IN_HOME:
            if _is_within(place, real_home / name):
                yield home / name


def _warning(folder: Path, names: list[str]) -> str:
    needs = ", ".join(names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        needs += f" and {len(names) - _MAX_NAMES_SHOWN} more"
    return (
        f"macOS keeps a launchd job out of {folder} unless it has a grant, and the service needs it for {needs}. "
        f"Move those files elsewhere, or add {_real(Path(sys.executable))} to Full Disk Access in System Settings > "
        "Privacy & Security. Then run `hostler service install`."
    )


def _needs(settings: Settings, catalog: Catalog, home: Path) -> Iterator[tuple[str, Path]]:
    """Yields each path that the service opens, after the name that a warning gives it."""
    yield "Python", Path(sys.executable)
    yield "Hostler's code", Path(__file__)
    yield "its private variables", variables_file(home)
    if settings.file:
        yield "the config", settings.file
    if settings.saved_caches:
        yield "saved caches", cache_home() / "hostler"
    if program := shutil.which("llama-server"):
        yield "llama-server", Path(program)
    if settings.discover is not None:
        for folder in (*settings.discover, *filter(os.path.lexists, usual_folders())):
            yield f"the models in {folder}", folder
    for model in catalog.models.values():
        for variant in model.variants:
            for path in (*_model_files(variant), *_program_files(variant)):
                yield f"the model {model.name}", path


def _model_files(variant: AnyVariant) -> Iterator[Path]:
    """Yields a variant's source and its files, any of which may be a link to another folder."""
    if source := variant.settings.source:
        yield source.folder if isinstance(source, Repo) else source
    if info := variant.info:
        yield info.path
        yield from info.path.glob("*")  # A GGUF file has nothing in it.
        if info.projector:
            yield info.projector


def _program_files(variant: AnyVariant) -> Iterator[Path]:
    """Yields the program that runs a variant, which its own PATH may choose, and the files that its arguments name."""
    settings = variant.settings
    if settings.server:
        return
    words = settings.command or (variant.adapter_name,)
    if program := shutil.which(words[0], path=environment(settings).get("PATH")):
        yield Path(program)
    for word in (*words[1:], *settings.args):
        value = word.partition("=")[2] if word.startswith("-") else word
        # A word that names no file is not shown, because it may be a key.
        if value.startswith("/") and os.path.lexists(value):
            yield Path(value)


def _places(path: Path, followed: set[Path]) -> Iterator[Path]:
    """Yields the folder of each link on the way to an absolute path, and then where the path really is."""
    for step in (*reversed(path.parents), path):
        if not os.path.islink(step):  # noqa: PTH114 - Path.is_symlink can raise
            continue
        folder = _real(step.parent)
        link = folder / step.name
        if link not in followed:
            followed.add(link)
            yield folder
            yield from _places(folder / step.readlink(), followed)
    yield _real(path)


def _real(path: Path) -> Path:
    """Returns a path without links, under its usual name. Unlike `Path.resolve`, it doesn't raise for a loop."""
    real = Path(os.path.realpath(path))
    if real.is_relative_to(_DATA_VOLUME):
        return "/" / real.relative_to(_DATA_VOLUME)
    return real


def _is_within(path: Path, folder: Path) -> bool:
    """Says whether a path is a folder or lies in it. Case is ignored, as a Mac's disk ignores it."""
    return Path(str(path).casefold()).is_relative_to(str(folder).casefold())
