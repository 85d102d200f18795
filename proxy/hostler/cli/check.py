"""`hostler check`: validates the config, and prints what would be served. It starts nothing and contacts nobody."""

import os
from argparse import Namespace
from collections.abc import Iterator

from ..budget import Budget
from ..catalog import Catalog
from ..config import Settings, load_settings
from ..inventory.assembly import Assembly
from ..inventory.downloads import missing_repo
from ..variants import AnyVariant, Unservable, as_planned
from ..web.listen import check_exposure
from . import CommandError
from .tables import console, table, text

_COLUMNS = ("MODEL", "FORMAT", "ENGINE", "CONTEXT", "PARALLEL", "REPLICAS", "SOURCE")


def run(arguments: Namespace) -> None:
    settings = load_settings(arguments.config)
    check_exposure(settings)
    budget = Budget.of(settings.memory)
    catalog = Assembly(settings, budget).catalog()

    out = console()
    keys = f"needs one of {len(settings.api_keys)} key(s)" if settings.api_keys else "needs no key"
    out.print(f"Config: {settings.file or 'none'}")
    out.print(f"Listens on {settings.listen}, and {keys}. The memory budget is {budget}.\n")
    rows = [_row(model.name, variant) for model in catalog.models.values() for variant in model.variants]
    if rows:
        out.print(table(_COLUMNS, rows))
    else:
        out.print("No models are configured, and none were found on the disk.")
    for line in (*_other_names(settings, catalog), *_warnings(settings, catalog)):
        out.print(text(line))

    errors = list(_errors(settings, catalog))
    if errors:
        raise CommandError("\n".join(errors))


def _row(model_name: str, variant: AnyVariant) -> tuple[object, ...]:
    planned = as_planned(variant)
    source = variant.origin
    if repo := missing_repo(variant):
        source += " (will be downloaded)" if repo == variant.settings.source else f" ({repo} will be downloaded)"
    return (
        model_name,
        ":".join(variant.selectors),
        variant.adapter_name or None,
        planned.context if planned else None,
        planned.concurrency if planned else None,
        None if variant.settings.server else variant.settings.replicas,
        source,
    )


def _other_names(settings: Settings, catalog: Catalog) -> Iterator[str]:
    """Yields a line for what is served but is not in the table: aliases, and the models of attached servers."""
    for model in catalog.models.values():
        if model.aliases:
            yield f"{model.name} also answers to {', '.join(model.aliases)}."
    for name, server in settings.servers.items():
        yield f"The models of the server {name} ({server.url}) are served while it is up."


def _warnings(settings: Settings, catalog: Catalog) -> Iterator[str]:
    """Yields the notices, and the problems of discovery. Neither fails the check."""
    for folder in settings.discover or ():
        if not os.path.exists(folder):  # noqa: PTH110 - Path.exists can raise
            yield f"Warning: {folder} is missing. Mount it, or remove it from `discover`."
    for variant in catalog.variants:
        for notice in variant.notices:
            yield f"Warning: {variant.label}: {notice}"
    for variant in catalog.unservable:
        discovered = not variant.settings.place and not variant.settings.server
        if discovered:
            yield f"Warning: {variant.label} can't be served: {variant.problem}"


def _errors(settings: Settings, catalog: Catalog) -> Iterator[str]:
    """Yields the problems of the models that the config names, which fail the check.

    A server that has not been contacted is no error, and neither is a repo that is still to be downloaded.
    """
    for name in settings.models:
        for variant in catalog.models[name].variants:
            if isinstance(variant, Unservable) and not variant.settings.server and not missing_repo(variant):
                yield f"{variant.settings.place}: {variant.problem}"
