"""The catalog as Anthropic lists it, on the paths of OpenAI's list."""

from collections.abc import Sequence

from hostler_backends.protocol.request import Json

from ...variants import Variant
from ..dialect import ViewContext
from ..openai import listing
from ..translation import timestamp


def all_models(view: ViewContext) -> Json:
    return {**listing.all_models(view, _entry), "has_more": False}


def one_model(view: ViewContext) -> Json:
    return listing.one_model(view, _entry)


def _entry(name: str, variants: Sequence[Variant]) -> Json:
    context = max((variant.context or 0 for variant in variants), default=0)
    own = {"type": "model", "display_name": name, "created_at": timestamp(listing.STARTED), "lifecycle": "active"}
    return {**listing.entry(name, variants), **own, "max_input_tokens": context or None}
