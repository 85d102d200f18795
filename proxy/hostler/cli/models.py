"""`hostler models`: lists what can be served. It reads the config and the disk, so it needs no running Hostler."""

import json
from argparse import Namespace

from hostler_backends.models.memory import size_words
from hostler_backends.protocol.abilities import Ability

from ..budget import Budget
from ..catalog import Catalog
from ..config import load_settings
from ..inventory.assembly import Assembly
from ..status import model_status
from ..variants import AnyVariant, Unservable, as_planned, unmeasured_engine
from .tables import console, short_path, table, text

_COLUMNS = ("MODEL", "FORMAT", "KIND", "WEIGHTS", "CONTEXT", "MEMORY", "FITS", "SOURCE")
_GUESS_NOTE = (
    "~ is a guess from the header: no engine has yet said whether it runs that model, or what it needs. "
    "`hostler serve` and `hostler inspect MODEL` ask."
)


def run(arguments: Namespace) -> None:
    settings = load_settings(arguments.config)
    budget = Budget.of(settings.memory)
    catalog = Assembly(settings, budget).catalog()
    if arguments.json:
        _print_json(catalog, budget)
    else:
        _show(catalog, budget)


def _print_json(catalog: Catalog, budget: Budget) -> None:
    models = [model_status(model) for model in catalog.models.values()]
    skipped = [{"path": str(file.path), "reason": file.reason} for file in catalog.skipped]
    print(json.dumps({"budget_bytes": budget.bytes, "models": models, "skipped": skipped}, indent=2))


def _show(catalog: Catalog, budget: Budget) -> None:
    out = console()
    if catalog.models:
        out.print(table(_COLUMNS, [_row(variant) for variant in catalog.variants]))
    else:
        out.print("No models were found. Get one with `hostler pull REPO`, or list their folder under `discover`.")
    out.print(f"\nThe memory budget is {budget}.")
    for variant in catalog.variants:
        if isinstance(variant, Unservable) and not variant.settings.server:
            out.print(text(f"{variant.model}: {variant.problem}"))
        else:
            for notice in variant.notices:
                out.print(text(f"Warning: {variant.model}: {notice}"))
    if any(map(unmeasured_engine, catalog.variants)):
        out.print(_GUESS_NOTE)
    if catalog.skipped:
        out.print("\nSkipped:")
    for file in catalog.skipped:
        out.print(text(f"  {short_path(file.path)} {file.reason}"))


def _row(variant: AnyVariant) -> tuple[object, ...]:
    """Makes a variant's row. What is unknown is None, which the table shows as a dash."""
    planned = as_planned(variant)
    kind = None
    weights = None
    if variant.info:
        # A model may have an image encoder that its engine doesn't use.
        takes_images = planned is not None and Ability.IMAGES in planned.adapter.abilities
        kind = f"{variant.info.task}, images" if takes_images else f"{variant.info.task}"
        weights = size_words(variant.info.weights_bytes)
    memory = None
    fits = None
    memory_bytes = planned.footprint.of(1) if planned else 0
    if memory_bytes:
        guess_mark = "~" if unmeasured_engine(variant) else ""
        memory = f"{guess_mark}{size_words(memory_bytes)}"
        fits = "no" if isinstance(variant, Unservable) and variant.too_large else "yes"
    return (
        variant.model,
        ":".join(variant.selectors),
        kind,
        weights,
        planned.context if planned else None,
        memory,
        fits,
        short_path(variant.origin),
    )
