"""Bounds llama-server's own request fields. Some builds allocate by their values, or abort on one out of range."""

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Raw

from ..protocol.request import Json
from .adapter import UnsupportedRequest
from .llama_server_grammars import UnsafeGrammar, check_grammar
from .llama_server_schemas import reply_schema

_Word = Annotated[str, Meta(max_length=256)]
_Words = Annotated[list[_Word], Meta(max_length=256)]


class ServerFacts(NamedTuple):
    """What the bounds depend on. The defaults are for an attached server, of which nothing is known."""

    context: int = 2**17
    vocabulary: int = 2**20
    is_old_build: bool = False


class _Trigger(msgspec.Struct):
    value: _Word = ""


# These look at so many of the latest tokens, and -1 means all of them. More than the context changes nothing.
_WINDOWS = ("repeat_last_n", "dry_penalty_last_n")
_TYPES: dict[str, Any] = {
    **dict.fromkeys(_WINDOWS, Annotated[float, Meta(ge=-1)]),
    "mirostat": Annotated[float, Meta(ge=0, le=2)] | bool,
    "n_probs": Annotated[float, Meta(ge=0, le=1000)],
    "n_cmpl": Annotated[int, Meta(ge=1, le=1)],  # It would get past the limit on `n`.
    "samplers": Annotated[str, Meta(max_length=32)] | Annotated[list[_Word], Meta(max_length=32)],
    "dry_sequence_breakers": _Words,
    "preserved_tokens": _Words,
    "grammar_triggers": Annotated[list[_Trigger], Meta(max_length=256)],
    "reasoning_budget_start_tag": _Word,
    "reasoning_budget_end_tag": _Word,
    "reasoning_budget_end_tags": _Words,
    "reasoning_budget_message": Annotated[str, Meta(max_length=2**14)],
    "grammar": str,
    "json_schema": Json,
}


def bound_fields(body: Json, server: ServerFacts) -> None:
    """Lowers the values that mean the same when lowered, and raises for any other that is out of bounds."""
    for name in body.keys() & _TYPES.keys():
        if not isinstance(body[name], Raw):
            # Hostler wrote this one itself.
            continue
        try:
            value = msgspec.json.decode(body[name], type=_TYPES[name] | None)
            if name == "grammar" and value:
                check_grammar(value, server.vocabulary, server.is_old_build)
        except msgspec.DecodeError as error:
            raise UnsupportedRequest(f"can't take this `{name}`: {error}.") from None
        except UnsafeGrammar as reason:
            raise UnsupportedRequest(f"can't follow this `grammar`: it {reason}. Simplify it.") from None
        if name in _WINDOWS and value is not None:
            body[name] = server.context if value < 0 else int(min(value, server.context))
        elif name == "json_schema" and value:
            body[name] = reply_schema(value, server.is_old_build)


def check_tokens(tokens: Raw, server: ServerFacts) -> None:
    """Raises for an id that is not in the vocabulary, which the server would answer with a 500 and a C++ error."""
    if max(msgspec.json.decode(tokens, type=list[int]), default=0) >= server.vocabulary:
        raise UnsupportedRequest(f"takes token ids from 0 to {server.vocabulary - 1} in `tokens`.")
