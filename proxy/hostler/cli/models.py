"""`hostler models`"""

import json
from argparse import Namespace

from hostler_backends.models.memory import size_words

from ..budget import Budget
from ..config import load_settings
from ..inventory.assembly import Assembly
from ..status import model_status
from ..variants import Variant
from .tables import console, short_path, table, text


def run(arguments: Namespace) -> None:
    """Reads the config and the disk, so it needs no running Hostler."""
    settings = load_settings(arguments.config)
    budget = Budget.of(settings.memory)
    catalog = Assembly(settings, budget).catalog()
    if arguments.json:
        models = [model_status(model) for model in catalog.models.values()]
        skipped = [{"path": str(each.path), "reason": each.reason} for each in catalog.skipped]
        print(json.dumps({"budget_bytes": budget.bytes, "models": models, "skipped": skipped}, indent=2))
        return
    out = console()
    columns = ("MODEL", "FORMAT", "KIND", "WEIGHTS", "CONTEXT", "MEMORY", "FITS", "SOURCE")
    none = "No models were found. Get one with `hostler pull REPO`, or list their folder under `discover`."
    out.print(table(columns, map(_row, catalog.variants)) if catalog.models else none)
    out.print(f"\nThe memory budget is {budget}.")
    for variant in catalog.variants:
        if variant.problem and not variant.server:
            out.print(text(f"{variant.model}: {variant.problem}"))
    if catalog.skipped:
        out.print("\nSkipped:")
    for each in catalog.skipped:
        out.print(text(f"  {short_path(each.path)} {each.reason}"))


def _row(variant: Variant) -> tuple[object, ...]:
    info, memory = variant.info, variant.footprint.of(1)
    return (
        variant.model,
        ":".join(variant.pins),
        info and f"{info.task}{', images' if info.vision else ''}",
        info and size_words(info.weights_bytes),
        variant.context,
        size_words(memory) if memory else None,
        ("no" if variant.too_large else "yes") if memory else None,
        short_path(variant.origin),
    )
