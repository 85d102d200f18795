"""What takes more than one engine, or is one engine's own."""

import json
import math
import re
import shlex
import subprocess

import httpx
import openai
import psutil
import pytest

from hostler_backends.engines.engine import SAMPLING
from support import parrot, real
from support.harness import free_port, stop, text_of, wait_until
from support.real import END_OF_REPLY, QUESTION, QUESTION_TOKENS
from support.sdks import TOOLS

pytestmark = pytest.mark.engines


def sdk(hostler):
    return openai.OpenAI(base_url=f"{hostler.url}/v1", api_key="-", max_retries=0)


def test_one_name_serves_both_formats(lab):
    variants = [real.chat_variant("mlx-lm"), real.chat_variant("llama-server")]
    hostler = lab.hostler(models={"smol": {"prefer": ["gguf"], "context": 256, "variants": variants}})
    create = sdk(hostler).chat.completions.with_raw_response.create
    for name, kind in (("smol", "gguf"), ("smol:mlx", "mlx"), ("smol:gguf", "gguf"), ("smol:4bit", "mlx")):
        request = {"model": name, "messages": QUESTION, "temperature": 0, "max_tokens": 10}
        whole = create(**request)
        stream = create(**request, stream=True)
        assert whole.headers["x-hostler-format"] == stream.headers["x-hostler-format"] == kind
        assert whole.parse().model == name
        assert "Paris" in whole.parse().choices[0].message.content
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream.parse())
    for kind in ("mlx", "gguf"):
        assert hostler.metric("time_to_first_token_seconds_count", model="smol", format=kind) == 4
        assert hostler.metric("output_tokens_per_second_count", model="smol", format=kind) == 4

    refused = hostler.chat("smol:mlx", mirostat=2)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "unsupported")
    able = hostler.chat("smol", messages=QUESTION, max_tokens=1, tools=TOOLS[1:], logprobs=True)
    assert able.headers["x-hostler-format"] == "mlx"  # though GGUF is preferred


@pytest.mark.parametrize("engine", ["llama-server", "llama-cpp-python"])
def test_embeddings(lab, engine):
    hostler = lab.hostler(models={"e": {"source": real.model(real.EMBEDDER), "engine": real.need(engine)}})
    reply = sdk(hostler).embeddings.create(model="e", input=["a cat", "a kitten", "tax law"])
    cat, kitten, law = (item.embedding for item in reply.data)
    assert len(cat) == 384
    assert math.hypot(*cat) == pytest.approx(1, abs=0.001)
    assert math.dist(cat, kitten) < math.dist(cat, law)
    assert (reply.model, reply.usage.prompt_tokens) == ("e", 12)
    with pytest.raises(openai.BadRequestError) as refused:
        sdk(hostler).embeddings.create(model="e", input="word " * 600)
    assert refused.value.code == "context_length_exceeded"
    assert "can't generate text" in hostler.chat("e").json()["error"]["message"]


def test_rerank(lab):
    real.need("llama-server")
    hostler = lab.hostler(models={"r": real.model(real.RERANKER)})
    documents = ["Cats purr.", "Paris is the capital of France.", "Rust is a language."]
    reply = hostler.http.post("/v1/rerank", json={"model": "r", "query": "French capital", "documents": documents})
    assert (reply.json()["model"], reply.json()["results"][0]["index"]) == ("r", 1)


def test_several_choices_on_llama_server_have_their_usage_added_up(lab):
    hostler = lab.hostler(models={"m": real.chat_variant("llama-server", context=256)})
    reply = hostler.chat(messages=QUESTION, n=2, max_tokens=3, logit_bias={END_OF_REPLY: -100}).json()
    assert [choice["index"] for choice in reply["choices"]] == [0, 1]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (QUESTION_TOKENS, 6)
    several = {"model": "m", "prompt": ["Hi", "one two three"], "max_tokens": 1}
    usage = hostler.http.post("/v1/completions", json=several).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (4, 2)


def test_requests_that_overflow_llama_servers_shared_context_are_served_in_turn(lab, later):
    hostler = lab.hostler(models={"m": real.chat_variant("llama-server", context=256)})
    messages = [[{"role": "user", "content": f"{word} " * 150}] for word in ("cat", "dog", "cow")]
    replies = [later(hostler.chat, messages=each, max_tokens=20, logit_bias={END_OF_REPLY: -100}) for each in messages]
    assert [reply.result().json()["usage"]["completion_tokens"] for reply in replies] == [20] * 3
    assert hostler.metric("retries_total") == 0


def test_replies_that_outgrow_llama_servers_shared_context_are_tried_again_in_turn(lab, later):
    args = real.ON_ONE_THREAD["llama-server"]
    hostler = lab.hostler(models={"m": real.miniature_variant("Llama-3.1-8B", "llama-server", context=1024, args=args)})
    messages = [[{"role": "user", "content": word}] for word in ("cat", "dog", "cow")]
    replies = [later(hostler.chat, messages=each, max_tokens=700, temperature=0) for each in messages]
    assert [reply.result().json()["usage"]["completion_tokens"] for reply in replies] == [700] * 3
    assert hostler.metric("retries_total") >= 1
    assert hostler.metric("worker_starts_total") == 1


def test_a_prompt_goes_on_to_a_variant_with_enough_context(lab):
    variants = [real.chat_variant("llama-cpp-python", context=64), real.chat_variant("llama-server", context=256)]
    hostler = lab.hostler(models={"m": {"variants": variants}})
    assert hostler.chat(messages=[{"role": "user", "content": "word " * 100}], max_tokens=1).status_code == 200
    assert {worker["engine"] for worker in hostler.workers()} == {"llama-cpp-python", "llama-server"}


def test_a_real_llama_server_is_attached(lab):
    port = free_port()
    hostler = lab.hostler(servers={"box": {"url": f"http://127.0.0.1:{port}", "api_key": "sesame"}})
    assert hostler.model_names() == []
    options = f"--host 127.0.0.1 --port {port} --alias smol --api-key sesame --ctx-size 256 --log-disable"
    server = subprocess.Popen([real.need("llama-server"), "--model", real.model(real.Q8), *options.split()])
    lab.stack.callback(stop, server)
    wait_until(lambda: hostler.model_names() == ["smol"])
    for stream in (False, True, True):
        assert "Paris" in text_of(
            hostler.chat("smol:gguf", messages=QUESTION, temperature=0, max_tokens=12, stream=stream)
        )
    refused = hostler.chat("smol", messages=[{"role": "user", "content": "word " * 300}])
    assert refused.json()["error"]["code"] == "context_length_exceeded"
    assert hostler.metric("retries_total") == 0  # it closes connections that it said it would keep


def test_an_engine_that_cannot_start_is_quoted(lab):
    hostler = lab.hostler(models={"m": real.chat_variant("llama-server", args=["--no-such-flag"])})
    assert "--no-such-flag" in hostler.chat().json()["error"]["message"]


def test_a_repo_is_downloaded_and_the_printed_curl_line_gets_an_answer(lab):
    real.need("mlx-lm")
    real.model(real.MLX)  # shows that the hub can be reached
    hostler = lab.hostler("HuggingFaceTB/SmolLM2-135M-Instruct")
    log = hostler.logs("curl ")
    assert re.search(r"model\.safetensors: +100%", log)
    curl = shlex.split(re.search(r"curl .*", log)[0])
    reply = json.loads(subprocess.run([*curl, "--noproxy", "*"], capture_output=True, check=True).stdout)
    assert reply["model"] == "smollm2-135m-instruct"
    assert reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize(("args", "parallel"), [(["--decode-concurrency", 2], 2), (["--kv-bits", 8], 1)])
def test_the_status_shows_how_many_requests_mlx_really_batches(lab, args, parallel):
    hostler = lab.hostler(models={"m": real.parrot_variant("mlx-lm", context=256, preload=True, args=args)})
    assert hostler.ready()[0]["parallel"] == parallel


def test_mlx_reads_a_prompt_in_smaller_slices_while_others_decode_even_with_a_seed(lab):
    args = ["--prefill-step-size", 200, "--shared-step-size", 50]
    hostler = lab.hostler(
        models={"m": real.parrot_variant("mlx-lm", context=32768, parallel=2, preload=True, args=args)}
    )
    socket_path = next(word for word in psutil.Process(hostler.ready()[0]["pid"]).cmdline() if word.endswith(".sock"))

    def slices(letter):
        """The worker sends a comment for each, which Hostler doesn't pass on."""
        body = {"model": "m", "prompt": letter * 1000, "max_tokens": 1, "seed": 1, **SAMPLING}
        with httpx.Client(transport=httpx.HTTPTransport(uds=socket_path), timeout=60) as http:
            return http.post("http://localhost/v1/completions", json=body).text.count(": keepalive")

    assert 5 <= slices("a") <= 7
    with hostler.stream(logit_bias=parrot.take("count forever")):
        assert 20 <= slices("b") <= 22
        assert hostler.in_flight() == 1
