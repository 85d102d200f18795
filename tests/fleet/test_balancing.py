"""Replicas, slots and the queue, with scripted workers."""

import httpx
import pytest

from support.harness import HELLO, text_of, wait_until

HOLD = {"gate": "go"}


def test_a_further_replica_starts_when_the_others_are_full(lab, later):
    worker = lab.scripted()
    hostler = lab.serving(worker, replicas=2, parallel=2)
    replies = [later(hostler.chat, script=HOLD) for _ in range(2)]
    wait_until(lambda: hostler.in_flight() == 2)
    assert len(hostler.workers()) == 1
    replies += [later(hostler.chat, script=HOLD) for _ in range(3)]
    wait_until(lambda: hostler.in_flight() == 4 and hostler.status()["queued"] == 1)
    assert [each["in_flight"] for each in hostler.workers()] == [2, 2]
    assert (hostler.metric("requests_in_flight"), hostler.metric("requests_queued", model="m")) == (4, 1)
    worker.open("go")
    assert {text_of(reply.result()) for reply in replies} == {"one two three"}


def test_a_request_goes_to_the_least_loaded_replica(lab, later):
    worker = lab.scripted()
    hostler = lab.serving(worker, replicas=2, preload=True)
    wait_until(lambda: len(hostler.workers("ready")) == 2)
    held = later(hostler.chat, script=HOLD)
    wait_until(hostler.in_flight)
    others = {hostler.chat().headers["x-hostler-worker"] for _ in range(4)}
    worker.open("go")
    assert {"m-other-0", "m-other-1"} - others == {held.result().headers["x-hostler-worker"]}


def test_the_queue_is_first_come_and_bounded_and_forgets_those_who_leave(lab, later):
    worker = lab.scripted()
    hostler = lab.hostler(max_queue=3, models={"m": worker.variant(parallel=1)})
    replies = [later(hostler.chat, script=HOLD, user="0")]
    wait_until(hostler.in_flight)
    with pytest.raises(httpx.ReadTimeout):
        hostler.http.post("/v1/chat/completions", json={"model": "m", "messages": HELLO, "user": "left"}, timeout=0.05)
    wait_until(lambda: hostler.metric("requests_total", outcome="cancelled"))
    for place in (1, 2, 3):
        replies.append(later(hostler.chat, user=str(place)))
        wait_until(lambda place=place: hostler.status()["queued"] == place)
    refused = hostler.chat()
    assert (refused.status_code, refused.json()["error"]["code"], refused.headers["retry-after"]) == (
        429,
        "queue_full",
        "1",
    )
    worker.open("go")
    assert [reply.result().status_code for reply in replies] == [200] * 4
    assert [request["body"]["user"] for request in worker.seen("request")] == ["0", "1", "2", "3"]


def test_a_failure_before_the_first_byte_is_retried_on_another_replica(lab):
    worker = lab.scripted()
    hostler = lab.serving(worker, replicas=2, preload=True)
    failures = [
        (True, {"status": 503}),
        (True, {"status": 429}),
        (True, {"break_after": 0, "break_by": "close"}),
        (True, {"break_after": 0, "break_by": "error"}),
        (False, {"break_after": 2, "break_by": "end"}),  # a whole reply has sent nothing yet
    ]
    for number, (stream, script) in enumerate(failures):
        wait_until(lambda: len(hostler.workers("ready")) == 2)
        assert text_of(hostler.chat(stream=stream, script={**script, "once": number})) == "one two three"
        first, second = worker.seen("request")[-2:]
        assert first["pid"] != second["pid"]
        wait_until(
            lambda first=first: hostler.chat() and worker.seen("request")[-1]["pid"] == first["pid"]
        )  # back in rotation
    assert hostler.metric("retries_total") == len(failures)


def test_a_running_variant_comes_before_a_preferred_one(lab):
    worker = lab.scripted()
    model = {"prefer": ["mlx", "gguf"], "variants": [worker.variant(format="gguf"), worker.variant(format="mlx")]}
    hostler = lab.hostler(models={"m": model, "cold": model})
    formats = [hostler.chat(name).headers["x-hostler-format"] for name in ("cold", "m:gguf", "m", "m:mlx", "m")]
    assert formats == ["mlx", "gguf", "gguf", "mlx", "mlx"]
