"""What probes conclude from an engine's answers. tests/real/test_templates.py has the real engines and templates."""

import json

import pytest

from hostler_backends.protocol.engine_api import EngineApi, Refused
from hostler_backends.protocol.template_rules import Shape


def joined(parts):
    return "".join(part["text"] for part in parts)


async def shapes_refused_by(template, text_of_parts=joined):
    """Probes an engine whose template is a function of the messages."""

    def as_text(message):
        content = message["content"]
        return {**message, "content": text_of_parts(content) if isinstance(content, list) else content}

    async def ask(path, body):
        assert (path, body["model"]) == ("/apply-template", "m")
        return {"prompt": json.dumps(template([as_text(message) for message in body["messages"]]))}

    return await EngineApi(ask).refused_shapes("m")


def no_system(messages):
    if messages[0]["role"] == "system":
        raise Refused("answered 500", 500)
    return messages


def only_first_call(messages):
    return [{**message, "tool_calls": message.get("tool_calls", [])[:1]} for message in messages]


def no_calls(messages):
    return [message["content"] for message in messages]


def no_tool_role(messages):
    return [message for message in messages if message["role"] != "tool"]


def calls_or_text(messages):
    return [message.get("tool_calls") or message["content"] for message in messages]


def system_only_before_a_question(messages):
    return [message for message in messages if message["role"] != "system" or messages[-1]["role"] == "user"]


@pytest.mark.parametrize(
    ("template", "refused"),
    [
        (list, set()),
        (no_system, {Shape.SYSTEM}),
        (only_first_call, {Shape.SEVERAL_CALLS}),
        (no_calls, {Shape.CALLS}),
        (no_tool_role, {Shape.CALLS, Shape.RESULTS}),
        (calls_or_text, {Shape.TEXT_IN_CALL}),
        (system_only_before_a_question, {Shape.SYSTEM}),
    ],
)
async def test_a_template_is_blamed_for_just_what_it_refuses_or_silently_drops(template, refused):
    assert await shapes_refused_by(template) == refused


@pytest.mark.parametrize("text_of_parts", [repr, json.dumps, lambda parts: parts[0]["text"]])
async def test_a_template_that_prints_a_list_of_parts_or_shows_only_the_first_is_blamed(text_of_parts):
    assert await shapes_refused_by(list, text_of_parts) == {Shape.TEXT_PARTS}


@pytest.mark.parametrize("answer", [Refused("no route", 404), {}, {"prompt": 5}, {"prompt": "for any chat"}], ids=repr)
async def test_an_engine_that_renders_no_chat_is_asked_once_and_nothing_is_concluded(answer):
    asked = []

    async def ask(path, body):
        asked.append(body)
        if isinstance(answer, Exception):
            raise answer
        return answer

    assert await EngineApi(ask).refused_shapes("m") == set()
    assert len(asked) == 1


@pytest.mark.parametrize("failure", [ConnectionResetError(), Refused("busy", 429), Refused("loading", 503)], ids=repr)
async def test_an_engine_that_breaks_or_is_busy_halfway_is_not_taken_to_refuse_the_rest(failure):
    def fails_at_a_call(messages):
        if any("tool_calls" in message for message in messages):
            raise failure
        return messages

    with pytest.raises(type(failure)):
        await shapes_refused_by(fails_at_a_call)
