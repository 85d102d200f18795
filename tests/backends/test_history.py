"""The history normaliser gives templates what they accept, and keeps the start of the prompt as it was."""

import copy
import json
import re
from itertools import count, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_backends.protocol.history import normalize_history
from hostler_backends.protocol.template_rules import Shape, TemplateRules
from support.histories import IMAGE, parts, said, words_in

ANY = TemplateRules()
BLIND = TemplateRules(sees_images=False)


def calling(arguments="{}", ids="c", content=None, **more):
    calls = [{"id": each, "type": "function", "function": {"name": "f", "arguments": arguments}} for each in ids]
    return said("assistant", content, tool_calls=calls, **more)


def result(content, call_id="c"):
    return said("tool", content, tool_call_id=call_id)


def refusing(*shapes):
    return TemplateRules(refused=frozenset(shapes))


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


def test_an_earlier_refusal_is_kept_as_the_replys_text():
    history = [said("user", "a"), said("assistant", None, refusal="No."), said("user", "b")]
    assert normalize_history(history, ANY)[1] == said("assistant", "No.")


def test_nulls_go_and_reasoning_gets_one_name():
    given = said("assistant", "a", name=None, tool_calls=None, reasoning="b", cache_control=1)
    assert normalize_history([given], ANY) == [said("assistant", "a", reasoning_content="b", cache_control=1)]


@pytest.mark.parametrize(
    ("arguments", "mended"),
    [('{"a": 1}', {"a": 1}), ('{"path": "a', {"input": '{"path": "a'}), (" ", {}), (None, {}), ([1], {"input": [1]})],
)
def test_an_earlier_calls_arguments_become_an_object(arguments, mended):
    message, _ = normalize_history([calling(arguments)], ANY)
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == mended


@pytest.mark.parametrize("empty", ["", None, [], parts(""), parts("", "")], ids=repr)
def test_an_empty_last_reply_is_dropped_and_a_begun_one_is_not(empty):
    question = said("user", "a")
    assert normalize_history([question, said("assistant", empty)], ANY) == [question]
    assert len(normalize_history([question, said("assistant", empty, reasoning_content="b")], ANY)) == 2


def test_a_tools_image_follows_the_results_or_is_only_mentioned():
    history = [calling(ids="cd"), result([IMAGE]), result("b", "d")]
    assert normalize_history(history, ANY)[1:] == [
        result("[An image, shown below.]"),
        result("b", "d"),
        said("user", [IMAGE]),
    ]
    assert normalize_history([*history, said("user", "c")], ANY)[-1] == said(
        "user", [IMAGE, {"type": "text", "text": "c"}]
    )
    blind = normalize_history(history, BLIND)
    assert len(blind) == 3
    assert "can't see" in blind[1]["content"]


USER = said("user", "a")
REPLY = said("assistant", "b")


@pytest.mark.parametrize(
    ("history", "normal"),
    [
        ([USER, REPLY, said("assistant", "c")], [USER, said("assistant", "b\n\nc")]),
        ([REPLY, calling(), result("r")], [calling(content="b"), result("r")]),
        (
            [calling(ids="c"), calling(ids="d"), result("2", "d"), result("1", "c")],
            [calling(ids="cd", content=""), result("1", "c"), result("2", "d")],
        ),
        ([calling(ids="cc"), result("1"), result("2")], [calling(ids="cc"), result("1"), result("2")]),
        ([calling(), result("1"), result("2")], [calling(), result("1\n\n2")]),
        ([calling(), result("1", "unknown")], [calling(), result("1")]),
        ([calling(), USER], [calling(), result("[This call has no result.]"), USER]),
        ([calling(), REPLY], [calling(), result("[This call has no result.]"), REPLY]),
        ([result("r")], [said("user", "[The result of an earlier tool call:]\n\nr")]),
    ],
)
def test_for_any_template_a_reply_is_one_message_and_each_call_has_one_result(history, normal):
    assert normalize_history(history, ANY) == normal


def test_calls_without_ids_get_distinct_ones_that_their_results_share():
    step = [calling(ids=[None, None]), result("1", None), result("2", None)]
    normal = normalize_history([*step, *step], ANY)
    ids = [call["id"] for message in normal for call in message.get("tool_calls", ())]
    assert len(set(ids)) == 4
    assert [message["tool_call_id"] for message in normal if message["role"] == "tool"] == ids


@pytest.mark.parametrize(
    ("shape", "history", "normal"),
    [
        (Shape.SYSTEM, [said("system", "s"), USER], [said("user", "s\n\na")]),
        (Shape.SYSTEM, [said("system", "s"), REPLY], [said("user", "s"), REPLY]),
        (Shape.ASSISTANT_FIRST, [REPLY, USER], [said("user", "[The conversation begins.]"), REPLY, USER]),
        (Shape.REPEATED_USER, [USER, USER], [said("user", "a\n\na")]),
        (Shape.EMPTY, [USER, said("assistant", ""), USER], [USER, said("assistant", "[Empty.]"), USER]),
        (Shape.TEXT_PARTS, [said("user", parts("a", "b"))], [said("user", "a\n\nb")]),
        (Shape.NO_REASONING, [USER, REPLY, USER], [USER, {**REPLY, "reasoning_content": ""}, USER]),
        (Shape.REASONING_AND_TEXT, [{**REPLY, "reasoning_content": "a"}, USER], [said("assistant", "a\n\nb"), USER]),
        (Shape.CALLS, [calling(content="b"), result("r")], [REPLY, result("[The result of f({}):]\n\nr")]),
        (Shape.RESULTS, [calling(content="b"), result("r")], [REPLY, said("user", "[The result of f({}):]\n\nr")]),
        (Shape.ANY_CALL_ID, [calling(), result("r")], [calling(ids=["2e7d2c03a"]), result("r", "2e7d2c03a")]),
        (
            Shape.SEVERAL_CALLS,
            [calling(ids="cd", content="b"), result("1"), result("2", "d")],
            [calling(content="b"), result("1"), calling(ids="d", content=""), result("2", "d")],
        ),
        (Shape.TEXT_IN_CALL, [calling(content="b"), result("r")], [REPLY, calling(content=""), result("r")]),
        (
            Shape.REASONING_AND_TEXT_IN_CALL,
            [calling(content="b", reasoning_content="a"), result("r")],
            [calling(content="a\n\nb"), result("r")],
        ),
        (
            Shape.USER_AFTER_RESULT,
            [calling(), result("r"), USER],
            [calling(), result("r"), said("assistant", "Understood."), USER],
        ),
    ],
)
def test_a_shape_is_rewritten_only_for_a_template_that_refuses_it(shape, history, normal):
    assert normalize_history(history, refusing(shape)) == normal
    assert normalize_history(history, ANY) == history


def test_a_reply_that_is_to_go_on_from_its_reasoning_is_not_filled():
    history = [USER, said("assistant", "", reasoning_content="b")]
    assert normalize_history(history, refusing(*Shape)) == history


def numbered(history):
    """The history with a word of its own, such as `Xb7`, in the place of each `TEXT`."""
    words = (f"X{chr(ord('a') + number // 10)}{number % 10}" for number in count())
    return json.loads(re.sub("TEXT", lambda _: next(words), json.dumps(history)))


TEXT = st.sampled_from(["TEXT", "TEXT", "", None, parts("TEXT", "TEXT"), parts(""), parts("", "TEXT")])
CONTENT = TEXT | st.just([*parts("TEXT"), IMAGE])
ID = st.sampled_from(["c", "d", "call_0123456789abcdef", None])
REASONING = st.sampled_from([None, "TEXT"])
CALLING = st.builds(
    calling,
    st.sampled_from(['{"a": "TEXT"}', '{"TEXT', ""]),
    st.lists(ID, min_size=1, max_size=3),
    TEXT,
    reasoning_content=REASONING,
)
RESULT = st.builds(result, CONTENT, ID)
MESSAGE = st.one_of(
    st.builds(said, st.sampled_from(["system", "developer"]), TEXT),
    st.builds(said, st.just("user"), CONTENT),
    st.builds(said, st.just("assistant"), TEXT, reasoning_content=REASONING),
    CALLING,
    RESULT,
)
HISTORY = st.lists(MESSAGE, min_size=1, max_size=8)
RULES = st.builds(TemplateRules, st.booleans(), st.frozensets(st.sampled_from(Shape)))


@given(HISTORY, RULES)
def test_any_history_comes_out_the_same_each_time_with_all_of_its_content(history, rules):
    history = numbered(history)
    before = copy.deepcopy(history)
    normal = normalize_history(history, rules)
    assert history == before
    assert normalize_history(before, rules) == normal
    assert words_in(normal) == words_in(history)
    if rules.sees_images:
        assert json.dumps(normal).count("base64") == json.dumps(history).count("base64")


def shapes_in(history):
    """The shapes that a history has."""
    roles = [message["role"] for message in history]
    replies = [message for message in history if "tool_calls" in message]
    calls = [call for reply in replies for call in reply["tool_calls"]]
    finished = history[:-1] if roles[-1] == "assistant" else history
    lists = [message["content"] for message in finished if isinstance(message["content"], list)]
    answers = [message for message in finished if message["role"] == "assistant" and message not in replies]
    found = {
        Shape.SYSTEM: "system" in roles,
        Shape.ASSISTANT_FIRST: roles[:1] != ["user"] and roles[:2] != ["system", "user"],
        Shape.REPEATED_USER: ("user", "user") in pairwise(roles),
        Shape.EMPTY: not all(message["content"] or "tool_calls" in message for message in finished),
        Shape.TEXT_PARTS: any(IMAGE not in content for content in lists),
        Shape.NO_REASONING: any("reasoning_content" not in reply for reply in (*answers, *replies)),
        Shape.REASONING_AND_TEXT: any(reply["content"] and reply.get("reasoning_content") for reply in answers),
        Shape.CALLS: calls,
        Shape.RESULTS: "tool" in roles,
        Shape.ANY_CALL_ID: not all(re.fullmatch("[a-zA-Z0-9]{9}", call["id"]) for call in calls),
        Shape.SEVERAL_CALLS: len(calls) > len(replies),
        Shape.TEXT_IN_CALL: any(reply["content"] for reply in replies),
        Shape.TEXT_BEFORE_CALL: ("assistant", "assistant") in pairwise(roles),
        Shape.REASONING_AND_TEXT_IN_CALL: any(reply["content"] and reply.get("reasoning_content") for reply in replies),
        Shape.USER_AFTER_RESULT: ("tool", "user") in pairwise(roles),
    }
    return {shape for shape in Shape if found[shape]}


@given(HISTORY, RULES)
def test_any_history_comes_out_without_what_the_template_refuses(history, rules):
    normal = normalize_history(history, rules)
    assert not shapes_in(normal) & rules.refused
    assert not any(message["role"] in ("system", "developer") for message in normal[1:])
    results = [message for message in normal if message["role"] == "tool"]
    assert "base64" not in json.dumps(results)
    if Shape.CALLS not in rules.refused:
        ids = [call["id"] for message in normal for call in message.get("tool_calls", ())]
        assert [message["tool_call_id"] for message in results] == ids


@given(HISTORY, st.just(USER) | RESULT, st.just(REPLY) | CALLING, HISTORY, RULES)
def test_the_next_turn_begins_with_the_last_one(history, last, reply, more, rules):
    normal = normalize_history([*history, last], rules)
    assert normalize_history([*history, last, reply, *more], rules)[: len(normal)] == normal
