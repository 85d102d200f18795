"""Background requests make way, and their replies are whole all the same."""

import pytest

from support.harness import HELLO, events_of, text_of, wait_until

BACKGROUND = {"x-hostler-priority": "background"}
HELD = {"gate": "go", "gate_after": 1, "once": "held"}


def running(hostler):
    return hostler.http.get("/hostler/requests").json()["running"]


def in_background(hostler, later, model="m", **fields):
    """Starts a request that stops after its first token, and returns once that has come."""
    body = {"model": model, "messages": HELLO, "script": HELD, **fields}
    reply = later(hostler.http.post, "/v1/chat/completions", json=body, headers=BACKGROUND)
    wait_until(lambda: [each for each in running(hostler) if each["output_chunks"]])
    return reply


@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_is_paused_and_goes_on_from_where_it_was(lab, later, stream):
    worker = lab.scripted()
    hostler = lab.serving(worker, parallel=1, continues=True)
    paused = in_background(hostler, later, stream=stream, stream_options={"include_usage": True})
    assert text_of(hostler.chat()) == text_of(paused.result()) == "one two three"
    assert worker.seen("request")[-1]["body"]["messages"][-1] == {"role": "assistant", "content": "one"}
    events = events_of(paused.result())[:-1] if stream else [paused.result().json()]
    assert (len({each["id"] for each in events}), events[-1]["usage"]["completion_tokens"]) == (1, 3)
    record = hostler.requests()[-1]
    assert [(each["outcome"], each["resumes"]) for each in record["attempts"]] == [("paused", False), ("ok", True)]
    counts = [hostler.metric(f"{name}_total") for name in ("pauses", "resumes", "retries")]
    assert counts == [1, 0, 0]


def test_pauses_cost_no_tries_and_no_place_in_a_full_queue(lab, later):
    worker = lab.scripted()
    hostler = lab.hostler(max_queue=1, models={"m": worker.variant(parallel=1, continues=True)})
    paused = in_background(hostler, later, script={"gate": "go", "gate_after": 1, "times": 4, "words": list("abc")})
    behind = later(hostler.chat, service_tier="flex")
    wait_until(lambda: hostler.status()["queued"] == 1)
    assert hostler.chat(service_tier="flex").status_code == 429
    for number in range(1, 6):
        wait_until(lambda number=number: len(worker.seen("request")) == 2 * number - 1)
        assert text_of(hostler.chat()) == "one two three"
    worker.open("go")
    assert (text_of(paused.result()), text_of(behind.result())) == ("abc" * 4, "one two three")
    assert hostler.metric("pauses_total") == 5


def test_a_reply_that_cannot_be_resumed_is_left_to_finish_and_the_interactive_one_is_next(lab, later):
    worker = lab.scripted()
    hostler = lab.serving(worker, parallel=1, continues=True)
    constrained = in_background(hostler, later, response_format={"type": "json_object"})
    flex = later(hostler.http.post, "/v1/responses", json={"model": "m", "input": "Hi", "service_tier": "flex"})
    wait_until(lambda: hostler.status()["queued"] == 1)
    interactive = later(hostler.chat)
    wait_until(lambda: hostler.status()["queued"] == 2)
    assert [each["waits_for"] for each in running(hostler)] == [None, "a slot on m-other-0", "a slot on m-other-0"]
    worker.open("go")
    assert all(each.result().is_success for each in (constrained, flex, interactive))
    order = [(each["api"], each["priority"], len(each["attempts"])) for each in hostler.requests()]
    assert order == [("chat", "background", 1), ("chat", "interactive", 1), ("responses", "background", 1)]


def test_a_reply_makes_way_for_another_model_and_comes_back_when_that_has_gone(lab, later):
    worker = lab.scripted()
    models = {name: worker.variant(memory="3GiB", continues=True) for name in ("m", "batch")}
    hostler = lab.hostler(memory="4GiB", swap_after="never", models=models)
    paused = in_background(hostler, later, "batch", stream=True)
    assert text_of(hostler.chat()) == "one two three"
    (waiting,) = running(hostler)
    assert (waiting["phase"], waiting["waits_for"]) == ("paused", "3.0 GiB of memory, which is held by m-other-0")
    hostler.http.post("/hostler/unload", json={"model": "m"})
    assert text_of(paused.result()) == "one two three"


def test_background_work_that_has_waited_too_long_gets_its_turn(lab):
    models = {name: lab.scripted().variant(memory="3GiB") for name in ("m", "batch")}
    hostler = lab.hostler(memory="4GiB", background_wait="500ms", models=models)
    hostler.chat()
    assert text_of(hostler.chat("batch", service_tier="flex")) == "one two three"
    assert 0.5 <= hostler.requests()[-1]["seconds"]["queue"] < 50


def test_embeddings_make_way_between_their_batches(lab, later):
    worker = lab.scripted(echo=1)
    hostler = lab.serving(worker, parallel=1)
    inputs = ["x" * (number % 7 + 1) for number in range(12_800)]
    batch = later(hostler.http.post, "/v1/embeddings", json={"model": "m", "input": inputs}, headers=BACKGROUND)
    wait_until(lambda: hostler.in_flight() and hostler.workers("ready"))
    assert hostler.chat().is_success
    data = batch.result().json()["data"]
    assert [(each["index"], each["embedding"]) for each in data] == [(n, [len(text)]) for n, text in enumerate(inputs)]
    assert (hostler.metric("pauses_total"), len(worker.seen("request"))) == (1, 201)


def test_another_hostler_is_told_the_priority_and_a_wrong_one_is_refused(lab):
    far = lab.machine().serving(lab.scripted())
    near = lab.hostler(servers={"box": far.url})
    body = {"model": "m", "messages": HELLO}
    assert near.http.post("/v1/chat/completions", json=body, headers=BACKGROUND).is_success
    assert wait_until(far.requests)[-1]["priority"] == "background"
    refused = near.http.post("/v1/chat/completions", json=body, headers={"x-hostler-priority": "low"})
    assert (refused.status_code, "`background` or `interactive`" in refused.text) == (400, True)


def test_a_reply_makes_way_on_a_worker_that_other_background_work_is_evicting(lab, later):
    worker = lab.scripted()
    models = {name: worker.variant(memory="3GiB", continues=True) for name in ("m", "batch")}
    hostler = lab.hostler(memory="4GiB", swap_after="1ms", models=models)
    paused = in_background(hostler, later)
    evicting = later(hostler.chat, "batch", service_tier="flex")
    wait_until(lambda: hostler.workers("draining"))
    assert text_of(hostler.chat()) == text_of(paused.result()) == "one two three"
    hostler.http.post("/hostler/unload", json={"model": "m"})
    assert evicting.result().is_success


def test_a_preset_makes_embeddings_background_work(lab):
    nightly = {"base": "m", "request": {"service_tier": "flex"}}
    hostler = lab.hostler(models={"m": lab.scripted().variant(), "nightly": nightly})
    for fields in ({}, {"service_tier": "default"}):
        assert hostler.http.post("/v1/embeddings", json={"model": "nightly", "input": "a", **fields}).is_success
    assert [each["priority"] for each in hostler.requests()] == ["background", "interactive"]
