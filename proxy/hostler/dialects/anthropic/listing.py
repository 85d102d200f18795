"""The catalog as Anthropic lists it, on the paths of OpenAI's list."""

from collections.abc import Sequence

from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.request import Json

from ...variants import Variant
from ..capabilities import capabilities_of, context_of
from ..dialect import ViewContext
from ..openai import listing
from ..translation import timestamp


def all_models(view: ViewContext) -> Json:
    return {**listing.all_models(view, _entry), "has_more": False}


def one_model(view: ViewContext) -> Json:
    return listing.one_model(view, _entry)


def _entry(name: str, variants: Sequence[Variant]) -> Json:
    return {
        **listing.entry(name, variants),
        "type": "model",
        "display_name": name,
        "created_at": timestamp(listing.STARTED),
        "lifecycle": "active",
        "max_input_tokens": context_of(variants),
        "capabilities": _capabilities(variants),
    }


def _capabilities(variants: Sequence[Variant]) -> Json:
    """Returns an object in the place of OpenAI's list. Anthropic's SDKs expect it to have every one of these keys."""
    words = capabilities_of(variants)
    thinks = "thinking" in words
    follows_schemas = any(Ability.JSON in variant.adapter.abilities for variant in variants)
    no = {"supported": False}
    thinking = {"supported": thinks}
    kinds = {"adaptive": thinking, "enabled": thinking, "between_tools": no, "disabled": {"supported": True}}
    return {
        "image_input": {"supported": "vision" in words},
        "structured_outputs": {"supported": follows_schemas},
        "thinking": {**thinking, "types": kinds},
        "effort": {**no, "low": no, "medium": no, "high": no, "max": no},
        "server_tools": {**no, "code_execution": no, "web_search": no},
        **dict.fromkeys(("async_tools", "batch", "citations", "code_execution", "context_management", "pdf_input"), no),
    }
