"""Finds the models that are already on the disk, and names them. Nothing is copied or moved.

A *build* is one GGUF file or one MLX folder: a model in one format and quantisation. walk.py finds the builds,
naming.py suggests a name for each, and grouping.py gives the names out, so that the builds of a model share one.
merging.py then joins the models that publishers only spell differently.
"""

from collections.abc import Container, Iterable
from pathlib import Path

from .grouping import Group, group_by_model
from .merging import merge_spellings
from .stores import usual_folders
from .walk import Build, RefusalOf, Skipped, Walk


def discover(
    configured: Iterable[Path], taken: Container[str] = (), refusal_of: RefusalOf = lambda info: None
) -> tuple[dict[str, Group], list[Skipped]]:
    """Searches the configured paths, and the folders where other programs keep their models.

    It returns each model's builds under the model's name, and what it passed over and why. The caller hides the models
    whose names are `taken`, so no other builds are merged into those.
    """
    walk = Walk(refusal_of)
    for path in configured:
        walk.search(path)
    for folder in usual_folders():
        walk.search(folder, optional=True)

    # A build with a problem is named too. A build of the same model that runs then inherits its names.
    groups = merge_spellings(group_by_model(walk.found), taken)
    usable = {name: group for name, group in sorted(groups.items()) if group.builds}
    unusable = [_skipped(build, build.problem) for build in walk.found if build.problem]
    return usable, walk.skipped + unusable


def _skipped(build: Build, reason: str) -> Skipped:
    names = [build.name, build.alias.removesuffix(":latest")] if build.alias else [build.name]
    return Skipped(build.manifest or build.info.path, reason, tuple(name.casefold() for name in names))


__all__ = ["Group", "Skipped", "discover"]
