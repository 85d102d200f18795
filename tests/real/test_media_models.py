"""Real models that see and listen. They take minutes on a CPU, so only `make test-media` runs them."""

import os
import shutil
import subprocess

import pytest

from support import real
from support.harness import text_of
from support.media import about, image_part

pytestmark = pytest.mark.engines

SECONDS = 900
SENTENCE = "Hello, my name is John, and I live in London."


@pytest.fixture(autouse=True)
def _only_when_asked():
    if not os.environ.get("HOSTLER_TEST_MEDIA"):
        pytest.skip("`make test-media` runs it")
    real.need("mlx-vlm")


def serving(lab, name):
    settings = {"source": real.model(name), "start_timeout": SECONDS, "stall_timeout": SECONDS}
    hostler = lab.hostler(models={"m": settings})
    hostler.http.timeout = SECONDS
    return hostler


@pytest.mark.timeout(SECONDS)
def test_smolvlm_names_a_colour(lab):
    hostler = serving(lab, real.SMOLVLM)
    for colour in ("red", "blue"):
        messages = about(image_part(colour), text="What colour is this image? Answer in one word.")
        response = hostler.chat(messages=messages, temperature=0, max_tokens=12)
        assert colour in text_of(response).lower()
        assert response.json()["choices"][0]["finish_reason"] == "stop"


@pytest.mark.timeout(SECONDS)
def test_whisper_transcribes_a_spoken_sentence(lab):
    if not shutil.which("espeak-ng"):
        real.lacking("espeak-ng is not installed")
    file = lab.folder / "speech.wav"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", file, SENTENCE], check=True)
    form = {"model": "m", "response_format": "verbose_json", "timestamp_granularities[]": "word", "language": "en"}
    response = serving(lab, real.WHISPER).http.post(
        "/v1/audio/transcriptions", data=form, files={"file": file.read_bytes()}
    )
    assert words_of(response.json()["text"]) == words_of(SENTENCE)
    starts = [word["start"] for word in response.json()["words"]]
    assert starts == sorted(starts)
    assert len(starts) == len(words_of(SENTENCE))


def words_of(text):
    return [word.strip(",.!") for word in text.lower().split()]
