"""Fields that change the answer, and that an engine which doesn't know them would ignore without a word.

A request that sets one needs the ability that goes with it, so that it is routed to a variant that obeys it.
"""

from typing import Any

import msgspec

from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.chunks import Members

from ...errors import bad_request

_LLAMA_GRAMMARS = ("grammar", "json_schema")
_LLAMA_SAMPLERS = (
    "typical_p",
    "top_n_sigma",
    "repeat_last_n",
    "mirostat",
    "dry_multiplier",
    "dynatemp_range",
    "ignore_eos",
    "samplers",
)
_VLLM_GRAMMARS = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
_SERVICES = ("best_of", "modalities", "functions", "audio", "web_search_options", "min_tokens")
_GRAMMARS = {*_LLAMA_GRAMMARS, *_VLLM_GRAMMARS}

_ABILITIES = {
    **dict.fromkeys((*_LLAMA_SAMPLERS, *_LLAMA_GRAMMARS), Ability.LLAMA_SAMPLING),
    **dict.fromkeys((*_SERVICES, *_VLLM_GRAMMARS), Ability.SERVICES),
    "xtc_probability": Ability.XTC,
}

# These values, like an empty one or 0, change nothing. Clients often send them.
_NEUTRAL = {"typical_p": 1, "top_n_sigma": -1, "repeat_last_n": 64, "best_of": 1, "modalities": ["text"]}


def extra_needs(members: Members) -> dict[Ability, str]:
    """Returns each ability that such fields need, with one of the fields that needs it."""
    needs = {}
    for name in sorted(members.keys() & _ABILITIES.keys()):
        value = _value(members, name)
        if value and value != _NEUTRAL.get(name):
            needs[_ABILITIES[name]] = name
    return needs


def has_grammar(members: Members) -> bool:
    return any(_value(members, name) for name in members.keys() & _GRAMMARS)


def _value(members: Members, name: str) -> Any:
    try:
        return msgspec.json.decode(members[name])
    except msgspec.DecodeError as error:
        raise bad_request(f"`{name}` is not valid: {error}.", name) from None
