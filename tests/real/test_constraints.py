"""What a constraint lets each family write. It needs no engine, only llguidance and the tokens of a real vocabulary."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from hostler_backends.engines.tool_template import with_tools
from hostler_backends.workers.chat import Chat
from hostler_backends.workers.markup import markup_of
from hostler_backends.workers.model import RequestError
from support import real, reciter
from support.call_families import CLOCK, EDIT, FAMILIES, TOOLS, WEATHER
from support.harness import HELLO

pytestmark = pytest.mark.engines

END = "<|im_end|>"
STRICT_TOOLS = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
CITY = {"type": "json_schema", "json_schema": {"schema": {"enum": ["Paris"]}}}
FREE_ARGUMENTS = ("gemma-4", "lfm2", "lfm2.5")


@pytest.fixture(scope="module")
def tokenizer():
    """SmolLM2's, whose tokens often reach across the edge of a marker, with every family's markers added."""
    file = Path(real.model(real.MLX), "tokenizer.json")
    from llguidance import LLTokenizer
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.add_special_tokens([marker for family in FAMILIES.values() for marker in reciter.markers_of(family)])
    return LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id(END))


@pytest.fixture(params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture
def family(name):
    return FAMILIES[name]


@pytest.fixture
def allows(family, tokenizer):
    """Says whether a request's constraint lets the model write a reply and end it."""
    from hostler_backends.workers.constraint import constraint_for

    template = reciter.template_of(family)
    model = SimpleNamespace(markup=markup_of(with_tools(template) or template), llguidance_tokenizer=tokenizer)

    def allows(reply, **fields):
        body = {"messages": HELLO, "tools": TOOLS, **fields}
        _, start = Chat(body, model.markup).finish_prompt(family.opened)
        constraint = constraint_for(model, body, start)
        for token in tokenizer.tokenize_str(reply + END, parse_special=True):
            allowed = constraint.allowed_tokens()
            if allowed is not None and not allowed[token]:
                return False
            constraint.accept(token)
        return True

    return allows


def test_a_required_call_comes_after_the_reasoning_and_nothing_else_does(family, allows):
    assert allows(family.reply("Hm.", calls=[EDIT, WEATHER, CLOCK][: family.most_calls]), tool_choice="required")
    assert allows(family.reply("Hm.", calls=[CLOCK]), tool_choice="required")
    assert not allows(family.reply("Hm.", "No."), tool_choice="required")
    assert not allows(family.reply("Hm.", calls=[("nothing", {})]), tool_choice="required")
    assert not allows(family.reply("Hm.").partition(".")[0], tool_choice="required")


def test_a_strict_tool_leaves_the_answer_free(family, allows):
    assert allows(family.reply("Hm.", "No {call}."), tools=STRICT_TOOLS)
    assert allows(family.reply("Hm.", "Look.", [WEATHER, EDIT][: family.most_calls]), tools=STRICT_TOOLS)


@pytest.mark.parametrize(
    "faulty", [("weather", {"city": "Oslo"}), ("weather", {}), ("edit-file", {**EDIT[1], "count": "many"})], ids=str
)
def test_arguments_are_held_to_their_schema_in_every_call(name, family, allows, faulty):
    calls = [WEATHER, faulty][-family.most_calls :]
    assert allows(family.reply("Hm.", calls=calls), tool_choice="required") == (name in FREE_ARGUMENTS)
    assert allows(family.reply("Hm.", "Look.", calls), tools=STRICT_TOOLS) == (name in FREE_ARGUMENTS)


def test_an_answer_is_held_to_its_schema_and_a_call_may_take_its_place(name, family, allows):
    assert allows(family.reply("Hm.", json.dumps("Paris")), tools=[], response_format=CITY)
    assert not allows(family.reply("Hm.", json.dumps("Rome")), tools=[], response_format=CITY)
    if name == "llama-3.1":
        with pytest.raises(RequestError, match="bare JSON"):
            allows("", response_format=CITY)
    else:
        assert allows(family.reply("Hm.", calls=[WEATHER]), response_format=CITY)
        assert not allows(family.reply("Hm.", "Paris"), response_format=CITY)


@pytest.mark.parametrize("name", ["gpt-oss"])
def test_a_call_that_needs_its_own_channel_cant_be_required_inside_an_answer(allows):
    with pytest.raises(RequestError, match="inside the assistant message"):
        allows("", messages=[*HELLO, {"role": "assistant", "content": "One"}], tool_choice="required")
