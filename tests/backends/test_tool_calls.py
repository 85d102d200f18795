"""Our workers' reading of a reply: its reasoning, its answer and its tool calls, in each family's format."""

import json
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostler_backends.call_formats import CallFormat, call_format_of
from hostler_backends.engines import ENGINES
from hostler_backends.engines.tool_template import with_tools
from hostler_backends.models import describe
from hostler_backends.protocol.abilities import Ability
from hostler_backends.workers.arguments import typed_value, types_of
from hostler_backends.workers.chat import Chat
from hostler_backends.workers.markup import markup_of
from hostler_backends.workers.model import ChoiceRequest, Step
from hostler_backends.workers.reply import Reply
from support import files
from support.call_families import CLOCK, EDIT, FAMILIES, TOOLS, WEATHER
from support.harness import HELLO

# What these families' templates mention, beside their tokens.
SIGNS = {
    "qwen3.5": "<function= <parameter=",
    "qwen3": '"arguments"',
    "nemotron-3": "<function= <parameter=",
    "nemotron-2": "<TOOLCALL> </think>",
    "gemma-3": with_tools("{{ messages }}"),
    "gpt-oss": "functions.",
    "llama-3.1": '{"name": function name, "parameters":',
}
THOUGHT = "Hm, so."


def markup(name):
    family = FAMILIES[name]
    template = f"{family.special} {family.ordinary} {SIGNS.get(name, '')}"
    if name == "mistral-nemo":
        template = template.replace("[ARGS]", "")
    return markup_of(template)


def choices(name, pieces, finish="stop", **fields):
    """The reply to a chat with tools, and the entries of `choices` that it sent."""
    body = {"messages": HELLO, "tools": TOOLS, **fields}
    _, start = Chat(body, markup(name)).finish_prompt(FAMILIES[name].opened)
    reply = Reply(SimpleNamespace(markup=markup(name)), ChoiceRequest(body, bool), start)
    sent = []
    for step in (*(Step(0, piece) for piece in pieces), Step(0, "", finish)):
        if not reply.finish_reason:
            sent.append(reply.feed(step))
    return reply, [choice["delta"] for choice in sent if choice]


def read(name, pieces, **options):
    """The reasoning, the answer, the calls and the finish reason. A string is fed one character at a time."""
    reply, deltas = choices(name, pieces, **options)
    calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    return (
        "".join(delta.get("reasoning_content", "") for delta in deltas).rstrip(),
        "".join(delta.get("content", "") for delta in deltas),
        [(call["name"], json.loads(call["arguments"])) for call in calls],
        reply.finish_reason,
    )


def cut(text, places):
    return [text[start:end] for start, end in pairwise([0, *sorted(places), len(text)])]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("text", ["", "Let me look."])
@pytest.mark.parametrize("calls", [[], [CLOCK], [EDIT, WEATHER]], ids=len)
def test_a_reply_is_read_whole_and_by_the_character(name, text, calls):
    family = FAMILIES[name]
    calls = calls[: family.most_calls]
    reply = family.reply(THOUGHT, text, calls)
    expected = (THOUGHT if family.reasoning else "", text, calls, "tool_calls" if calls else "stop")
    assert read(name, [reply]) == read(name, reply) == expected


STRINGS = st.text("ab \n\t\"'\\{}[]():,=<>/é😀") | st.sampled_from(["null", "True", "12", "[1]"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | STRINGS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(["a", "b-c", "d e"]), values),
    max_leaves=6,
)


@given(st.sampled_from(list(FAMILIES)), STRINGS, VALUES, st.lists(st.integers(0, 300), max_size=8))
@settings(max_examples=300)
def test_any_arguments_arrive_as_they_were_written(name, code, value, places):
    call = ("edit-file", {"code": code, "options": {"value": value}})
    assert read(name, cut(FAMILIES[name].reply(calls=[call]), places))[2] == [call]


@given(st.sampled_from(list(FAMILIES)), st.sampled_from(["stop", "length"]), st.data())
@settings(max_examples=300)
def test_any_text_is_read_the_same_however_it_is_cut(name, finish, data):
    call = FAMILIES[name].calls([WEATHER])
    words = [*markup(name).markers, call, call[: len(call) // 2], "a", " ", "\n", "}"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=8)))
    places = data.draw(st.lists(st.integers(0, len(text)), max_size=8))
    assert read(name, [text], finish=finish) == read(name, cut(text, places), finish=finish)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_argument_may_mention_the_markers(name):
    syntax = markup(name).calls
    call = ("edit-file", {"code": f"{syntax.start} </parameter>, </arg_value>, {syntax.end}, </think> }} ]."})
    assert read(name, FAMILIES[name].reply(calls=[call]))[1:3] == ("", [call])


@pytest.mark.parametrize("name", FAMILIES)
def test_half_a_call_is_never_given_as_whole(name):
    reply = FAMILIES[name].reply(text="Look.", calls=[WEATHER])
    half = reply[: reply.index("Rome") + 2]
    assert read(name, half, finish="length")[1:] == ("Look.", [], "length")
    assert read(name, reply, stop=["ome"])[1:] == ("Look.", [], "length")
    _, text, calls, finish = read(name, half)
    if name != "gpt-oss":
        assert text.endswith(half[half.index("Look.") :])
    assert (text[-2:], calls, finish) == ("Ro", [], "stop")


@pytest.mark.parametrize("name", FAMILIES)
def test_without_tools_a_call_is_text(name):
    _, text, calls, finish = read(name, FAMILIES[name].reply(calls=[WEATHER]), tool_choice="none")
    assert ("Rome" in text, calls, finish) == (True, [], "stop")


@pytest.mark.parametrize(
    ("name", "reply", "calls"),
    [
        ("gpt-oss", ' to=functions.weather<|channel|>commentary json<|message|>{"city":"Rome"}', [WEATHER]),
        ("gpt-oss", "<|channel|>analysis to=functions.clock<|message|>{}<|call|><|message|>Noon", [CLOCK]),
        ("gemma-4", "<|tool_call>call:a.b{ 'x': None, y z: [1, 2]}<tool_call|>", [("a.b", {"x": None, "y z": [1, 2]})]),
        ("gemma-4", "<|tool_call>call:clock{}<tool_call|><|tool_response>Noon", [CLOCK]),
        ("gemma-4", "<channel|><|tool_call>call:clock{}<tool_call|>", [CLOCK]),
        ("lfm2", "<|tool_call_start|>[a(x='it\\'s \"\\d\"\n', y=True)]", [("a", {"x": 'it\'s "\\d"\n', "y": True})]),
        ("llama-3.1", '<|python_tag|>{\n "type": "function", "name": "clock", "parameters": {}}<|eom_id|>', [CLOCK]),
        ("llama-3.1", '{"name": "clock", "parameters": {}}; {"name": "clock", "arguments": {}}', [CLOCK, CLOCK]),
        ("qwen3.5", "<tool_call><function=clock></function>", [CLOCK]),
        ("gemma-3", '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Rome\\"}"}</tool_call>', [WEATHER]),
    ],
)
def test_other_spellings_of_a_call(name, reply, calls):
    assert read(name, reply)[1:] == ("", calls, "tool_calls")


@pytest.mark.parametrize(
    "inside",
    ["", "[]", '{"name": 1}', '{"name": "a", "arguments": [1]}', '{"name": "a", "arguments": {"b": NaN}}', "[" * 5000],
    ids=lambda inside: inside[:40],
)
def test_what_is_no_call_is_text_and_hides_no_later_call(inside):
    faulty = f"<tool_call>{inside}</tool_call>"
    assert read("gemma-3", [faulty, FAMILIES["gemma-3"].calls([CLOCK])])[1:3] == (faulty, [CLOCK])


def test_llamas_json_that_names_no_tool_is_an_answer_that_streams():
    pieces = ['{"name": ', '"Ann"', ', "age"', ": {}}"]
    _, deltas = choices("llama-3.1", pieces)
    assert [delta["content"] for delta in deltas] == ['{"name": "Ann"', ', "age"', ": {}}"]


def test_an_answer_may_mention_the_marker_of_reasoning():
    assert read("qwen3.5", "Hm</think>Write <think> first.")[:2] == ("Hm", "Write <think> first.")


def test_a_models_own_call_id_is_kept_unless_it_is_repeated():
    _, deltas = choices("mistral-small", "[TOOL_CALLS]clock[CALL_ID]abcdefghi[ARGS]{}" * 2)
    first, second = (delta["tool_calls"][0] for delta in deltas)
    assert (first["id"], first["index"], second["index"]) == ("abcdefghi", 0, 1)
    assert second["id"] != first["id"]


DEFINITIONS = {"$defs": {"Level": {"enum": [1, 2]}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "string"}]}}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "integer"}, "9007199254740993", 9007199254740993),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a']", ["a"]),
        ({"type": "array"}, "{1}", "{1}"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "null", None),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"$ref": "#/$defs/Level"}, "1", 1),
        ({"$ref": "#/$defs/Loop"}, "1", "1"),
        ({"const": "1"}, "1", "1"),
        (None, '{"a": 1}', {"a": 1}),
        (True, '"a"', '"a"'),
    ],
)
def test_bare_text_gets_its_type_from_the_schema(schema, text, value):
    typed = typed_value(text, types_of(schema, DEFINITIONS))
    assert (typed, type(typed)) == (value, type(value))


def test_a_taught_template_asks_for_json_whatever_else_it_mentions():
    assert call_format_of(with_tools("{{ messages }}[TOOL_CALLS]")) is CallFormat.JSON


@pytest.mark.parametrize(
    ("name", "begun", "prompt"),
    [
        ("gpt-oss", {"reasoning_content": "Hm"}, "<|channel|>analysis<|message|>Hm"),
        ("gpt-oss", {"content": "One"}, "<|channel|>final<|message|>One"),
        ("gpt-oss", {"reasoning_content": "Hm", "content": "One"}, FAMILIES["gpt-oss"].reply("Hm", "One")),
        ("gemma-4", {"reasoning_content": "Hm", "content": "One"}, FAMILIES["gemma-4"].reply("Hm", "One")),
        ("ministral", {"reasoning_content": "Hm", "content": "One"}, "[THINK]Hm[/THINK]One"),
    ],
)
def test_a_begun_reply_is_written_as_the_model_wrote_it(name, begun, prompt):
    assert Chat({"messages": [*HELLO, {"role": "assistant", **begun}]}, markup(name)).finish_prompt("")[0] == prompt


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("gpt-oss", "", {"content": "", "thinking": "Hm"}),
        ("gpt-oss", "Look.", {"content": "", "thinking": "Hm\n\nLook."}),
        ("lfm2.5", "Look.", {"content": "Look.", "thinking": "Hm"}),
        ("ministral", "Look.", {"content": "[THINK]Hm[/THINK]Look."}),
    ],
)
def test_the_reasoning_before_an_earlier_call_goes_where_the_template_reads_it(name, content, expected):
    call = {"function": {"name": "clock", "arguments": "{}"}}
    earlier = {"role": "assistant", "content": content, "reasoning_content": "Hm", "tool_calls": [call]}
    assert Chat({"messages": [*HELLO, earlier]}, markup(name)).messages[1].items() >= expected.items()


@pytest.mark.parametrize(
    ("template", "args", "engines"),
    [
        ("{{ tools }}[TOOL_CALLS]", (), ["mlx-lm", "llama-cpp-python"]),
        ("{{ messages }}", (), ["mlx-lm", "llama-cpp-python"]),
        ("{{ tools }}<minimax:tool_call>", (), ["mlx-lm"]),
        ("{{ tools }}<unknown>", (), []),
        ("{{ tools }}[TOOL_CALLS]", ("--chat-template", "{{ tools }}<unknown>"), []),
        ("", (), []),
    ],
)
def test_a_variant_offers_tools_only_if_its_worker_can_read_the_calls(tmp_path, template, args, engines):
    info = replace(describe(files.mlx(tmp_path)), template=template)
    for engine in ("mlx-lm", "llama-cpp-python"):
        adapter = ENGINES[engine](model="m", info=info, context=256, parallel=1, args=args)
        assert (Ability.TOOLS in adapter.abilities) == (engine in engines)
