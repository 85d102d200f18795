"""A tool call survives its worker, as each API's own SDK sees it."""

import json

import pytest

from support import sdks
from support.harness import HELLO, events_of
from support.sdks import TOOLS, WEATHER, calling, played

FIRST_HALF = calling("weather", '{"city": ')
SECOND_HALF = {"tool_calls": [{"index": 0, "function": {"arguments": '"Rome"}'}}]}
CALL = [("weather", {"city": "Rome"})]


def through_openai(hostler):
    with sdks.for_openai(hostler).chat.completions.stream(model="m", messages=HELLO, extra_body={"tools": TOOLS}) as s:
        message = s.get_final_completion().choices[0].message
    return message.content, [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


def through_responses(hostler):
    tools = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]
    with sdks.for_openai(hostler).responses.stream(model="m", input="Hi", tools=tools) as stream:
        response = stream.get_final_response()
    calls = [item for item in response.output if item.type == "function_call"]
    return response.output_text, [(call.name, json.loads(call.arguments)) for call in calls]


def through_anthropic(hostler):
    tools = [{"name": "weather", "input_schema": WEATHER}]
    with sdks.for_anthropic(hostler).messages.stream(model="m", messages=HELLO, tools=tools, max_tokens=99) as stream:
        blocks = stream.get_final_message().content
    text = "".join(block.text for block in blocks if block.type == "text")
    return text, [(block.name, block.input) for block in blocks if block.type == "tool_use"]


def through_ollama(hostler):
    messages = [part.message for part in sdks.for_ollama(hostler).chat("m", HELLO, tools=TOOLS, stream=True)]
    calls = [call.function for message in messages for call in message.tool_calls or ()]
    return "".join(message.content for message in messages), [(call.name, call.arguments) for call in calls]


def dying_in_a_call(lab, text, then="close", **settings):
    """A worker that writes a text, a whole call and half of another. Its next reply is one call."""
    opening = [{"content": text}] if text else []
    broken = played(*opening, calling("clock", "{}", index=1), FIRST_HALF)[:-3]
    whole = played(FIRST_HALF, SECOND_HALF, finish="tool_calls")
    worker = lab.scripted(turns=[{"raw": broken, "then": then}, {"raw": whole}])
    return worker, {"m": worker.variant(continues=True, **settings)}


@pytest.mark.parametrize("text", ["", "Let me look."])
@pytest.mark.parametrize("ask", [through_openai, through_responses, through_anthropic, through_ollama])
def test_the_call_arrives_once_and_whole(lab, ask, text):
    worker, models = dying_in_a_call(lab, text, then="exit")
    answer, calls = ask(lab.hostler(models=models))
    assert (answer or "", calls) == (text, CALL)
    last_message = worker.seen("request")[-1]["body"]["messages"][-1]
    assert last_message == {"role": "assistant", "content": text} if text else last_message["role"] == "user"


def test_heartbeats_go_out_while_a_call_is_held(lab):
    _, models = dying_in_a_call(lab, "Let me look.", then="sleep", stall_timeout=0.5)
    reply = lab.hostler(models=models, heartbeat_after=0.05).chat(stream=True, tools=TOOLS)
    before, _, after = reply.text.rpartition(": keepalive")
    assert ("Let me look." in before, "tool_calls" in before, "Rome" in after) == (True, False, True)


def test_with_the_setting_openai_clients_get_pieces_at_their_own_risk(lab):
    _, models = dying_in_a_call(lab, "Let me look.", stream_tool_calls=True)
    *_, piece, last = events_of(lab.hostler(models=models).chat(stream=True, tools=TOOLS))
    assert piece["choices"][0]["delta"]["tool_calls"][0]["function"]["arguments"] == '{"city": '
    assert "tool call" in last["error"]["message"]


def test_the_setting_leaves_the_other_apis_safe(lab):
    _, models = dying_in_a_call(lab, "Let me look.", stream_tool_calls=True)
    assert through_anthropic(lab.hostler(models=models)) == ("Let me look.", CALL)
