"""The catalog as OpenAI lists it."""

import time
from collections.abc import Callable, Sequence

from hostler_backends.protocol.request import Json

from ...variants import Variant
from ..capabilities import capabilities_of, context_of
from ..dialect import ViewContext
from .codex import codex_models

STARTED = int(time.time())  # Every model's `created`, which clients require and Hostler doesn't know.

Entry = Callable[[str, Sequence[Variant]], Json]
"""Describes a model, from its name and the variants of it that can be served."""


def entry(name: str, variants: Sequence[Variant]) -> Json:
    formats = list(dict.fromkeys(variant.format for variant in variants))
    return {
        "id": name,
        "object": "model",
        "created": STARTED,
        "owned_by": "hostler",
        "formats": formats,
        "context_length": context_of(variants),
        "capabilities": capabilities_of(variants),
    }


def all_models(view: ViewContext, entry: Entry = entry) -> Json:
    models = [model for model in view.catalog.models.values() if model.is_listed]
    listing: Json = {"object": "list", "data": [entry(model.name, model.servable) for model in models]}
    if view.is_for_codex:
        listing["models"] = codex_models({model.name: model.servable for model in models})
    # Another Hostler must know what it is talking to even while the list is empty.
    return listing | {"owned_by": "hostler"} if view.is_for_hostler else listing


def one_model(view: ViewContext, entry: Entry = entry) -> Json:
    selection = view.catalog.select(view.name)
    keys = [variant.key for variant in selection.variants]
    described = {**entry(view.name, selection.servable), "root": selection.model.name, "variants": keys}
    if view.is_for_codex:
        # Codex can be given this route as its list, and then knows a model by an alias or with a selector too.
        described["models"] = codex_models({view.name: selection.servable})
    return described
