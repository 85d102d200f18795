"""Requests and replies on their way through, with a scripted worker."""

import json
import socket
from urllib.parse import urlsplit

import openai
import pytest

from support.harness import HELLO, events_of, text_of, wait_until


@pytest.fixture(scope="module")
def worker(shared_lab):
    return shared_lab.scripted()


@pytest.fixture(scope="module")
def hostler(shared_lab, worker):
    models = {
        "m": worker.variant(model="inner", format="gguf", aliases=["gpt-*"]),
        "caf\u00e9 \u6a21\r\n": worker.variant(),
    }
    return shared_lab.hostler(models=models)


def chunk(delta, finish=None, index=0, **members):
    return (
        f"data: {json.dumps({'choices': [{'index': index, 'delta': delta, 'finish_reason': finish}], **members})}\n\n"
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_carries_the_name_asked_for_and_the_headers(hostler, stream):
    reply = hostler.chat('gpt-"4o"', stream=stream)
    assert text_of(reply) == "one two three"
    assert {each["model"] for each in (events_of(reply)[:-1] if stream else [reply.json()])} == {'gpt-"4o"'}
    assert (reply.headers["x-hostler-worker"], reply.headers["x-hostler-format"]) == ("m-gguf-0", "gguf")
    assert reply.headers["x-request-id"] != hostler.chat().headers["x-request-id"]


def test_a_wish_not_to_be_saved_is_passed_on_for_an_attached_hostler(lab):
    server = lab.scripted(models=["m"]).run()
    hostler = lab.hostler(servers={"box": server.url})
    for headers in ({}, {"x-hostler-cache": "no-save"}):
        hostler.http.post("/v1/chat/completions", json={"model": "m", "messages": HELLO}, headers=headers)
    assert [each["headers"].get("x-hostler-cache") for each in server.seen("request")] == [None, "no-save"]


def test_an_odd_model_name_stays_text_in_headers_and_logs(hostler):
    reply = hostler.chat("caf\u00e9 \u6a21\r\n")
    assert reply.headers["x-hostler-worker"] == "caf%C3%A9%20%E6%A8%A1%0D%0A-other-0"
    log = hostler.logs(reply.headers["x-request-id"])
    assert not any(line.startswith("-other") for line in log.splitlines())


def test_unknown_fields_pass_through_and_the_clients_key_does_not(hostler, worker):
    body = {"model": "m", "messages": HELLO, "novel": {"model": "x", "big": 10**30}, "unset": None, "seed": None}
    hostler.http.post("/v1/chat/completions", json=body, headers={"authorization": "Bearer mine", "x-api-key": "mine"})
    seen = worker.seen("request")[-1]
    del body["seed"]
    assert seen["body"] == {**body, "model": "inner", "stream": True, "stream_options": {"include_usage": True}}
    assert "mine" not in json.dumps(seen["headers"])


def test_completions_embeddings_rerank_and_models(hostler):
    sdk = openai.OpenAI(base_url=f"{hostler.url}/v1", api_key="-", max_retries=0)
    completion = sdk.completions.create(model="m", prompt="x")
    assert (completion.object, completion.choices[0].text) == ("text_completion", "one two three")
    assert (
        "".join(each.choices[0].text for each in sdk.completions.create(model="m", prompt="x", stream=True))
        == "one two three"
    )
    embedding = sdk.embeddings.create(model="m:gguf", input="x")
    assert (embedding.model, embedding.data[0].embedding, embedding.usage.prompt_tokens) == ("m:gguf", [0.5, 0.25], 2)
    ranked = hostler.http.post("/v1/rerank", json={"model": "m", "query": "q", "documents": ["d"]}).json()
    assert ranked == {"model": "m", "results": [{"index": 0, "relevance_score": 0.5}]}
    assert sdk.models.list().data[0].id == "m"
    assert sdk.models.retrieve("m:gguf").id == "m:gguf"
    with pytest.raises(openai.NotFoundError):
        sdk.models.retrieve("m:mlx")


def test_tool_calls_reasoning_and_logprobs_add_up_in_a_whole_reply(hostler):
    def call(index, arguments, **more):
        return {
            "tool_calls": [{"index": index, "function": {"arguments": arguments, **more.pop("function", {})}, **more}]
        }

    def scored(text):
        choice = {"index": 1, "delta": {"content": text}, "logprobs": {"content": [{"token": text}]}}
        return f"data: {json.dumps({'choices': [choice]})}\n\n"

    raw = [
        chunk({"role": "assistant", "reasoning_content": "Let me "}, novel=1),
        chunk({"role": "assistant", "reasoning_content": "look."}),
        scored("a"),
        chunk(call(0, '{"city"', id="x", type="function", function={"name": "weather"})),
        chunk(call(1, "{}", id="y", type="function", function={"name": "time"})),
        chunk(call(0, ':"Oslo"}')),
        scored("a"),
        chunk({}, "tool_calls"),
        chunk({}, "length", index=1),
    ]
    reply = hostler.chat(script={"raw": raw}).json()
    first, second = reply["choices"]
    assert first["message"] == {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Let me look.",
        "tool_calls": [
            {"id": "x", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}},
            {"id": "y", "type": "function", "function": {"name": "time", "arguments": "{}"}},
        ],
    }
    assert (first["finish_reason"], second["finish_reason"], reply["novel"]) == ("tool_calls", "length", 1)
    assert (second["message"]["content"], second["logprobs"]) == ("aa", {"content": [{"token": "a"}] * 2})
    assert "usage" not in reply  # none is made up


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_legal_framing_arrives_intact(hostler, newline):
    stream = (
        '\ufeffdata:{"choices":[{"delta":\ndata: {"content":"\u00e9\u2028data: [DONE]"}}]}\n\n: comment\n\n\n'
        "event: ping\ndata: ping\n\nid: 1\nretry: 5\nevent: message\n"
        'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\n'
        "data:[DONE]\n\n"
    )
    reply = hostler.chat(stream=True, script={"raw": list(stream.replace("\n", newline))})
    assert text_of(reply) == "\u00e9\u2028data: [DONE]"
    assert len(events_of(reply)) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_worker_that_does_not_stream_is_served(hostler, stream):
    whole = {
        "choices": [{"index": 0, "message": {"role": "assistant", "content": "all at once"}, "finish_reason": "stop"}]
    }
    assert text_of(hostler.chat(stream=stream, script={"whole": whole})) == "all at once"


def test_tokens_are_passed_on_as_they_come(hostler, worker):
    with hostler.stream(script={"gate": "first-token-seen", "gate_after": 1}) as reply:
        lines = reply.iter_lines()
        assert any('"one"' in line for line in lines)
        worker.open("first-token-seen")
        assert "data: [DONE]" in list(lines)


@pytest.mark.parametrize("how", ["close", "end", "done", "error"])
def test_a_broken_stream_ends_in_an_error_event(hostler, how):
    reply = hostler.chat(stream=True, script={"break_after": 2, "break_by": how})
    assert text_of(reply) == "one two"
    assert events_of(reply)[-1]["error"]["code"] == "worker_failed"
    assert "[DONE]" not in reply.text
    assert hostler.chat(script={"break_after": 2, "break_by": how}).status_code == 502


def test_a_stream_that_ends_with_a_choice_missing_is_broken(hostler):
    assert hostler.chat(n=2, script={"raw": [chunk({"content": "one"}, "stop")]}).status_code == 502


def test_events_without_choices_pass_through(hostler):
    usage = 'event: message\ndata: {"usage": {"completion_tokens": 1}}\n\n'
    raw = ['data: {"choices": [], "citations": ["x"]}\n\n', chunk({"content": "one"}, "stop"), usage]
    first, _, last, _ = events_of(
        hostler.chat(stream=True, stream_options={"include_usage": True}, script={"raw": raw})
    )
    assert (first["citations"], last["usage"]) == (
        ["x"],
        {"prompt_tokens": 0, "completion_tokens": 1, "total_tokens": 1},
    )


def test_half_a_character_or_an_infinity_loses_nothing_else(hostler, worker):
    messages = [{"role": "user", "content": "cut \ud83d"}]
    raw = [chunk({"content": "one\ud83d"}, "stop", score=float("-inf"))]
    body = json.dumps({"model": "m", "messages": messages, "script": {"raw": raw}})
    assert text_of(hostler.http.post("/v1/chat/completions", content=body)) == "one\ufffd"
    assert worker.seen("request")[-1]["body"]["messages"][0]["content"] == "cut \ufffd"


def test_a_stream_that_is_not_json_ends_in_an_error_event(hostler):
    raw = [chunk({"content": "one"}) + "data: {broken\n\n" + chunk({}, "stop")]
    assert "error" in events_of(hostler.chat(stream=True, script={"raw": raw}))[-1]


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (400, {"error": "no such role"}, (400, "invalid_request")),
        (422, {"detail": "no such role"}, (422, "invalid_request")),
        (400, {"error": {"message": "no such role", "code": 400}}, (400, "invalid_request")),
        (
            400,
            {"error": {"message": "no such role", "type": "exceed_context_size_error"}},
            (400, "context_length_exceeded"),
        ),
        (429, "no such role", (429, "worker_busy")),
        (502, "<html>no such role", (502, "worker_failed")),
        (500, "no such role", (400, "invalid_request")),
        (500, "no such role: out of memory", (502, "worker_failed")),
    ],
)
def test_a_workers_error_keeps_its_words_in_openais_shape(hostler, status, body, expected):
    reply = hostler.chat(stream=True, script={"status": status, "body": body})
    assert (reply.status_code, reply.json()["error"]["code"]) == expected
    assert "no such role" in reply.json()["error"]["message"]
    assert "no such role" not in hostler.logs(reply.headers["x-request-id"])


def parts(part):
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"model": None}, "model"),
        ({"model": 5}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": [{"content": "hi"}]}, "messages"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages"),
        ({"stream": "yes"}, "stream"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": -5}, "max_completion_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"stop": [1]}, "stop"),
        ({"tools": [{}]}, "tools"),
        (parts({"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/x"}}), "messages"),
        (parts({"type": "image_url", "image_url": "file:///x.png"}), "messages"),
        (parts({"type": "image", "image": "/x.png"}), "messages"),
        (parts({"type": "input_audio", "input_audio": {"data": "http://127.0.0.1:1/x"}}), "messages"),
        (parts({"type": "video_url", "video_url": {"url": "HTTP://127.0.0.1:1/x"}}), "messages"),
    ],
    ids=str,
)
def test_a_bad_field_is_a_400_that_names_it(hostler, worker, fields, param):
    before = len(worker.seen("request"))
    reply = hostler.http.post("/v1/chat/completions", json={"model": "m", "messages": HELLO, **fields})
    assert reply.status_code == 400
    assert (reply.json()["error"]["param"], reply.json()["error"]["type"]) == (param, "invalid_request_error")
    assert len(worker.seen("request")) == before


def test_a_url_in_text_and_an_inline_image_are_fine(hostler):
    assert hostler.chat(**parts({"type": "text", "text": "http://example.com"})).status_code == 200
    assert (
        hostler.chat(**parts({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}})).status_code
        == 200
    )


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"model":"m","x":"\xff"}', b'{"x":' + b"[" * 100_000], ids=lambda body: repr(body[:12])
)
def test_a_body_that_is_no_json_object_is_a_400(hostler, body):
    reply = hostler.http.post("/v1/chat/completions", content=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_request")


def test_wrong_routes_methods_and_sizes_get_openais_error_shape(hostler):
    assert "Did you mean /v1/chat/completions?" in hostler.http.post("/v2/chat/completions").json()["error"]["message"]
    assert hostler.http.get("/v1/chat/completions").json()["error"]["code"] == "method_not_allowed"
    assert hostler.http.post("/health").json()["error"]["code"] == "method_not_allowed"
    assert hostler.http.post("/v1/embeddings", content=b" " * (65 * 2**20)).status_code == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_worker_and_frees_its_slot(hostler, worker, stream):
    requests, hang_ups = len(worker.seen("request")), len(worker.seen("hung_up"))
    body = json.dumps({"model": "m", "messages": HELLO, "stream": stream, "script": {"gate": "never"}}).encode()
    with socket.create_connection(("127.0.0.1", urlsplit(hostler.url).port)) as client:
        client.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        wait_until(lambda: len(worker.seen("request")) > requests)
    wait_until(lambda: len(worker.seen("hung_up")) > hang_ups)
    assert hostler.in_flight() == 0
