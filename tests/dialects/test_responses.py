"""The Responses API, through its SDK, against a scripted worker."""

import json

import agents
import openai
import pytest

from support import sdks
from support.sdks import WEATHER, calling, played

PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
TOOLS = [
    {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False},
    {"type": "namespace", "name": "files", "description": "", "tools": [PATCH]},
    {"type": "web_search"},
]


@pytest.fixture(scope="module")
def worker(shared_lab):
    return shared_lab.scripted()


@pytest.fixture(scope="module")
def hostler(shared_lab, worker):
    hostler = shared_lab.serving(worker, preload=True)
    hostler.ready()
    return hostler


@pytest.fixture(params=["whole", "streamed"])
def ask(request, hostler, worker):
    def ask(raw=None, **fields):
        worker.follow(raw=raw)
        fields = {"model": "m", "input": "Hello", **fields}
        responses = sdks.for_openai(hostler).responses
        if request.param == "whole":
            return responses.create(**fields)
        with responses.stream(**fields) as stream:
            return list(stream)[-1].response

    return ask


def sent(worker):
    """The body of the last request that the worker received."""
    return worker.seen("request")[-1]["body"]


def test_reasoning_text_and_calls_become_items(ask):
    calls = calling("weather", '{"city": "Rome"}'), calling("files__patch", '{"input": "+a"}', 1)
    reply = ask(played({"reasoning_content": "Hm"}, {"content": "So"}, *calls, finish="tool_calls"), tools=TOOLS)
    thought, _, function, custom = reply.output
    assert (reply.status, reply.model, thought.content[0].text, reply.output_text) == ("completed", "m", "Hm", "So")
    assert (function.type, function.call_id, function.arguments) == ("function_call", "id0", '{"city": "Rome"}')
    assert (custom.type, custom.namespace, custom.name, custom.input) == ("custom_tool_call", "files", "patch", "+a")
    assert (reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens, reply.usage.total_tokens) == (
        7,
        2,
        12,
    )


def test_the_limit_makes_it_incomplete(ask, worker):
    reply = ask(max_output_tokens=2, text={"format": {"type": "json_schema", "name": "w", "schema": WEATHER}})
    assert (reply.status, reply.incomplete_details.reason, reply.output_text) == (
        "incomplete",
        "max_output_tokens",
        "one two",
    )
    assert sent(worker)["response_format"] == {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}


def test_a_filtered_reply_is_incomplete_and_has_no_half_call(ask):
    reply = ask(played({"content": "So"}, calling("weather", '{"ci'), finish="content_filter"), tools=TOOLS)
    assert (reply.incomplete_details.reason, [item.status for item in reply.output]) == (
        "content_filter",
        ["incomplete"],
    )


def test_a_configuration_update_is_applied_and_echoed(ask, worker):
    wanted = {"type": "json_schema", "name": "w", "schema": WEATHER, "strict": True}
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}, "text": {"format": wanted}}
    reply = ask(input=[{"role": "user", "content": "Hi"}, update], reasoning={"effort": "high"})
    assert (sent(worker)["reasoning_effort"], sent(worker)["response_format"]["json_schema"]["strict"]) == (
        "none",
        True,
    )
    assert (reply.reasoning.effort, reply.text.format.name) == ("none", "w")


def test_hosted_tools_items_are_skipped_whatever_they_hold(ask, worker):
    items = [
        {"type": "mcp_list_tools", "server_label": "s", "tools": [{"name": "t", "input_schema": {}}]},
        {"type": "image_generation_call", "action": "generate"},
        {"type": "tool_search_call", "execution": "server", "arguments": ["x"]},
        {"type": "tool_search_output", "execution": "server", "tools": []},
        {"role": "user", "content": "Hi"},
    ]
    allowed = [{"type": "web_search"}, {"type": "function", "name": "weather"}]
    ask(input=items, tools=TOOLS, tool_choice={"type": "allowed_tools", "mode": "auto", "tools": allowed})
    assert sent(worker)["messages"] == [{"role": "user", "content": "Hi"}]
    assert len(sent(worker)["tool_choice"]["allowed_tools"]["tools"]) == 1
    for kind in ("input_video_reference", "video_url", "file"):
        with pytest.raises(openai.BadRequestError, match=kind):
            ask(input=[{"role": "user", "content": [{"type": kind, "id": "v"}]}])


def test_a_deferred_tool_waits_for_the_clients_search(ask, worker):
    tools = [{"type": "tool_search", "execution": "client"}, {**TOOLS[0], "defer_loading": True}]
    for choice, offered in (("auto", []), ({"type": "function", "name": "weather"}, ["weather"])):
        ask(tools=tools, tool_choice=choice)
        assert [tool["function"]["name"] for tool in sent(worker)["tools"]] == ["tool_search", *offered]


def test_a_hosted_tool_cannot_be_required(ask):
    for choice in (TOOLS[2], {"type": "allowed_tools", "mode": "required", "tools": [TOOLS[2]]}):
        with pytest.raises(openai.BadRequestError, match="only OpenAI's servers"):
            ask(tools=TOOLS, tool_choice=choice)


def test_what_only_its_vendor_could_read_is_skipped(ask, worker):
    parts = [{"type": "input_text", "text": "Hi"}, {"type": "encrypted_content", "encrypted_content": "x"}]
    ask(input=[{"role": "user", "content": parts, "reasoning": "text"}], max_output_tokens=-1)
    assert sent(worker)["messages"] == [{"role": "user", "content": "Hi"}]
    assert "max_tokens" not in sent(worker)


def test_a_prewarm_generates_nothing(ask, worker):
    reply = ask(raw=played({"content": "a"}, calling("weather", "{}")), prompt_cache_options={"prewarm": True})
    assert (reply.status, reply.output, sent(worker)["max_tokens"]) == ("completed", [], 1)


def test_logprobs_always_have_their_bytes(ask):
    row = {"token": "é", "logprob": -1, "bytes": None}
    raw = played({"content": "é"})
    rows = json.dumps({"content": [{**row, "top_logprobs": [row]}]})
    raw[0] = raw[0].replace('"index": 0', f'"logprobs": {rows}')
    (logprob,) = ask(raw, top_logprobs=1).output[0].content[0].logprobs
    assert logprob.bytes == logprob.top_logprobs[0].bytes == [195, 169]


def test_codexs_input_is_translated(ask, worker):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    items = [
        {"type": "additional_tools", "role": "developer", "tools": TOOLS},
        message("developer", "One."),
        message("developer", "Two."),
        message("user", "Hi"),
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm"}],
            "encrypted_content": None,
        },
        message("assistant", "So"),
        {"type": "web_search_call", "action": {"type": "search"}},
        {"type": "custom_tool_call", "call_id": "a", "namespace": "files", "name": "patch", "input": "+a"},
        {"type": "function_call", "call_id": "b", "name": "weather", "arguments": "{}"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "done"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "sun"}]},
        message("developer", "Note."),
    ]
    ask(input=items, instructions="Zero.", store=False, prompt_cache_key="k", reasoning={"effort": "low"})
    body = sent(worker)
    calls = [call["function"] for call in body["messages"][2].pop("tool_calls")]
    assert calls == [{"name": "files__patch", "arguments": '{"input": "+a"}'}, {"name": "weather", "arguments": "{}"}]
    assert body["messages"] == [
        {"role": "system", "content": "Zero.\n\nOne.\n\nTwo."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "So", "reasoning_content": "Hm"},
        {"role": "tool", "tool_call_id": "a", "content": "done"},
        {"role": "tool", "tool_call_id": "b", "content": "sun\n\nNote."},
    ]
    assert [tool["function"]["name"] for tool in body["tools"]] == ["weather", "files__patch"]
    assert "start: /.+/" in body["tools"][1]["function"]["description"]
    assert body["reasoning_effort"] == "low"
    assert "max_tokens" not in body


@pytest.mark.parametrize(
    "fields", [{"previous_response_id": "resp_1"}, {"input": [{"type": "item_reference", "id": "x"}]}]
)
def test_it_is_stateless(ask, fields):
    with pytest.raises(openai.BadRequestError, match="Send the whole history"):
        ask(**fields)


def test_a_malformed_call_and_a_finished_message_in_the_history_do_not_end_a_conversation(ask, worker):
    call = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"ci'}
    ask(
        input=[
            call,
            {"type": "function_call_output", "call_id": "a", "output": "bad"},
            {"role": "assistant", "content": "Oh"},
        ]
    )
    first, *_, last = sent(worker)["messages"]
    assert (first["tool_calls"][0]["function"]["arguments"], last["role"]) == ('{"input": "{\\"ci"}', "user")


def test_the_clients_own_tool_search_is_offered_and_a_tool_without_a_schema_is_refused(ask):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    (item,) = ask(played(calling("tool_search", '{"query": "x"}'), finish="tool_calls"), tools=[search]).output
    assert (item.type, item.arguments) == ("tool_search_call", {"query": "x"})
    with pytest.raises(openai.BadRequestError, match="local_shell"):
        ask(tools=[{"type": "local_shell"}])


def test_a_websocket_is_declined_with_the_status_that_makes_codex_fall_back(hostler):
    assert (
        hostler.http.get("/v1/responses", headers={"connection": "Upgrade", "upgrade": "websocket"}).status_code == 426
    )


@pytest.mark.parametrize("model", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_an_agent_loop_goes_through_a_tool_and_back(hostler, worker, model):
    @agents.function_tool
    def weather(city: str) -> str:
        worker.follow(raw=played({"content": "It is sunny."}))
        return f"sun in {city}"

    worker.follow(raw=played({"reasoning_content": "Hm"}, calling("weather", '{"city": "Rome"}'), finish="tool_calls"))
    agents.set_tracing_disabled(True)
    async with openai.AsyncOpenAI(base_url=f"{hostler.url}/v1", api_key="-") as client:
        run = agents.Runner.run_streamed(agents.Agent("a", tools=[weather], model=model("m", client)), "Weather?")
        assert [event async for event in run.stream_events()]
    assert run.final_output == "It is sunny."
    assert sent(worker)["messages"][-1] == {"role": "tool", "tool_call_id": "id0", "content": "sun in Rome"}
