"""Finds the models that are already on the disk, and names them. Nothing is copied or moved.

A *build* is one GGUF file or one MLX folder: a model in one format and quantisation. walk.py finds the builds,
naming.py suggests a name for each, and grouping.py decides which of them are the same model.
"""

from collections.abc import Iterable
from pathlib import Path

from .grouping import Group, group_by_model
from .stores import usual_folders
from .walk import Skipped, Walk


def discover(configured: Iterable[Path]) -> tuple[dict[str, Group], list[Skipped]]:
    """Searches the configured paths, and the folders where other programs keep their models.

    It returns each model's builds under the model's name, and what it passed over and why.
    """
    walk = Walk()
    for path in configured:
        walk.search(path)
    for folder in usual_folders():
        walk.search(folder, optional=True)
    return group_by_model(walk.found), walk.skipped


__all__ = ["Group", "Skipped", "discover"]
