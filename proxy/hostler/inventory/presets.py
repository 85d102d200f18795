"""Gives each preset the variants of its base, and so the same workers and caches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hostler_backends.discovery import Skipped

from ..catalog import Catalog, Model
from ..config import Settings, VariantSettings
from ..errors import HostlerError
from ..variants import unreadable


def with_bases(models: Mapping[str, Model], settings: Settings, skipped: Sequence[Skipped]) -> list[Model]:
    """Returns the models, with each preset complete. Its base may be any name that a client could ask for."""
    presets = {name: model for name, model in models.items() if model.base}
    complete = {name: model for name, model in models.items() if name not in presets}
    problems = {}
    # A base may itself be a preset, so this goes on for as long as a round completes one.
    while presets:
        catalog = Catalog(complete.values(), skipped)
        for name, model in presets.items():
            try:
                base = catalog.select(model.base or "")
            except HostlerError as error:
                problems[name] = f"Its `base` was not found. {error}"
            else:
                preset = model.preset.over(base.model.preset)
                complete[name] = replace(model, variants=tuple(base.variants), preset=preset)
        if not presets.keys() & complete.keys():
            break
        presets = {name: model for name, model in presets.items() if name not in complete}
    for name, model in presets.items():
        missing = unreadable(name, VariantSettings(place=settings.models[name].base_place), problems[name])
        complete[name] = replace(model, variants=(missing,))
    return [complete[name] for name in models]
