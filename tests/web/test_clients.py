"""Clients that leave, dawdle, wait long or send too much."""

import json
from contextlib import suppress

import pytest

from hostler.dialects.body import MAX_DEPTH
from support.harness import HELLO, events_of, text_of, wait_until
from support.wire import connect, request

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def worker(shared_lab):
    return shared_lab.scripted()


@pytest.fixture(scope="module")
def hostler(shared_lab, worker):
    return shared_lab.hostler(client_timeout="500ms", heartbeat_after="100ms", models={"m": worker.variant(parallel=1)})


def answer(connection):
    """All that Hostler sends on a connection before it closes it."""
    received = b""
    with connection, suppress(ConnectionResetError):
        while data := connection.recv(65536):
            received += data
    return received


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [0, 2], ids=["in prefill", "decoding"])
def test_a_client_that_leaves_frees_its_slot_and_stops_the_worker(hostler, worker, stream, tokens):
    hung_up = len(worker.seen("hung_up"))
    asked = len(worker.seen("request"))
    with connect(hostler, request(stream=stream, script={"gate": "never", "gate_after": tokens})):
        wait_until(lambda: len(worker.seen("request")) > asked)
        with connect(hostler, request(stream=stream)):
            wait_until(lambda: hostler.status()["queued"])
        wait_until(lambda: not hostler.status()["queued"])
    wait_until(lambda: len(worker.seen("hung_up")) > hung_up and not hostler.in_flight())
    assert len(worker.seen("request")) == asked + 1


def test_a_client_that_leaves_during_a_load_is_never_served(lab):
    worker = lab.scripted(status=503)
    hostler = lab.serving(worker)
    with connect(hostler, request()):
        wait_until(lambda: worker.seen("probe"))
    wait_until(lambda: not hostler.status()["queued"])
    worker.follow()
    hostler.ready()
    assert worker.seen("request") == []


def test_a_client_that_stops_reading_is_dropped(hostler, worker):
    hung_up = len(worker.seen("hung_up"))
    with connect(hostler, request(stream=True, script={"words": ["x" * 100_000], "times": 300})) as connection:
        wait_until(lambda: len(worker.seen("hung_up")) > hung_up and not hostler.in_flight())
        assert b"[DONE]" not in answer(connection)


def test_a_long_wait_gets_heartbeats_and_then_its_reply(hostler, worker):
    with hostler.stream(script={"gate": "beaten"}) as reply:
        lines = filter(None, reply.iter_lines())
        assert [next(lines), next(lines)] == [": keepalive"] * 2
        worker.open("beaten")
        assert list(lines)[-1] == "data: [DONE]"


def test_after_heartbeats_a_failed_try_still_starts_again_and_an_error_is_an_event(hostler):
    script = {"silence": 0.3, "break_after": 0, "break_by": "close"}
    reply = hostler.chat(stream=True, script={**script, "once": "late"})
    assert (reply.text[0], text_of(reply), len({event["id"] for event in events_of(reply)[:-1]})) == (
        ":",
        "one two three",
        1,
    )
    assert events_of(hostler.chat(stream=True, script=script))[-1]["error"]["code"] == "worker_failed"


def test_a_json_reply_is_never_padded(hostler):
    assert hostler.chat(script={"silence": 0.7}).text.startswith("{")


@pytest.mark.parametrize("sent", [b"POST /v1/chat", request()[:-5]], ids=["head", "body"])
def test_a_request_that_is_sent_too_slowly_is_a_408(hostler, sent):
    reply = answer(connect(hostler, sent))
    assert reply.startswith(b"HTTP/1.1 408")
    assert b"`client_timeout`" in reply


def test_a_connection_that_sends_nothing_is_closed(hostler):
    assert answer(connect(hostler)) == b""


@pytest.mark.parametrize(
    "head", [b"GET /%b HTTP/1.1\r\n\r\n", b"GET / HTTP/1.1\r\nx: %b\r\n\r\n", b"GET / HTTP/1.1\r\nx: %b"]
)
def test_huge_headers_are_a_431(hostler, head):
    assert answer(connect(hostler, head % (b"x" * 66_000))).startswith(b"HTTP/1.1 431")


def test_a_large_body_is_not_taken_for_large_headers(hostler):
    assert hostler.chat(messages=[{"role": "user", "content": "x" * 2**20}]).status_code == 200


def test_a_body_that_is_announced_as_too_large_is_refused_before_it_is_sent(hostler):
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 100000000\r\n\r\n"
    assert answer(connect(hostler, head)).startswith(b"HTTP/1.1 413")


def test_an_offer_of_http2_is_declined_and_the_request_served(hostler):
    offer = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhost"
    with connect(hostler, request().replace(b"host", offer, 1)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_what_is_not_http_is_told_so(hostler):
    assert b"not https://" in answer(connect(hostler, b"\x16\x03\x01\x02\x00"))


@pytest.mark.parametrize(("depth", "status"), [(MAX_DEPTH, 200), (MAX_DEPTH + 1, 400), (100_000, 400)])
def test_nesting_is_limited_whatever_the_strings_hold(hostler, depth, status):
    nested = '["]\\"]\\\\",' * (depth - 1) + '"[[[{{{"' + "]" * (depth - 1)
    body = f'{{"model": "m", "messages": {json.dumps(HELLO)}, "x": {nested}}}'
    assert hostler.http.post("/v1/chat/completions", content=body).status_code == status
