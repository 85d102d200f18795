"""Finds the models that are already on the disk, where they lie."""

from collections.abc import Iterable
from pathlib import Path

from .grouping import Group, group
from .stores import usual_folders
from .walk import Skipped, Walk


def discover(further: Iterable[Path]) -> tuple[dict[str, Group], list[Skipped]]:
    walk = Walk()
    for folder in further:
        walk.search(folder)
    for folder in usual_folders():
        walk.search(folder, optional=True)
    return group(walk.found), walk.skipped


__all__ = ["Group", "Skipped", "discover"]
