"""The mlx-vlm worker, on miniatures that see and listen, and on the real MiniLM models."""

import json
import math

import openai
import pytest

from support import real
from support.harness import text_of, wait_until
from support.media import about, image_part, part_of, silence
from support.media_miniatures import HEARD
from support.sdks import TOOLS

pytestmark = pytest.mark.engines

GREEDY = {"temperature": 0, "max_tokens": 24}
SEEING = ["qwen", "gemma"]
DOCUMENTS = ["Cats purr.", "Paris is the capital of France.", "Berlin is in Germany."]


@pytest.fixture(scope="module")
def hostler(shared_lab):
    real.need("llama-server")
    models = {
        "qwen": {"source": real.media_miniature("Qwen3.5"), "context": 1024},
        "gemma": {"source": real.media_miniature("gemma-4"), "context": 1024, "engine": "mlx-vlm"},
        "embed": {"variants": [real.model(real.MLX_EMBEDDER), real.model(real.EMBEDDER)]},
        "rerank": {"variants": [real.model(real.MLX_RERANKER), real.model(real.RERANKER)]},
        "decoder": {"source": real.media_miniature("Qwen3-Reranker"), "context": 1024},
        "whisper": real.media_miniature("whisper"),
    }
    return shared_lab.hostler(memory="12GiB", models=models)


def reply_to(hostler, model, messages, **fields):
    response = hostler.chat(model, messages=messages, **GREEDY | fields)
    assert response.status_code == 200, response.text
    return response


def cached_tokens(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def engine_of(hostler, response):
    (worker,) = (each for each in hostler.workers() if each["id"] == response.headers["x-hostler-worker"])
    return worker["engine"]


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def with_reply(messages, response):
    answer = {"role": "assistant", "content": text_of(response)}
    return [*messages, answer, {"role": "user", "content": "And then?"}]


@pytest.mark.parametrize("model", SEEING)
def test_the_reply_depends_on_the_pixels(hostler, model):
    # All three have the same tokens, so a cache that went by those alone would give one reply.
    red, blue, red_again = (reply_to(hostler, model, about(image_part(colour))) for colour in ("red", "blue", "red"))
    assert text_of(red) == text_of(red_again) != text_of(blue)
    assert red.json()["usage"]["completion_tokens"] == len(text_of(red)) == GREEDY["max_tokens"]
    assert red.json()["choices"][0]["finish_reason"] == "length"


def test_a_later_turn_reuses_the_image_and_says_the_same(hostler):
    model = "qwen"  # mlx-vlm keeps no checkpoint of a prompt whose images Gemma 4 reads in both directions.
    first = about(image_part("green"), text="Tell me all about it. " * 8)
    opening = reply_to(hostler, model, first)
    warm = reply_to(hostler, model, with_reply(first, opening))
    assert cached_tokens(warm) > opening.json()["usage"]["prompt_tokens"] - 16
    for colour in ("white", "yellow", "purple"):
        reply_to(hostler, model, about(image_part(colour), text="Something else entirely."))
    cold = reply_to(hostler, model, with_reply(first, opening))
    assert (cached_tokens(cold), text_of(cold)) == (0, text_of(warm))


def test_text_stays_on_mlx_lm_and_an_images_conversation_on_mlx_vlm(hostler):
    messages = about(image_part("red"))
    seen = reply_to(hostler, "qwen", messages)
    text = reply_to(hostler, "qwen", about())
    later = reply_to(hostler, "qwen", with_reply(messages, seen))
    assert [engine_of(hostler, each) for each in (seen, text, later)] == ["mlx-vlm", "mlx-lm", "mlx-vlm"]
    assert text_of(reply_to(hostler, "qwen:mlx-vlm", about())) == text_of(text)
    assert hostler.metric("time_to_first_token_seconds_count", model="qwen", format="mlx") >= 4


def test_two_workers_that_dont_fit_together_dont_take_turns(lab):
    hostler = lab.hostler(memory="600MiB", models={"m": {"source": real.media_miniature("Qwen3.5"), "context": 512}})
    chats = [about(), about(image_part("red")), about(), about(image_part("red"))]
    engines = [engine_of(hostler, reply_to(hostler, "m", messages)) for messages in chats]
    assert engines == ["mlx-lm", "mlx-vlm", "mlx-vlm", "mlx-vlm"]
    assert len(hostler.workers()) == 1


def test_schemas_tools_logprobs_and_stops_work_beside_an_image(hostler):
    messages = about(image_part("red"))
    schema = {"type": "json_schema", "json_schema": {"name": "colour", "schema": {"enum": ["red", "blue"]}}}
    assert json.loads(text_of(reply_to(hostler, "qwen", messages, response_format=schema))) in ("red", "blue")

    tool = {"type": "function", "function": {"name": "look", "parameters": {"const": {}}}}
    called = reply_to(hostler, "qwen", messages, tools=[tool], tool_choice="required", max_tokens=80)
    assert called.json()["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "look"

    plain = reply_to(hostler, "qwen", messages, logprobs=True, top_logprobs=2)
    entries = plain.json()["choices"][0]["logprobs"]["content"]
    assert "".join(entry["top_logprobs"][0]["token"] for entry in entries) == text_of(plain)
    stop = text_of(plain)[5:8]
    assert text_of(reply_to(hostler, "qwen", messages, stop=stop)) == text_of(plain).partition(stop)[0]


def test_an_image_in_a_tools_result_is_seen(hostler):
    call = {"id": "a", "type": "function", "function": {"name": TOOLS[0]["function"]["name"], "arguments": "{}"}}
    history = [*about(), {"role": "assistant", "tool_calls": [call]}]
    results = [{"role": "tool", "tool_call_id": "a", "content": [image_part(colour)]} for colour in ("red", "blue")]
    red, blue = (reply_to(hostler, "qwen", [*history, result], logprobs=True) for result in results)
    assert red.json()["choices"] != blue.json()["choices"]


def test_a_client_that_hangs_up_frees_the_worker(hostler):
    with hostler.stream("qwen", messages=about(image_part("red"))) as stream:
        next(stream.iter_lines())
    wait_until(lambda: hostler.in_flight() == 0)
    assert len(text_of(reply_to(hostler, "qwen", about(image_part("red"))))) == GREEDY["max_tokens"]


def test_a_clear_ground_is_white(hostler):
    clear = reply_to(hostler, "qwen", about(image_part((0, 0, 0, 0), mode="RGBA")))
    assert text_of(clear) == text_of(reply_to(hostler, "qwen", about(image_part("white", image_format="BMP"))))


def test_bad_images_are_refused_with_the_fix(hostler, tmp_path):
    def refused(*parts):
        return refusal(hostler.chat("qwen", messages=about(*parts), **GREEDY))

    reply_to(hostler, "qwen", about(image_part("red")))
    pids = {worker["pid"] for worker in hostler.workers()}
    assert "Send a PNG, JPEG" in refused(part_of(b"no image"))
    assert "Send a PNG, JPEG" in refused(image_part("red", image_format="EPS"))
    assert "Send a PNG, JPEG" in refused({"type": "image_url", "image_url": {"url": f"data:,{tmp_path}/a.png"}})
    assert "fetches nothing" in refused({"type": "image_url", "image_url": {"url": f"{tmp_path}/a.png"}})
    assert "Scale it down" in refused(image_part(0, size=(8000, 8000), mode="1"))
    assert "Send 64 at most" in refused(*[image_part("red")] * 65)
    assert "context" in refused(*[image_part("red", size=(128, 128))] * 64)
    reply_to(hostler, "qwen", about(image_part("red"), text="A text may quote <|image_pad|>."))
    assert {worker["pid"] for worker in hostler.workers()} == pids


def test_minilm_gives_the_same_vectors_in_both_formats(hostler):
    def embed(name, texts):
        return hostler.http.post("/v1/embeddings", json={"model": name, "input": texts})

    mlx, gguf = (embed(name, DOCUMENTS).json() for name in ("embed:mlx", "embed:gguf"))
    assert mlx["usage"] == gguf["usage"]
    for ours, theirs in zip(mlx["data"], gguf["data"], strict=True):
        assert math.dist(ours["embedding"], theirs["embedding"]) < 0.005
    assert math.dist(mlx["data"][0]["embedding"], mlx["data"][1]["embedding"]) > 1

    tokens = hostler.http.post("/tokenize", json={"model": "embed:mlx", "content": DOCUMENTS[0], "add_special": True})
    assert embed("embed:mlx", tokens.json()["tokens"]).json()["data"] == mlx["data"][:1]
    assert embed("embed:mlx", "word " * 600).json()["error"]["code"] == "context_length_exceeded"
    assert "token ids from 0" in refusal(embed("embed:mlx", [10**6]))


def rerank(hostler, name, documents, **fields):
    body = {"model": name, "query": "French capital", "documents": documents, **fields}
    return hostler.http.post("/v1/rerank", json=body)


def test_a_reranker_puts_the_answer_first_in_both_formats(hostler):
    mlx, gguf = (rerank(hostler, name, DOCUMENTS).json() for name in ("rerank:mlx", "rerank:gguf"))
    assert [each["index"] for each in mlx["results"]] == [each["index"] for each in gguf["results"]] == [1, 2, 0]

    long = ["word " * 600, {"text": DOCUMENTS[1]}]
    assert rerank(hostler, "rerank:mlx", long, top_n=1).json()["results"] == mlx["results"][:1]
    assert "tokens" in refusal(rerank(hostler, "rerank:mlx", long, truncate=False))
    assert "must be a text" in refusal(rerank(hostler, "rerank:mlx", [{"image": "a.png"}]))


def test_a_decoder_reranks_by_the_probability_of_yes(hostler):
    scores = [each["relevance_score"] for each in rerank(hostler, "decoder", DOCUMENTS).json()["results"]]
    assert 1 > scores[0] > scores[1] > scores[2] > 0
    assert "tokens" in refusal(rerank(hostler, "decoder", ["word " * 600], truncate=False))


def test_whisper_answers_in_each_format(hostler):
    sdk = openai.OpenAI(base_url=f"{hostler.url}/v1", api_key="-", max_retries=0)

    def transcribe(**fields):
        return sdk.audio.transcriptions.create(model="whisper", file=("a.wav", silence(2)), **fields)

    assert transcribe().text == HEARD
    assert transcribe(response_format="text", language="en") == f"{HEARD}\n"
    assert transcribe(response_format="srt") == f"1\n00:00:00,000 --> 00:00:01,000\n{HEARD}\n\n"
    assert transcribe(response_format="vtt") == f"WEBVTT\n\n00:00:00.000 --> 00:00:01.000\n{HEARD}\n\n"
    verbose = transcribe(response_format="verbose_json")
    assert (verbose.language, verbose.duration, verbose.segments[0].end) == ("english", 2, 1)
    assert list(transcribe(stream=True))[-1].text == HEARD


def test_bad_recordings_are_refused_with_the_fix(hostler):
    def refused(audio, **fields):
        form = {"model": "whisper", **fields}
        return refusal(hostler.http.post("/v1/audio/transcriptions", data=form, files={"file": ("a.wav", audio)}))

    assert "Send WAV, MP3 or FLAC" in refused(b"no sound")
    assert "Send WAV, MP3 or FLAC" in refused(silence(1)[:20])
    assert "Send it in parts" in refused(silence(31 * 60, rate=1000))
    assert "such as `en`" in refused(silence(1), language="elvish")
    assert "from 0 to 1" in refused(silence(1), temperature="2")
    assert "can't generate text" in refusal(hostler.chat("whisper"))
