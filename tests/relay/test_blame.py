"""A client's mistake costs a server nothing, and a server's own ways cost the client nothing."""

import json

import pytest
from hypothesis import given, settings

from support import mutations, sdks
from support.harness import HELLO, events_of, text_of
from support.sdks import played
from support.wire import connect


@pytest.fixture(scope="module")
def hostler(shared_lab):
    return shared_lab.hostler(servers={"box": shared_lab.scripted().run().url})


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"n": 2}, "unsupported"),
        ({"script": {"raw": ['data: {"error": "Unknown format: memory"}\n\n']}}, "invalid_request"),
        ({"script": {"status": 500, "body": {"error": "Unknown reasoning format: parsed"}}}, "invalid_request"),
        ({"script": {"raw": ['data: {"error": "Context size has been exceeded."}\n\n']}}, "context_length_exceeded"),
    ],
)
def test_the_client_gets_a_400_and_the_server_keeps_its_standing(hostler, fields, code):
    for _ in range(4):
        reply = hostler.chat(**fields)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, code)
    assert [worker["state"] for worker in hostler.workers()] == ["ready"]


def test_a_500_that_does_not_come_again_costs_the_client_nothing(hostler):
    assert text_of(hostler.chat(script={"status": 500, "once": "chance"})) == "one two three"


PAGE = "<!DOCTYPE html><html><head><title>Sign in</title></head><body>...</body></html>"


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ({"status": 200, "body": PAGE, "headers": {"Content-Type": "text/html"}}, "a web page that says 'Sign in'"),
        ({"status": 200, "body": PAGE}, "a web page that says 'Sign in'"),
        ({"status": 502, "body": PAGE}, "a web page that says 'Sign in'"),
        ({"status": 200, "body": "It works!", "headers": {"Content-Type": "text/plain"}}, "It works!"),
        ({"status": 302, "body": "", "headers": {"Location": "/login?token=x"}}, "redirect (302) to '/login',"),
    ],
)
def test_the_error_says_what_came_in_the_place_of_a_reply(hostler, script, words):
    assert words in hostler.chat(script=script).json()["error"]["message"]
    assert hostler.chat().status_code == 200


def piece(name=None, arguments=None, **members):
    function = {key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None}
    return {"tool_calls": [{"function": function, **members}]}


SERVERS_WAYS = {
    "both with index 0": [
        piece("f", '{"a":', index=0, id="x"),
        piece(None, "1}", index=0),
        piece("g", "{}", index=0, id="y"),
    ],
    "without an index": [piece("f", '{"a":', id="x"), piece(None, "1}"), piece("g", "{}", id="y")],
    "without an index or an id": [piece("f", '{"a":'), piece(None, "1}"), piece("g", "{}")],
    "numbered from 1": [piece("f", '{"a":1}', index=1, id="x"), piece("g", "{}", index=2, id="y")],
    "with one id for both": [piece("f", '{"a":1}', index=0, id="x"), piece("g", "{}", index=1, id="x")],
    "with objects for arguments": [piece("f", {"a": 1}, index=0), piece("g", {}, index=1)],
    "without empty arguments": [piece("f", '{"a":1}', index=0), piece("g", index=1)],
    "named before their arguments": [piece("f", ""), piece(None, '{"a":1}'), piece("g", ""), piece(None, "{}")],
    "interleaved": [piece("f", '{"a":', index=0), piece("g", "{}", index=1), piece(None, "1}", index=0)],
    "with everything repeated": [
        {"role": "assistant", **piece(name, arguments, index=index, id=name, type="function")}
        for index, name, arguments in [(0, "f", '{"a":'), (0, "f", "1}"), (1, "g", "{}"), (1, "g", "")]
    ],
}


@pytest.fixture(scope="module")
def in_pieces(shared_lab):
    return shared_lab.hostler(servers={"box": shared_lab.scripted().run().url}, defaults={"stream_tool_calls": True})


@pytest.mark.parametrize("how", ["whole", "held", "in pieces"])
@pytest.mark.parametrize("way", SERVERS_WAYS)
def test_the_openai_sdk_reads_two_calls_however_a_server_sends_them(hostler, in_pieces, way, how):
    completions = sdks.for_openai(in_pieces if how == "in pieces" else hostler).chat.completions
    request = {"model": "m", "messages": HELLO, "extra_body": {"script": {"raw": played(*SERVERS_WAYS[way])}}}
    if how == "whole":
        reply = completions.create(**request)
    else:
        with completions.stream(**request) as stream:
            reply = stream.get_final_completion()
    (choice,) = reply.choices
    calls = choice.message.tool_calls
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [("f", {"a": 1}), ("g", {})]
    assert (choice.message.role, choice.finish_reason, len({call.id for call in calls})) == (
        "assistant",
        "tool_calls",
        2,
    )


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([("f", '{"a":1}'), ("f", '{"a":2}')], [("f", '{"a":1}'), ("f", '{"a":2}')]),
        ([("f", ""), (None, '{"a":1}'), ("f", ""), (None, '{"a":2}')], [("f", '{"a":1}'), ("f", '{"a":2}')]),
        ([("now", ""), ("ls", {})], [("now", "{}"), ("ls", "{}")]),
    ],
)
def test_two_calls_without_ids_stay_two(hostler, pieces, expected):
    raw = played(*(piece(name, arguments, index=0) for name, arguments in pieces))
    calls = hostler.chat(script={"raw": raw}).json()["choices"][0]["message"]["tool_calls"]
    assert [(call["function"]["name"], call["function"]["arguments"]) for call in calls] == expected


def test_the_openai_sdk_reads_a_stream_that_leaves_out_all_that_it_can(hostler):
    choices = [{"delta": {"content": "one"}}, {"delta": {"content": [{"text": " two"}]}}, {"finish_reason": "eos"}]
    raw = [f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices]
    request = {"model": "m", "messages": HELLO, "extra_body": {"script": {"raw": raw}}}
    with sdks.for_openai(hostler).chat.completions.stream(**request) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "one two", "stop")


def test_a_reply_that_outruns_its_limit_is_cut_off(hostler):
    *chunks, done = events_of(hostler.chat(stream=True, max_tokens=5, script={"endless": True}))
    assert (chunks[-1]["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    assert hostler.chat(max_tokens=5, script={"endless": True}).json()["choices"][0]["finish_reason"] == "length"


def test_a_reply_without_a_limit_ends_too(lab):
    worker = lab.scripted()
    reply = lab.serving(worker).chat(script={"endless": True, "words": ["x" * 2**20]})
    assert (reply.status_code, "256 MiB" in reply.text, len(worker.seen("request"))) == (502, True, 1)


@pytest.mark.parametrize("target", [b"http://[", b"/\xff", b"*", b"http://a:b/"])
def test_a_url_that_cannot_be_read_gets_an_answer(hostler, target):
    with connect(hostler, b"GET %b HTTP/1.1\r\nhost: localhost\r\n\r\n" % target) as connection:
        assert connection.recv(100).startswith((b"HTTP/1.1 400", b"HTTP/1.1 404"))


@pytest.fixture(scope="module")
def with_a_command(shared_lab):
    return shared_lab.serving(shared_lab.scripted(quiet=True), preload=True)


@settings(max_examples=settings.default.max_examples * 5)
@given(request=mutations.requests())
def test_a_mutated_request_is_never_the_workers_fault(with_a_command, request):
    mutations.check(with_a_command, *request)
