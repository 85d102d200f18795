"""Works out which files a name, a repo or a path means, and which of them Hostler may delete."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from hostler_backends.models.removal import HubCache, Removal, cached_repos, repo_holding
from hostler_backends.models.source import Repo, Source, parse_repo

from ...budget import Budget
from ...catalog import Catalog, Selection
from ...config import Settings
from ...errors import HostlerError
from ...inventory.assembly import Assembly
from .. import CommandError
from ..temporary import sources_among
from .other_apps import how_to_delete


@dataclass(frozen=True)
class Choice:
    """What `rm` deletes, and what it leaves."""

    removals: list[Removal]
    elsewhere: list[str] = field(default_factory=list)  # A sentence about each variant that is not in the cache.


def choose(text: str, settings: Settings) -> Choice:
    """Reads the text as a downloaded repo, or else as a path, or else as a model's name."""
    repo = parse_repo(text)
    if repo and Repo(repo.id) in cached_repos():
        return Choice([_plan_repo(repo)])
    if sources_among([text]):
        return _sort_out([Path(text).absolute()])

    catalog = _without_patterns(Assembly(settings, Budget.of(settings.memory)).catalog())
    try:
        selection = catalog.select(text)
    except HostlerError as error:
        # A model that can't be served here still takes up the disk.
        if skipped := [file.path for file in catalog.skipped if text.casefold() in file.names]:
            return _sort_out(skipped)
        raise CommandError(f"{repo.id} has not been downloaded. {error}" if repo else str(error)) from None
    return _choose_variants(selection)


def path_of(source: Source) -> Path | None:
    """The file or folder of a source, unless it is a repo that has not been downloaded."""
    if not isinstance(source, Repo):
        return source
    path = source.downloaded()
    # Another build that is served in its place is not the one to delete.
    return path if path and source.names_exactly(path) else None


def _plan_repo(repo: Repo) -> Removal:
    if repo.quantization is None:
        return HubCache().plan_repo(repo)
    path = path_of(repo)
    if path is None:
        raise CommandError(
            f"{repo} has not been downloaded. `hostler rm {repo.id}` lists that repo's files, and asks before it "
            "deletes them all."
        )
    return HubCache().plan_builds(repo, [path])


def _without_patterns(catalog: Catalog) -> Catalog:
    """Leaves out the aliases with wildcards. Through one such as `*`, a typing mistake would delete a model."""
    models = []
    for model in catalog.models.values():
        aliases = tuple(alias for alias in model.aliases if "*" not in alias and "?" not in alias)
        models.append(replace(model, aliases=aliases))
    return Catalog(models, catalog.skipped)


def _choose_variants(selection: Selection) -> Choice:
    model = selection.model
    if model.base:
        raise CommandError(
            f"{model.name} is a preset, and has no files of its own. Remove it from the config, or delete its base "
            f"with: hostler rm {model.base}"
        )
    paths = []
    fileless = []
    for variant in selection.variants:
        source = variant.settings.source
        if variant.settings.server:
            fileless.append(f"{model.name} is on the server {variant.settings.server}. Delete it there.")
        elif source is None:
            fileless.append(f"{model.name} is run by a command, whose files Hostler doesn't know.")
        elif (path := path_of(source)) is None:
            fileless.append(f"{source} has not been downloaded.")
        elif selection.has_selector and variant.info is None:
            # The catalog offers an unreadable variant for any selector, and that is no reason to delete it.
            fileless.append(f"{source} can't be read, so no selector names it. Leave the selector out.")
        else:
            paths.append(path)
    choice = _sort_out(paths)
    return replace(choice, elsewhere=choice.elsewhere + fileless)


def _sort_out(paths: Iterable[Path]) -> Choice:
    """Plans to delete the builds that are in the cache, and says how to delete the others."""
    builds: defaultdict[Repo, list[Path]] = defaultdict(list)
    elsewhere = []
    for path in dict.fromkeys(paths):
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists can raise
            elsewhere.append(f"{path} doesn't exist.")
        elif repo := repo_holding(path):
            builds[repo].append(path)
        else:
            elsewhere.append(how_to_delete(path))
    if not builds:
        return Choice([], elsewhere)
    cache = HubCache()
    return Choice([cache.plan_builds(repo, builds[repo]) for repo in builds], elsewhere)
