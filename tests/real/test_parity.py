"""The same request means the same on each real engine. The parrot reasons and calls tools; SmolLM2 is too small to."""

import json

import msgspec
import openai
import pytest

from hostler.dialects import ROUTES
from support import parrot, real, sdks
from support.harness import HELLO
from support.sdks import TOOLS, WEATHER

pytestmark = pytest.mark.engines

PARIS = ("weather", {"city": "Paris"})
ROME = ("weather", {"city": "Rome"})
CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": {"enum": ["Paris"]}}}


@pytest.fixture(scope="module", params=real.CHAT_ENGINES)
def hostler(request, shared_lab):
    hostler = shared_lab.hostler(models={"m": real.parrot_variant(request.param, context=4096, preload=True)})
    hostler.engine = request.param
    hostler.sdk = sdks.for_openai(hostler)
    yield hostler
    hostler.process.terminate()


@pytest.fixture(params=["whole", "streamed"])
def ask(request, hostler):
    def ask(**fields):
        fields = {"model": "m", "messages": HELLO, "temperature": 0, "max_tokens": 200, **fields}
        if request.param == "whole":
            return hostler.sdk.chat.completions.create(**fields)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in hostler.sdk.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def said(reply, index=0):
    """A choice's reasoning, text, tool calls and finish reason."""
    message = reply.choices[index].message
    finish = reply.choices[index].finish_reason
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", "").strip(), message.content or "", calls, finish


def test_reasoning_is_set_apart(ask):
    reply = ask()
    assert said(reply) == (parrot.THOUGHT, parrot.ANSWER, [], "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (24, 14)


@pytest.mark.parametrize(
    "off",
    [
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_reasoning_can_be_turned_off(ask, off):
    assert said(ask(extra_body=off)) == ("", parrot.ANSWER, [], "stop")


@pytest.mark.parametrize(
    ("forks", "fields", "calls"),
    [
        (["call"], {}, [PARIS]),
        (["call", "call twice"], {}, [PARIS, ROME]),
        (["call", "call twice"], {"parallel_tool_calls": False}, [PARIS]),
        (["call"], {"tool_choice": {"type": "function", "function": {"name": "weather"}}}, [PARIS]),
    ],
)
def test_tool_calls(ask, forks, fields, calls):
    reply = ask(tools=TOOLS, logit_bias=parrot.take(*forks), **fields)
    assert said(reply) == (parrot.THOUGHT, "", calls, "tool_calls")
    assert len({call.id for call in reply.choices[0].message.tool_calls}) == len(calls)


def test_tool_choice_none_calls_nothing_and_a_needed_call_is_never_left_out(ask):
    assert said(ask(tools=TOOLS, tool_choice="none", logit_bias=parrot.take("call")))[2:] == ([], "stop")
    assert said(ask(tools=TOOLS, tool_choice="required"))[3] != "stop"


@pytest.mark.parametrize("cut", [{"max_tokens": 12}, {"stop": ["Paris"]}])
def test_half_a_call_is_never_given_as_whole(hostler, cut):
    choice = hostler.chat(tools=TOOLS, logit_bias=parrot.take("call"), temperature=0, **cut).json()["choices"][0]
    assert (choice["finish_reason"], choice["message"].get("tool_calls")) == ("length", None)


def test_a_strict_tools_schema_is_enforced(ask):
    schema = {**WEATHER, "properties": {"city": {"enum": ["Oslo"]}}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "strict": True, "parameters": schema}}]
    assert said(ask(tools=tools, parallel_tool_calls=False, logit_bias=parrot.take("call")))[2] == [
        ("weather", {"city": "Oslo"})
    ]


def test_a_schema_holds_after_the_reasoning(ask):
    assert said(ask(response_format=CITY)) == (parrot.THOUGHT, '"Paris"', [], "stop")


def test_a_stop_string_may_span_tokens(ask):
    reply = ask(stop=["never", "ee fo"])
    assert (said(reply)[1:], reply.usage.completion_tokens) == (("One two thr", [], "stop"), 11)


def test_a_trailing_assistant_message_is_continued(ask):
    assert said(ask(messages=[*HELLO, {"role": "assistant", "content": "One two"}]))[:2] == ("", " three four five.")


def test_several_choices(ask):
    reply = ask(n=2)
    assert said(reply, 0) == said(reply, 1) == (parrot.THOUGHT, parrot.ANSWER, [], "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (24, 28)


@pytest.mark.parametrize("alternatives", [None, 2])
def test_logprobs(ask, alternatives):
    reply = ask(logprobs=True, top_logprobs=alternatives, reasoning_effort="none", max_tokens=4)
    rows = reply.choices[0].logprobs.content
    assert [(row.token, bytes(row.bytes)) for row in rows] == [
        (w, w.encode()) for w in ("One", " two", " three", " four")
    ]
    assert all(row.logprob > -0.01 and len(row.top_logprobs) == (alternatives or 0) for row in rows)
    assert not alternatives or rows[0].top_logprobs[1].token == "<tool_call>"


def test_logprobs_of_a_text_completion_are_in_columns(hostler):
    logprobs = hostler.sdk.completions.create(model="m", prompt="One", max_tokens=2, logprobs=1).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" two", " three"], [0, 4])
    assert [list(each) for each in logprobs.top_logprobs] == [[" two"], [" three"]]


def test_a_history_makes_the_same_prompt(hostler):
    """The parrot's tokens are mostly bytes, so a count shows any difference."""
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Paris"}'}}
    messages = [
        {"role": "system", "content": "Be"},
        {"role": "developer", "content": "brief."},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "sun"},
        {"role": "system", "content": [{"type": "text", "text": "Note."}]},
    ]
    asked = '<think>\nHm\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    turns = [("system", "Tools:\n" + "".join(f"{json.dumps(tool)}\n" for tool in TOOLS)), ("system", "Be\n\nbrief.")]
    turns += [("user", "a\nb"), ("assistant", asked), ("tool", "sun\n\nNote.")]
    prompt = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"
    expected = hostler.sdk.completions.create(model="m", prompt=prompt, max_tokens=1).usage.prompt_tokens
    assert hostler.chat(messages=messages, tools=TOOLS, max_tokens=1).json()["usage"]["prompt_tokens"] == expected


def test_a_schema_beside_tools_is_honoured_or_refused(hostler):
    for bias, expected in (({ord('"'): 45}, '"Paris"'), (parrot.take("call"), None)):
        reply = hostler.chat(tools=TOOLS, response_format=CITY, logit_bias=bias, temperature=0).json()
        if hostler.engine == "llama-server":
            assert "tools beside a response_format" in reply["error"]["message"]
        else:
            assert reply["choices"][0]["message"]["content"] == expected


@pytest.mark.parametrize(
    "fields",
    [
        {
            "messages": [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}
            ]
        },
        {"functions": [{"name": "f"}]},
        {"modalities": ["text", "audio"]},
    ],
)
def test_what_no_engine_can_do_is_a_400(hostler, fields):
    reply = hostler.chat(**fields)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "unsupported")


def test_a_template_that_refuses_is_a_400_with_its_words(hostler):
    reply = hostler.chat(messages=[*HELLO, {"role": "nobody", "content": ""}])
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert "Unknown role" in reply.json()["error"]["message"]


def test_a_tool_with_an_awkward_schema_is_taken(ask):
    notes = {"a": {"type": "string", "maxLength": 524288, "pattern": r"\d"}, "b": {"type": "object", "properties": {}}}
    awkward = {"type": "function", "function": {"name": "note", "parameters": {"type": "object", "properties": notes}}}
    assert said(ask(tools=[*TOOLS, awkward], logit_bias=parrot.take("call")))[2] == [PARIS]


def test_anthropics_stop_sequence_count_and_overflow(hostler):
    messages = sdks.for_anthropic(hostler).messages
    reply = messages.create(model="m", messages=HELLO, max_tokens=50, stop_sequences=["never", "ee fo"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("One two thr", "stop_sequence", "ee fo")
    counted = messages.count_tokens(model="m", messages=HELLO).input_tokens
    assert (reply.usage.input_tokens + reply.usage.cache_read_input_tokens, reply.usage.output_tokens) == (counted, 4)
    refused = hostler.http.post(
        "/v1/messages", json={"model": "m", "messages": [{"role": "user", "content": "x" * 5000}]}
    )
    assert refused.json()["error"]["message"].startswith("prompt is too long: 5023 tokens > 4096 maximum")


def test_a_tool_that_was_found_by_a_search_can_be_called_and_the_prefix_holds(hostler):
    search = {"name": "ToolSearch", "input_schema": {"type": "object"}}
    first = {"model": "m", "messages": HELLO, "tools": [search], "thinking": {"type": "adaptive"}}
    before = hostler.http.post("/v1/messages", json=first).json()["usage"]
    found = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    ]
    asked = [{"type": "tool_use", "id": "a", "name": "ToolSearch", "input": {}}]
    messages = [*HELLO, {"role": "assistant", "content": asked}, {"role": "user", "content": found}]
    tools = [{"name": "weather", "input_schema": WEATHER, "defer_loading": True}, search]
    # The parrot can't be steered through this API, so the translation is sent on by hand.
    request, _ = ROUTES["/v1/messages"].read(json.dumps({**first, "messages": messages, "tools": tools}).encode())
    reply = hostler.chat(
        **json.loads(msgspec.json.encode(request.as_json())),
        loaded_tools=request.loaded_tools,
        logit_bias=parrot.take("call"),
        temperature=0,
    ).json()
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "weather"
    assert (
        reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        >= before["input_tokens"] + before["cache_read_input_tokens"]
    )
