"""A stream goes on from where its worker broke off."""

import itertools
import json

import pytest

from support.harness import HELLO, events_of, text_of, wait_until

WORDS = [f" w{n}" for n in range(8)]
WHOLE = "".join(WORDS)
_once = itertools.count()


def breaks(after=3, by="close", **more):
    return {"break_after": after, "break_by": by, "once": str(next(_once)), **more}


def sse(*deltas, finish=None):
    return [f"data: {json.dumps({'choices': [{'index': 0, 'delta': d, 'finish_reason': finish}]})}\n\n" for d in deltas]


@pytest.fixture(scope="module")
def worker(shared_lab):
    return shared_lab.scripted(words=WORDS)


@pytest.fixture(scope="module")
def hostler(shared_lab, worker):
    return shared_lab.serving(worker, continues=True)


def stream(hostler, model="m", **fields):
    return hostler.chat(model, stream=True, stream_options={"include_usage": True}, **fields)


def counts(reply):
    usage = events_of(reply)[-2]["usage"]
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
    return usage["prompt_tokens"], usage["completion_tokens"], events_of(reply)[-3]["choices"][0]["finish_reason"]


def why_not(reply):
    assert "[DONE]" not in reply.text
    return events_of(reply)[-1]["error"]["message"]


@pytest.mark.parametrize("by", ["exit", "close", "end", "done", "error"])
def test_it_is_one_stream_with_nothing_repeated_or_missing(hostler, worker, by):
    before = hostler.metric("resumes_total") or 0
    reply = stream(hostler, script=breaks(by=by), stop=["never"])
    assert (text_of(reply), counts(reply)) == (WHOLE, (7, 8, "stop"))
    events = events_of(reply)[:-1]
    assert len({event["id"] for event in events}) == reply.text.count('"role"') == 1
    sent = worker.seen("request")[-1]["body"]
    assert (sent["messages"], sent["stop"]) == ([*HELLO, {"role": "assistant", "content": " w0 w1 w2"}], ["never"])
    assert hostler.metric("resumes_total") == before + 1


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_the_token_limit_covers_both_parts(hostler, name):
    reply = stream(hostler, script=breaks(), **{name: 5})
    assert (text_of(reply), counts(reply)) == ("".join(WORDS[:5]), (7, 5, "length"))


def test_a_reply_that_broke_at_its_limit_gets_no_further_token(hostler):
    reply = stream(hostler, script=breaks(raw=sse({"content": " w0"}, {"content": " w1"})), max_tokens=2)
    assert (text_of(reply), counts(reply)) == (" w0 w1", (7, 2, "length"))


def test_the_workers_own_count_is_believed_over_its_pieces(hostler):
    event = {
        "choices": [{"delta": {"content": " w0 w1 w2"}}],
        "timings": {"prompt_n": 6, "cache_n": 1, "predicted_n": 3},
    }
    reply = stream(hostler, script=breaks(raw=[f"data: {json.dumps(event)}\n\n"]), max_tokens=5)
    assert (text_of(reply), counts(reply)) == ("".join(WORDS[:5]), (7, 5, "length"))


def test_a_clients_own_prefill_is_joined_with_what_was_sent(hostler, worker):
    reply = stream(hostler, messages=[*HELLO, {"role": "assistant", "content": " w0"}], script=breaks(2))
    assert text_of(reply) == WHOLE.removeprefix(" w0")
    assert worker.seen("request")[-1]["body"]["messages"][1:] == [{"role": "assistant", "content": " w0 w1 w2"}]


def test_a_text_completion_is_resumed(hostler):
    reply = hostler.http.post(
        "/v1/completions", json={"model": "m", "prompt": "Go", "stream": True, "script": breaks()}
    )
    assert "".join(event["choices"][0]["text"] for event in events_of(reply)[:-1]) == WHOLE


def test_a_whole_reply_starts_again(hostler, worker):
    assert text_of(hostler.chat(script=breaks(), n=1, response_format={"type": "json_object"})) == WHOLE
    assert worker.seen("request")[-1]["body"]["messages"] == HELLO


def test_a_worker_that_dies_after_its_finish_reason_has_given_a_whole_reply(hostler):
    raw = [*sse({"content": "all"}, finish="stop"), 'data: {"error": {"message": "gone"}}\n\n']
    reply = stream(hostler, script=breaks(raw=raw))
    assert (text_of(reply), events_of(reply)[-1]) == ("all", "[DONE]")


def test_a_request_that_keeps_killing_workers_is_given_up(lab):
    worker = lab.scripted(words=WORDS)
    hostler = lab.serving(worker, continues=True)
    reply = stream(hostler, script={"break_after": 2, "break_by": "exit"})
    assert (text_of(reply), len(worker.seen("request"))) == ("".join(WORDS[:6]), 3)
    assert "3 tries" in why_not(reply)
    assert text_of(hostler.chat()) == WHOLE


def test_a_neighbour_that_kills_workers_does_not_cost_a_stream_its_reply(lab, later):
    worker = lab.scripted(words=WORDS)
    hostler = lab.serving(worker, continues=True)
    with hostler.stream(script={"gate": "go", "gate_after": 1}) as reply:
        killer = later(hostler.chat, script={"silence": 0.2, "break_after": 0})
        wait_until(lambda: len(worker.seen("start")) == 3)
        worker.open("go")
        reply.read()
    assert (text_of(reply), killer.result().status_code) == (WHOLE, 502)


@pytest.mark.parametrize(
    ("fields", "script", "reason"),
    [
        ({}, {"raw": sse({"content": "Sure"}, {"refusal": "No"})}, "not plain text"),
        ({}, {"raw": sse({"reasoning_content": "Hmm"})}, "known to continue"),
        ({"response_format": {"type": "json_object"}}, {}, "constrained"),
        ({"grammar": 'root ::= "a"'}, {}, "constrained"),
        ({"guided_grammar": "start: /a/"}, {}, "constrained"),
        ({"n": 2}, {}, "several choices"),
    ],
)
def test_where_going_on_would_be_unsound_it_ends_in_an_error(hostler, worker, fields, script, reason):
    assert text_of(hostler.chat()) == WHOLE
    before = len(worker.seen("request"))
    assert reason in why_not(stream(hostler, script=breaks(**script), **fields))
    assert len(worker.seen("request")) == before + 1


@pytest.mark.parametrize(
    ("resume", "name", "reason"),
    [
        ("any_variant", "m", None),
        ("any_variant", "m:gguf", "known to continue"),
        ("same_variant", "m", "known to continue"),
        ("never", "m", "`resume` is never"),
    ],
)
def test_who_may_finish_a_reply(lab, resume, name, reason):
    first, second = lab.scripted(words=WORDS), lab.scripted(words=WORDS)
    variants = [first.variant(format="gguf"), second.variant(format="gguf", continues=True)]
    reply = stream(lab.hostler(models={"m": {"resume": resume, "variants": variants}}), name, script=breaks())
    assert reason in why_not(reply) if reason else text_of(reply) == WHOLE
    assert len(second.seen("request")) == (reason is None)


def test_a_replica_finishes_it(lab):
    worker = lab.scripted(words=WORDS)
    hostler = lab.serving(worker, continues=True, replicas=2, preload=True)
    pids = {each["pid"] for each in hostler.ready(2)}
    assert text_of(stream(hostler, script=breaks(by="exit"))) == WHOLE
    assert {request["pid"] for request in worker.seen("request")} == pids


def test_an_attached_llama_server_that_echoes_is_not_heard_twice(lab):
    server = lab.scripted(words=WORDS, owned_by="llamacpp", raw=sse({"content": " w0 w1 w2"}, finish="stop")).run()
    hostler = lab.hostler(defaults={"continues": True}, servers={"box": server.url})
    assert text_of(stream(hostler, script=breaks(raw=sse({"content": " w0"}, {"content": " w1"})))) == " w0 w1 w2"


def test_a_reply_that_the_client_began_in_two_messages_is_not_heard_again(lab):
    server = lab.scripted(owned_by="llamacpp", raw=sse({"content": "a\n\nb w0 w1 w2"}, finish="stop")).run()
    hostler = lab.hostler(defaults={"continues": True}, servers={"box": server.url})
    messages = [*HELLO, {"role": "assistant", "content": "a"}, {"role": "assistant", "content": "b"}]
    script = breaks(raw=sse({"content": " w0"}, {"content": " w1"}))
    assert text_of(stream(hostler, messages=messages, script=script)) == " w0 w1 w2"
    assert [each["body"]["messages"][1:] for each in server.seen("request")] == [
        [{"role": "assistant", "content": "a\n\nb"}],
        [{"role": "assistant", "content": "a\n\nb w0 w1"}],
    ]
