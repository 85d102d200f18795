"""The Messages API, through its SDK, against a scripted worker."""

import anthropic
import pytest

from support import sdks
from support.harness import HELLO
from support.sdks import WEATHER, calling, played

TOOLS = [{"name": "weather", "description": "Tells it", "input_schema": WEATHER}]
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
AS_URL = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.fixture(scope="module")
def worker(shared_lab):
    return shared_lab.scripted()


@pytest.fixture(scope="module")
def hostler(shared_lab, worker):
    return shared_lab.hostler(models={"m": worker.variant(continues=True), "plain": worker.variant()})


@pytest.fixture(params=["whole", "streamed"])
def ask(request, hostler, worker):
    def ask(raw=None, **fields):
        worker.follow()
        hostler.http.post("/hostler/load", json={"model": "m"})
        worker.follow(raw=raw)
        fields = {"model": "m", "messages": HELLO, "max_tokens": 99, **fields}
        messages = sdks.for_anthropic(hostler).messages
        if request.param == "whole":
            return messages.create(**fields)
        with messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def sent(worker):
    """The body of the last request that the worker received."""
    return worker.seen("request")[-1]["body"]


def test_thinking_text_and_calls_become_blocks(ask):
    pieces = ({"reasoning": "Hm"}, {"content": "So"}, calling("weather", '{"ci'), calling("weather", 'ty": "Rome"}'))
    reply = ask(
        played(*pieces, calling("weather", "", 1), finish="tool_calls"), tools=TOOLS, thinking={"type": "adaptive"}
    )
    thought, text, first, second = reply.content
    assert (thought.thinking, text.text, first.input, second.input) == ("Hm", "So", {"city": "Rome"}, {})
    assert (reply.model, reply.stop_reason, first.id, first.name) == ("m", "tool_use", "id0", "weather")
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens, reply.usage.output_tokens) == (5, 2, 5)


def test_one_call_is_one_even_from_a_server_that_numbers_them_all_0(ask):
    second = {"tool_calls": [{**calling("weather", "{}", 1)["tool_calls"][0], "index": 0}]}
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    reply = ask(played(calling("weather", "{}"), second, finish="tool_calls"), tools=TOOLS, tool_choice=choice)
    assert [block.id for block in reply.content] == ["id0"]


def test_a_call_that_met_the_limit_is_dropped(ask):
    reply = ask(played({"content": "So"}, calling("weather", '{"ci'), finish="length"), tools=TOOLS)
    assert ([block.type for block in reply.content], reply.stop_reason) == (["text"], "max_tokens")


def test_a_filtered_reply_is_a_refusal_without_its_half_call(ask):
    reply = ask(played({"content": "So"}, calling("weather", '{"ci'), finish="content_filter"), tools=TOOLS)
    assert ([block.type for block in reply.content], reply.stop_reason) == (["text"], "refusal")


def test_a_full_context_is_told_from_the_limit(lab):
    worker = lab.scripted()
    hostler = lab.serving(worker, context=16, preload=True)
    hostler.ready()
    worker.follow(
        raw=[each.replace('"prompt_tokens": 7', '"prompt_tokens": 11') for each in played({}, finish="length")]
    )
    sdk = sdks.for_anthropic(hostler)
    assert sdk.messages.create(model="m", messages=HELLO, max_tokens=99).stop_reason == "model_context_window_exceeded"
    assert sdk.models.retrieve("m").max_input_tokens == 16


@pytest.mark.parametrize("thinks", [False, True])
def test_thinking_is_switched_and_shown_only_as_asked(ask, worker, thinks):
    reply = ask(
        played({"reasoning": "Hm"}, {"content": "So"}), **({"thinking": {"type": "adaptive"}} if thinks else {})
    )
    assert [block.type for block in reply.content] == ["thinking"] * thinks + ["text"]
    assert sent(worker)["chat_template_kwargs"] == {"enable_thinking": thinks}


def test_a_limit_of_zero_only_warms_the_cache(ask, worker):
    reply = ask(max_tokens=0)
    assert (reply.content, reply.stop_reason, sent(worker)["max_tokens"]) == ([], "max_tokens", 1)


def test_a_message_needs_its_content(ask):
    with pytest.raises(anthropic.BadRequestError, match=r"needs its `content` - at `messages\[0\]`"):
        ask(messages=[{"role": "user"}])


def test_newer_blocks_reach_the_model(ask, worker):
    def change(kind, name):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}

    found = {"type": "search_result", "source": "wiki", "title": "Rome", "content": [{"type": "text", "text": "Hot."}]}
    used = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    messages = [
        *HELLO,
        {"role": "assistant", "content": [{"type": "compaction", "content": "Earlier."}, used]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "status": "failed", "content": [found]}],
        },
        {"role": "system", "output_config": {"effort": "low"}},
        {"role": "system", "content": [change("removal", "weather"), change("addition", "clock")]},
        {"role": "assistant", "content": ""},
    ]
    clock = {"name": "clock", "input_schema": {"type": "object"}, "defer_loading": True, "input_examples": [{"a": 1}]}
    ask(model="plain", messages=messages, tools=[*TOOLS, clock])
    _, assistant, result = sent(worker)["messages"]
    *said, loaded = result["content"].split("\n\n")
    assert assistant["content"] == "Earlier."
    assert said == ["The tool failed.", "Rome", "wiki", "Hot.", "The tool weather can no longer be called."]
    assert '"name": "clock", "description": "\\nExamples: [{' in loaded


def test_arguments_that_are_no_json_are_an_error(ask):
    with pytest.raises(anthropic.APIStatusError, match="not a JSON object"):
        ask(played(calling("weather", "{oops"), finish="tool_calls"), tools=TOOLS)


@pytest.mark.parametrize(
    "raw", [played({"content": "a"}, stop_reason="END"), played({"content": "aE"}, {"content": "NDb"})]
)
def test_a_stop_sequence_is_named(ask, worker, raw):
    reply = ask(raw, stop_sequences=["END"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("a", "stop_sequence", "END")
    assert (sent(worker)["stop"], reply.usage.output_tokens) == (["END"], 5)


def test_a_history_is_translated(ask, worker):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: v=1", "Be brief.", "Be kind.")]
    used = [
        {"type": "thinking", "thinking": "Hm", "signature": ""},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {}},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "sun"}, PICTURE]}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]},
        {"role": "system", "content": "Note."},
        {"role": "assistant", "content": used},
        {"role": "user", "content": [result]},
        {"role": "system", "content": [{"type": "text", "text": "Last."}]},
    ]
    tools = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    ask(system=system, messages=messages, tools=tools, tool_choice=choice, extra_body={"context_management": {}})
    body = sent(worker)
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    assert body["messages"] == [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "Hi\n\nNote."},
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "sun\n\n[An image, shown below.]\n\nLast."},
        {"role": "user", "content": [AS_URL]},
    ]
    assert [tool["function"]["name"] for tool in body["tools"]] == ["weather"]
    assert (body["tool_choice"], body["parallel_tool_calls"], body["max_tokens"]) == ("required", False, 99)
    assert "context_management" not in body


def test_prefill_needs_a_worker_that_continues(ask):
    prefilled = [*HELLO, {"role": "assistant", "content": "one"}]
    assert ask(messages=prefilled).content[0].text == " two three"
    with pytest.raises(anthropic.BadRequestError, match="continues"):
        ask(model="plain", messages=prefilled)


def test_errors_have_its_shape(ask, hostler):
    with pytest.raises(anthropic.NotFoundError) as refused:
        ask(model="other")
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "not_found_error")
    with pytest.raises(anthropic.NotFoundError) as refused:
        sdks.for_anthropic(hostler).models.retrieve("other")
    assert refused.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.BadRequestError, match="fetches nothing"):
        ask(
            messages=[
                {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "http://x.invalid"}}]}
            ]
        )
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].role"):
        ask(messages=[{"role": "nobody", "content": ""}])


def test_counting_and_listing_load_nothing(lab):
    worker = lab.scripted()
    hostler = lab.serving(worker)
    sdk = sdks.for_anthropic(hostler)
    counts = [
        sdk.messages.count_tokens(model="m", messages=[{"role": "user", "content": "word " * n}]) for n in (1, 1001)
    ]
    assert 1000 <= counts[1].input_tokens - counts[0].input_tokens <= 1500
    assert [model.id for model in sdk.models.list()] == ["m"]
    assert hostler.http.head("/api/hello").status_code == hostler.http.head("/").status_code == 200
    assert worker.seen("start") == []
