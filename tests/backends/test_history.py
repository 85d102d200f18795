"""The history normaliser gives templates what they accept, and keeps the start of the prompt as it was."""

import copy
import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_backends.protocol.history import TemplateRules, normalize_history

ANY = TemplateRules()
BLIND = TemplateRules(sees_images=False)
ALTERNATING = TemplateRules(roles_must_alternate=True)
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(arguments="{}"):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return said("assistant", None, tool_calls=[call])


def result(content):
    return said("tool", content, tool_call_id="c")


@pytest.mark.parametrize(
    ("history", "normal"),
    [
        ([said("developer", "a"), said("system", "b")], [said("system", "a\n\nb")]),
        ([said("user", "a"), said("system", "b"), said("user", "c")], [said("user", "a\n\nb\n\nc")]),
        ([said("assistant", "a"), said("system", "b")], [said("assistant", "a"), said("user", "b")]),
        (
            [said("assistant", "a"), said("system", "b"), said("user", "c")],
            [said("assistant", "a"), said("user", "b\n\nc")],
        ),
        ([calling(), said("system", "a"), result("b")], [calling(), result("a\n\nb")]),
        ([calling(), result("a"), said("system", "b")], [calling(), result("a\n\nb")]),
    ],
)
def test_a_later_system_message_becomes_part_of_its_neighbours(history, normal):
    assert normalize_history(history, ANY) == normal


def test_nulls_go_and_reasoning_gets_one_name():
    given = said("assistant", "a", name=None, tool_calls=None, reasoning="b", cache_control=1)
    assert normalize_history([given], ANY) == [said("assistant", "a", reasoning_content="b", cache_control=1)]


@pytest.mark.parametrize(
    ("arguments", "mended"),
    [('{"a": 1}', {"a": 1}), ('{"path": "a', {"input": '{"path": "a'}), (" ", {}), (None, {}), ([1], {"input": [1]})],
)
def test_an_earlier_calls_arguments_become_an_object(arguments, mended):
    (message,) = normalize_history([calling(arguments)], ANY)
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == mended


def test_an_empty_last_reply_is_dropped_and_a_begun_one_is_not():
    question = said("user", "a")
    assert normalize_history([question, said("assistant", "")], ANY) == [question]
    assert len(normalize_history([question, said("assistant", "", reasoning_content="b")], ANY)) == 2


def test_a_tools_image_follows_the_results_or_is_only_mentioned():
    history = [calling(), result([IMAGE]), result("b")]
    assert normalize_history(history, ANY)[1:] == [
        result("[An image, shown below.]"),
        result("b"),
        said("user", [IMAGE]),
    ]
    assert normalize_history([*history, said("user", "c")], ANY)[-1] == said(
        "user", [IMAGE, {"type": "text", "text": "c"}]
    )
    blind = normalize_history(history, BLIND)
    assert len(blind) == 3
    assert "can't see" in blind[1]["content"]


def test_only_a_template_that_demands_it_has_repeated_roles_joined():
    strict = TemplateRules.of("{{ raise_exception('Conversation roles must alternate') }}", sees_images=True)
    history = [said("user", "a"), said("user", "b")]
    assert normalize_history(history, strict) == [said("user", "a\n\nb")]
    assert normalize_history(history, TemplateRules.of("{{ messages }}", sees_images=True)) == history


CONTENT = st.sampled_from(["a", "b", [IMAGE]])
MESSAGE = st.one_of(
    st.builds(said, st.sampled_from(["system", "developer", "user", "assistant"]), st.sampled_from("ab")),
    st.builds(said, st.just("user"), CONTENT),
    st.builds(result, CONTENT),
    st.builds(calling, st.sampled_from(["{}", "{"])),
)
HISTORY = st.lists(MESSAGE, min_size=1, max_size=8)
RULES = st.sampled_from([ANY, BLIND, ALTERNATING])


@given(HISTORY, RULES)
def test_any_history_comes_out_acceptable_and_is_not_changed_in_place(history, rules):
    before = copy.deepcopy(history)
    normal = normalize_history(history, rules)
    assert history == before
    assert not any(message["role"] in ("system", "developer") for message in normal[1:])
    assert not any(message["role"] == "tool" and isinstance(message["content"], list) for message in normal)
    if rules.roles_must_alternate:
        assert ("user", "user") not in pairwise(message["role"] for message in normal)
    assert normalize_history(normal, rules) == normal


@given(HISTORY, HISTORY, RULES)
def test_the_next_turn_begins_with_the_last_one(history, more, rules):
    history = [*history, said("user", "question")]
    normal = normalize_history(history, rules)
    assert normalize_history([*history, said("assistant", "answer"), *more], rules)[: len(normal)] == normal
