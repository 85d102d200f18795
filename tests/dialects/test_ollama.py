"""Ollama's API, through its SDK, against a scripted worker."""

import json
from datetime import UTC, datetime, timedelta

import ollama
import pytest

from support import files, sdks
from support.harness import HELLO, wait_until
from support.sdks import TOOLS, WEATHER, calling, played


@pytest.fixture(scope="module")
def worker(shared_lab):
    return shared_lab.scripted()


@pytest.fixture(scope="module")
def hostler(shared_lab, worker):
    hostler = shared_lab.serving(worker, preload=True)
    hostler.ready()
    return hostler


@pytest.fixture
def sdk(hostler, worker):
    worker.follow()
    return sdks.for_ollama(hostler)


def sent(worker):
    """The body of the last request that the worker received."""
    return worker.seen("request")[-1]["body"]


def test_a_stream_has_each_call_once_and_whole(sdk, worker):
    pieces = (
        {"reasoning_content": "Hm"},
        {"content": "So"},
        calling("weather", '{"ci'),
        calling("weather", 'ty": "Rome"}'),
    )
    worker.follow(raw=played(*pieces, finish="tool_calls"))
    thought, text, call, done = sdk.chat("m:latest", HELLO, tools=TOOLS, stream=True)
    assert (thought.message.thinking, text.message.content, done.model) == ("Hm", "So", "m:latest")
    assert call.message.tool_calls[0].function.arguments == {"city": "Rome"}
    assert (done.done, done.done_reason, done.prompt_eval_count, done.eval_count) == (True, "stop", 7, 5)
    assert done.total_duration >= done.prompt_eval_duration + done.eval_duration > 10_000
    whole = sdk.chat("m", HELLO, tools=TOOLS).message
    assert (whole.thinking, whole.content, whole.tool_calls) == ("Hm", "So", call.message.tool_calls)


def test_streaming_is_the_default(hostler, sdk):
    reply = hostler.http.post("/api/generate", json={"model": "m", "prompt": "Hi", "tools": []})
    assert (reply.headers["content-type"], len(reply.text.splitlines())) == ("application/x-ndjson", 4)


def test_options_format_think_images_and_results_are_translated(sdk, worker):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("weather", "clock")]
    messages = [
        {"role": "user", "content": "Hi", "images": [b"\xff\xd8\xff"]},
        {"role": "assistant", "thinking": "Hm", "tool_calls": calls},
        {"role": "tool", "tool_name": "clock", "content": "noon"},
        {"role": "tool", "content": "sun"},
    ]
    options = {"num_predict": 2, "temperature": 0.5, "stop": ["x"], "num_ctx": 99, "seed": 1}
    assert sdk.chat("m", messages, options=options, format=WEATHER, think=False).done_reason == "length"
    body = sent(worker)
    user, assistant, *results = body.pop("messages")
    assert user["content"][0]["image_url"]["url"] == "data:image/jpeg;base64,/9j/"
    assert [each["tool_call_id"] for each in results] == [call["id"] for call in assistant["tool_calls"]]
    assert [each["content"] for each in results] == ["sun", "noon"]
    assert body.pop("response_format")["json_schema"]["schema"] == WEATHER
    expected = {"max_tokens": 2, "temperature": 0.5, "stop": ["x"], "seed": 1, "reasoning_effort": "none"}
    assert body == {"model": "m", "stream": True, "stream_options": {"include_usage": True}, **expected}
    assert len(worker.seen("start")) == 1


def test_thinking_can_be_asked_for_and_a_role_has_any_case(sdk, worker):
    sdk.chat("m", [{"role": "control", "content": "thinking"}, {"role": "User", "content": "Hi"}], think=True)
    assert [message["role"] for message in sent(worker)["messages"]] == ["system", "user"]
    assert sent(worker)["chat_template_kwargs"] == {"enable_thinking": True}


def test_a_raw_prompt_gets_its_logprobs(sdk, worker):
    columns = {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"a": -1, "b": -2}]}
    choice = {"text": "a", "logprobs": columns, "finish_reason": "stop"}
    worker.follow(raw=[f"data: {json.dumps({'choices': [choice]})}\n\n"])
    (row,) = sdk.generate("m", "Hi", raw=True, logprobs=True, top_logprobs=2).logprobs
    assert (sent(worker)["logprobs"], row.logprob, [each.token for each in row.top_logprobs]) == (2, -1, ["a", "b"])


def test_generate_and_embed(sdk, worker):
    assert sdk.generate("m", "Hi", system="Be brief.").response == "one two three"
    assert [message["role"] for message in sent(worker)["messages"]] == ["system", "user"]
    assert (sdk.generate("m", "Hi", raw=True).response, sent(worker)["prompt"]) == ("one two three", "Hi")
    assert sdk.embed("m", "Hi").embeddings == [sdk.embeddings("m", "Hi").embedding] == [[0.5, 0.25]]


def test_keep_alive_and_an_empty_prompt_load_and_unload(lab):
    hostler = lab.serving(lab.scripted())
    sdk = sdks.for_ollama(hostler)
    assert sdk.generate("m", keep_alive="1h30m").done_reason == "load"
    (loaded,) = sdk.ps().models
    assert timedelta(minutes=89) < loaded.expires_at - datetime.now(UTC) <= timedelta(minutes=90)
    assert (sdk.chat("m", keep_alive=0).done_reason, sdk.ps().models) == ("unload", [])
    assert sdk.chat("m", HELLO, keep_alive=0).message.content == "one two three"
    wait_until(lambda: not hostler.workers())
    sdk.chat("m", HELLO, keep_alive=-1)
    assert sdk.ps().models[0].expires_at - datetime.now(UTC) > timedelta(days=999)


def test_tags_show_and_version(lab):
    hostler = lab.hostler(models={"g": str(files.gguf(lab.folder / "model.gguf")), "c": lab.scripted().variant()})
    sdk = sdks.for_ollama(hostler)
    assert [(each["name"], each["model"]) for each in hostler.http.get("/api/tags").json()["models"]] == [
        ("g:latest", "g:latest"),
        ("c:latest", "c:latest"),
    ]
    assert sdk.list().models[0].details.format == sdk.show("g:latest").details.format == "gguf"
    assert sdk.show("c").capabilities == ["completion", "tools"]
    assert tuple(map(int, hostler.http.get("/api/version").json()["version"].split("."))) >= (0, 13, 4)


def test_a_path_says_more_than_another_dialects_header(hostler):
    assert "models" in hostler.http.get("/api/tags", headers={"anthropic-version": "2023-06-01"}).json()


def test_errors_have_its_shape(sdk):
    for ask, words in (
        (lambda: sdk.pull("x"), "hostler pull"),
        (lambda: sdk.delete("x"), "doesn't offer"),
        (lambda: sdk.show("x"), "no model 'x'"),
        (lambda: sdk.chat("m", HELLO, keep_alive="soon"), "keep_alive"),
        (lambda: sdk.generate("m", "Hi", context=[1]), "whole history"),
    ):
        with pytest.raises(ollama.ResponseError) as refused:
            ask()
        assert words in refused.value.error
        assert not refused.value.error.startswith("{")
