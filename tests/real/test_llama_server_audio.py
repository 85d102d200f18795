"""The audio routes on a real llama-server, with miniatures that hear and speak."""

import base64
import io
import subprocess
import wave

import pytest

from support import audio_models, real, sdks
from support.harness import events_of, free_port, listening, stop, text_of, wait_until

pytestmark = pytest.mark.engines

# A miniature never stops by itself.
ARGS = ["--threads", "1", "--n-predict", "8"]
RECORDING = ("tone.wav", audio_models.tone())


@pytest.fixture(scope="module")
def hostler(shared_lab):
    if real.is_older_build(real.need("llama-server")):
        real.lacking("the llama-server on PATH is older than its audio routes")
    listener = audio_models.listener(shared_lab.new_folder())
    port = free_port()
    command = ["llama-server", "--model", listener, "--mmproj", listener.replace("voice-", "mmproj-voice-")]
    command += ["--host", "127.0.0.1", "--port", str(port), "--alias", "attached", "--ctx-size", "2048", *ARGS]
    server = subprocess.Popen(command, env=shared_lab.env, stderr=subprocess.DEVNULL)
    shared_lab.stack.callback(stop, server)
    wait_until(lambda: listening(port))
    models = {
        "listener": {"source": listener, "context": 2048},
        "scribe": {"source": listener, "context": 2048, "task": "transcribe"},
        "speaker": {"source": audio_models.speaker(shared_lab.new_folder()), "context": 256},
    }
    servers = {"box": f"http://127.0.0.1:{port}"}
    hostler = shared_lab.hostler(models=models, servers=servers, defaults={"args": ARGS})
    wait_until(lambda: "attached" in hostler.model_names())
    return hostler


def transcribe(hostler, model="listener", file=RECORDING, **fields):
    return hostler.http.post("/v1/audio/transcriptions", data={"model": model, **fields}, files={"file": file})


def speak(hostler, model="speaker", **fields):
    return hostler.http.post("/v1/audio/speech", json={"model": model, "input": "Hello", "seed": 1, **fields})


@pytest.mark.parametrize("model", ["listener", "scribe", "attached"])
def test_a_transcript_is_the_same_in_each_shape(hostler, model):
    create = sdks.for_openai(hostler).audio.transcriptions.create
    transcript = create(model=model, file=RECORDING)
    assert (len(transcript.text), transcript.usage.output_tokens) == (8, 8)
    assert create(model=model, file=RECORDING, response_format="text") == transcript.text
    *deltas, done = create(model=model, file=RECORDING, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == transcript.text
    assert hostler.http.get("/hostler/requests").json()["requests"][-1]["prompt_tokens"] > 700


def test_a_model_that_hears_still_chats(hostler):
    before = text_of(hostler.chat("listener", temperature=0, max_tokens=4))
    assert transcribe(hostler).status_code == 200
    assert text_of(hostler.chat("listener", temperature=0, max_tokens=4)) == before


def test_speech_is_the_same_in_each_shape(hostler):
    reply = speak(hostler, voice="alloy")
    with wave.open(io.BytesIO(reply.content)) as file:
        samples = file.readframes(file.getnframes())
    assert (reply.headers["content-type"], any(samples)) == ("audio/wav", True)
    pcm = speak(hostler, response_format="pcm").content
    assert len(pcm) == len(samples)
    *deltas, done, _ = events_of(speak(hostler, response_format="pcm", stream_format="sse"))
    assert (b"".join(base64.b64decode(each["audio"]) for each in deltas), done["type"]) == (pcm, "speech.audio.done")


@pytest.mark.parametrize(
    ("send", "fields", "words"),
    [
        (transcribe, {"response_format": "srt"}, "json or text"),
        (transcribe, {"file": ("a.wav", b"not audio" * 99)}, "audio"),
        (transcribe, {"file": ("long.wav", audio_models.tone(100))}, "too long"),
        (transcribe, {"model": "speaker"}, "can't transcribe speech"),
        (speak, {"response_format": "mp3"}, "wav or pcm"),
        (speak, {"input": "word " * 100}, "too long"),
        (speak, {"model": "listener"}, "can't make speech"),
        (speak, {"model": "attached"}, "does not support audio generation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_it_cannot_do_is_a_clear_400(hostler, send, fields, words):
    reply = send(hostler, **fields)
    assert (reply.status_code, words in reply.text) == (400, True), reply.text


def test_its_own_dangerous_fields_are_kept_from_it(hostler):
    assert (
        transcribe(hostler, grammar="root ::= (", max_tokens="x").json()["text"] == transcribe(hostler).json()["text"]
    )
    assert speak(hostler, n_predict=2**31 - 1).content == speak(hostler).content
