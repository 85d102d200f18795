"""The catalog as OpenAI lists it."""

import time
from collections.abc import Callable, Sequence

from hostler_backends.protocol.request import Json

from ...variants import Variant
from ..dialect import ViewContext

STARTED = int(time.time())

Entry = Callable[[str, Sequence[Variant]], Json]


def entry(name: str, variants: Sequence[Variant]) -> Json:
    formats = list(dict.fromkeys(variant.format for variant in variants if not variant.problem))
    return {"id": name, "object": "model", "created": STARTED, "owned_by": "hostler", "formats": formats}


def all_models(view: ViewContext, entry: Entry = entry) -> Json:
    return {"object": "list", "data": [entry(m.name, m.variants) for m in view.catalog.models.values() if m.offered]}


def one_model(view: ViewContext, entry: Entry = entry) -> Json:
    choice = view.catalog.choose(view.name)
    keys = [variant.key for variant in choice.variants]
    return {**entry(view.name, choice.variants), "root": choice.model.name, "variants": keys}
