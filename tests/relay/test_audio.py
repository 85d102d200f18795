"""Transcriptions and speech, from the client to each kind of worker and back."""

import base64
import hashlib
import json
import random

import httpx
import openai
import pytest

from support import pairs, sdks
from support.harness import events_of, wait_until

RECORDING = random.Random(0).randbytes(50_000) + b"\r\n--\r\n"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
SPEECH = "/v1/audio/speech"


def transcribe(hostler, model="m", script=None, recording=RECORDING, **fields):
    form = {"model": model, "script": json.dumps(script or {}), **fields}
    return hostler.http.post(TRANSCRIPTIONS, data=form, files={"file": ("a.mp3", recording, "audio/mpeg")})


def speak(hostler, model="m", **fields):
    return hostler.http.post(SPEECH, json={"model": model, "input": "Hello", "voice": "alloy", **fields})


def speaking(hostler, model="m", **script):
    return hostler.http.stream("POST", SPEECH, json={"model": model, "input": "Hello", "script": script})


def last_record(hostler):
    return hostler.http.get("/hostler/requests").json()["requests"][-1]


@pytest.fixture(scope="module")
def worker(shared_lab):
    return shared_lab.scripted()


@pytest.fixture(scope="module")
def server(shared_lab):
    return shared_lab.scripted(models=["far"]).run()


@pytest.fixture(scope="module")
def hostler(shared_lab, worker, server):
    models = {
        "m": worker.variant(model="inner"),
        "either": [{"server": "box", "model": "far"}, worker.variant()],
        "single": {"server": "box", "model": "far", "parallel": 1},
    }
    return shared_lab.hostler(models=models, servers={"box": server.url}, heartbeat_after=0.2)


@pytest.mark.parametrize("model", ["m", "far"])
def test_the_sdk_transcribes_on_a_command_and_on_a_server(hostler, worker, server, model):
    transcript = sdks.for_openai(hostler).audio.transcriptions.create(
        model=model,
        file=('../Zoë "1".mp3', RECORDING, "audio/mpeg"),
        prompt="Grüße\r\n--x",
        temperature=0.5,
        timestamp_granularities=["word", "segment"],
    )
    assert transcript.text == "one two three"
    seen = (worker if model == "m" else server).seen("request")[-1]
    assert seen["path"] == TRANSCRIPTIONS
    assert seen["body"] == {
        "model": "inner" if model == "m" else "far",
        "file": ["audio.mp3", "audio/mpeg", hashlib.sha256(RECORDING).hexdigest()],
        "prompt": "Grüße\r\n--x",
        "temperature": "0.5",
        "timestamp_granularities[]": ["word", "segment"],
    }
    assert hostler.metric("requests_total", model=model, api="transcriptions", outcome="ok") >= 1


@pytest.mark.parametrize("model", ["m", "far"])
def test_the_sdk_speaks_on_a_command_and_on_a_server(hostler, worker, server, model):
    speech = sdks.for_openai(hostler).audio.speech.create(model=model, input="Hello", voice="alloy", speed=2)
    assert (speech.content, speech.response.headers["content-type"]) == (b"one two three", "audio/mpeg")
    assert speech.response.headers["x-hostler-worker"].startswith(model)
    body = (worker if model == "m" else server).seen("request")[-1]["body"]
    assert body == {"model": "inner" if model == "m" else "far", "input": "Hello", "voice": "alloy", "speed": 2}
    record = last_record(hostler)
    assert (record["api"], record["outcome"], record["tokens_per_second"]) == ("speech", "ok", None)
    assert record["ttft_seconds"] > 0


def test_the_routes_work_without_v1(hostler):
    client = openai.OpenAI(base_url=hostler.url, api_key="-", **sdks.STRICT)
    assert client.audio.transcriptions.create(model="m", file=RECORDING).text == "one two three"
    assert client.audio.speech.create(model="m", input="Hello", voice="alloy").content == b"one two three"


@pytest.mark.parametrize(
    ("wanted", "content_type", "body", "expected"),
    [
        ("text", "application/json", {"text": "Grüße"}, "Grüße"),
        ("text", "application/json", '"Hi"', "Hi"),
        ("text", "text/html", "{Hi}\n", "{Hi}\n"),
        ("text", "text/plain", "", ""),
        ("vtt", "text/vtt", "WEBVTT\n\n", "WEBVTT\n\n"),
    ],
)
def test_a_transcript_in_text_is_plain_text(hostler, wanted, content_type, body, expected):
    reply = transcribe(
        hostler, script={"whole": body, "headers": {"Content-Type": content_type}}, response_format=wanted
    )
    assert (reply.status_code, reply.headers["content-type"], reply.text) == (
        200,
        "text/plain; charset=utf-8",
        expected,
    )


def test_a_transcript_keeps_its_segments_and_its_tokens_are_counted(hostler):
    usage = {"input_tokens": 30, "output_tokens": 4, "input_tokens_details": {"cached_tokens": 5}}
    transcript = {"text": "Hi", "segments": [{"start": 0.5}], "usage": usage}
    assert transcribe(hostler, script={"whole": transcript}, response_format="verbose_json").json() == transcript
    record = last_record(hostler)
    assert (record["prompt_tokens"], record["cached_tokens"], record["output_tokens"]) == (30, 5, 4)


def test_subtitles_that_no_variant_has_are_refused(hostler):
    error = transcribe(hostler, response_format="srt").json()["error"]
    assert (error["code"], "has no `srt` transcripts" in error["message"]) == ("unsupported", True)


@pytest.mark.parametrize("has_events", [True, False])
def test_events_are_streamed_whether_or_not_the_worker_has_them(hostler, has_events):
    script = {"events": has_events}
    create = sdks.for_openai(hostler).audio.transcriptions.create
    *deltas, done = create(model="m", file=RECORDING, stream=True, extra_body={"script": json.dumps(script)})
    assert [each.delta for each in deltas] == (["one", " two", " three"] if has_events else ["one two three"])
    assert (done.type, done.text) == ("transcript.text.done", "one two three")

    *deltas, done, end = events_of(speak(hostler, stream_format="sse", script=script))
    assert b"".join(base64.b64decode(each["audio"]) for each in deltas) == b"one two three"
    assert (done["type"], end) == ("speech.audio.done", "[DONE]")


def test_events_get_heartbeats_and_audio_gets_none(hostler):
    assert speak(hostler, stream_format="sse", script={"silence": 0.5}).text.startswith(": keepalive")
    assert speak(hostler, script={"silence": 0.5}).content == b"one two three"


def test_speech_arrives_while_it_is_made(hostler, worker):
    with speaking(hostler, gate="rest", gate_after=1) as reply:
        pieces = reply.iter_bytes()
        assert next(pieces) == b"one"
        worker.open("rest")
        assert b"".join(pieces) == b" two three"


def test_a_client_that_leaves_stops_the_worker(hostler, worker):
    hang_ups = len(worker.seen("hung_up"))
    with speaking(hostler, gate="never", gate_after=1) as reply:
        assert next(reply.iter_bytes()) == b"one"
    wait_until(lambda: len(worker.seen("hung_up")) == hang_ups + 1)

    form = {"model": "m", "script": json.dumps({"gate": "never"})}
    with pytest.raises(httpx.ReadTimeout):
        hostler.http.post(TRANSCRIPTIONS, data=form, files={"file": RECORDING}, timeout=httpx.Timeout(30, read=1))
    wait_until(lambda: len(worker.seen("hung_up")) == hang_ups + 2)
    wait_until(lambda: hostler.metric("requests_total", api="transcriptions", outcome="cancelled"))
    assert (hostler.metric("requests_total", api="speech", outcome="cancelled"), hostler.in_flight()) == (1, 0)


def test_audio_waits_in_the_queue(hostler, server, later):
    with speaking(hostler, "single", gate="turn", gate_after=1) as reply:
        waiting = later(transcribe, hostler, "single")
        wait_until(lambda: hostler.status()["queued"] == 1)
        server.open("turn")
        assert reply.read() == b"one two three"
    assert waiting.result().json() == {"text": "one two three"}


@pytest.mark.parametrize(
    ("send", "failure"),
    [
        (speak, {"status": 503}),
        (speak, {"status": 404}),
        (speak, {"break_after": 0, "break_by": "close"}),
        (speak, {"words": []}),
        (speak, {"whole": "<html>Log in</html>", "headers": {"Content-Type": "text/html"}}),
        (transcribe, {"break_after": 2, "break_by": "close"}),
        (transcribe, {"whole": {"words": "no text"}}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value)[:40],
)
def test_a_failure_before_the_first_byte_goes_to_another_worker(hostler, worker, server, request, send, failure):
    before = len(worker.seen("request")) + len(server.seen("request"))
    reply = send(hostler, "either", script={**failure, "once": abs(hash(request.node.name))})
    assert (reply.status_code, "one two three" in reply.text) == (200, True)
    assert len(worker.seen("request")) + len(server.seen("request")) == before + 2
    # A success clears the strike, so that the next case meets the same workers.
    assert speak(hostler, "either:box").status_code == 200


def test_speech_that_breaks_off_cannot_pass_for_whole(hostler, worker):
    before = len(worker.seen("request"))
    with speaking(hostler, break_after=1, break_by="close") as reply:
        pieces = reply.iter_bytes()
        assert next(pieces) == b"one"
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
            next(pieces)
    assert (len(worker.seen("request")), last_record(hostler)["error"]) == (before + 1, "worker_failed")
    later = speak(hostler)
    assert later.status_code == 200
    assert "ASGI" not in hostler.logs(later.headers["x-request-id"])


@pytest.mark.parametrize("how", ["close", "end", "error"])
def test_events_that_break_off_end_with_an_error(hostler, how):
    first, last = events_of(
        transcribe(hostler, script={"events": True, "break_after": 1, "break_by": how}, stream=True)
    )
    assert (first["delta"], last["error"]["code"]) == ("one", "worker_failed")
    assert "can't be resumed" in last["error"]["message"]
    assert speak(hostler).status_code == 200


@pytest.mark.parametrize("send", [speak, transcribe])
@pytest.mark.parametrize("status", [200, 400, 500])
def test_what_a_sound_worker_refuses_is_the_requests_fault(hostler, send, status):
    reply = send(hostler, script={"status": status, "body": {"error": "can't read that"}})
    assert (reply.status_code, "can't read that" in reply.json()["error"]["message"]) == (400, True)


def test_audio_goes_through_a_paired_machine(lab):
    worker = lab.scripted()
    host = pairs.start_host(lab, api_keys=["secret-key"], models={"m": worker.variant()})
    guest = lab.hostler()
    pairs.pair(host, guest)
    wait_until(lambda: "m" in guest.model_names())
    assert host.http.post(SPEECH, json={}, headers={"authorization": ""}).status_code == 401

    recording = random.Random(1).randbytes(3 * 2**20)
    reply = transcribe(guest, recording=recording, response_format="text")
    assert (reply.text, reply.headers["x-hostler-machine"]) == ("one two three", "box")
    assert worker.seen("request")[-1]["body"]["file"][2] == hashlib.sha256(recording).hexdigest()
    assert events_of(transcribe(guest, script={"events": True}, stream=True))[-2]["text"] == "one two three"
    assert speak(guest).content == b"one two three"
    with pytest.raises(httpx.RemoteProtocolError):
        speak(guest, script={"break_after": 1, "break_by": "close"})


def test_a_long_recording_may_be_silent_for_longer_and_a_hang_is_still_found(lab):
    hostler = lab.serving(lab.scripted(), stall_timeout=0.4)
    assert transcribe(hostler, script={"silence": 1, "silence_by": "spin"}).status_code == 200
    (first,) = hostler.ready()
    assert transcribe(hostler, script={"silence": 600, "once": "hang"}).json() == {"text": "one two three"}
    assert hostler.ready()[0]["pid"] != first["pid"]
