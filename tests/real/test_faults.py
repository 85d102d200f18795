"""Deaths, freezes and clients that leave, on each real engine."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from support import parrot, real
from support.harness import alive, events_of, wait_until
from support.sdks import TOOLS
from support.wire import connect, request

pytestmark = pytest.mark.engines

TOKENS = 3000
# Each takes some seconds to read on two cores.
LONG_PROMPT = {"llama-server": 900, "llama-cpp-python": 900, "mlx-lm": 24}


@pytest.fixture(scope="module", params=real.CHAT_ENGINES)
def hostler(request, shared_lab):
    variant = real.parrot_variant(request.param, context=4096, stall_timeout="1s", preload=True)
    hostler = shared_lab.hostler(models={"m": variant})
    yield hostler
    hostler.process.terminate()


def summary(events):
    """What a resumed stream must share with an unbroken one: texts, usage, finish reason, number of ids and end."""
    *chunks, usage, done = events
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    texts = ["".join(delta.get(name) or "" for delta in deltas) for name in ("reasoning_content", "content")]
    counts = [usage["usage"][name] for name in ("prompt_tokens", "completion_tokens")]
    return texts, counts, chunks[-1]["choices"][0]["finish_reason"], len({chunk["id"] for chunk in chunks}), done


@pytest.mark.parametrize(
    ("fork", "number"),
    [("count forever", signal.SIGKILL), ("think forever", signal.SIGKILL), ("count forever", signal.SIGSTOP)],
)
def test_a_resumed_reply_is_exactly_the_unbroken_one(hostler, fork, number):
    # The stop string never comes, but it makes the engine hold text back, so that pieces are not tokens.
    fields = {"max_tokens": TOKENS, "logit_bias": parrot.take(fork), "stop": ["two!", "me!"], "temperature": 0}
    fields["stream_options"] = {"include_usage": True}
    unbroken = summary(events_of(hostler.chat(stream=True, **fields)))
    pid = hostler.ready()[0]["pid"]
    resumes = hostler.metric("resumes_total")
    with hostler.stream(**fields) as reply:
        pieces = reply.iter_text()
        text = ""
        while text.count("data:") < 20:
            text += next(pieces)
        os.kill(pid, number)
        text += "".join(pieces)
    assert hostler.metric("resumes_total") == resumes + 1
    assert summary(events_of(type("Reply", (), {"text": text}))) == unbroken
    assert unbroken[1][1] == TOKENS


@pytest.mark.parametrize("engine", real.CHAT_ENGINES)
def test_a_prefill_that_outlasts_the_stall_timeout_is_left_alone(lab, engine):
    hostler = lab.hostler(models={"m": real.chat_variant(engine, context=1024, stall_timeout="250ms", preload=True)})
    before = hostler.ready()
    body = {"model": "m", "prompt": "word " * LONG_PROMPT[engine], "max_tokens": 1}
    assert hostler.http.post("/v1/completions", json=body).status_code == 200
    assert hostler.metric("time_to_first_token_seconds_sum") > 0.25
    assert hostler.workers() == before


@pytest.mark.parametrize("engine", real.CHAT_ENGINES)
def test_a_client_that_leaves_stops_the_engine_and_a_killed_hostler_leaves_nothing(lab, engine):
    step = {"llama-server": ["--batch-size", 64], "llama-cpp-python": ["--n_batch", 64]}
    args = step.get(engine, ["--prefill-step-size", 8])
    variant = real.chat_variant(engine, context=8192, preload=True, args=args)
    hostler = lab.hostler(models={"m": variant})
    (before,) = hostler.ready()
    process = psutil.Process(before["pid"])

    for words in (8000, 1):  # in prefill, then decoding. Either would go on for minutes
        fields = {"messages": [{"role": "system", "content": "word " * words}], "logit_bias": {"2": -100}}
        with connect(hostler, request(stream=True, **fields)) as connection:
            wait_until(lambda: process.cpu_percent(0.2) > 50 if words > 1 else connection.recv(1))  # noqa: B023
        wait_until(lambda: process.cpu_percent(0.2) < 10, 20)
    assert hostler.workers() == [before]

    socket = next(Path(word) for word in process.cmdline() if word.endswith(".sock"))
    hostler.process.kill()
    wait_until(lambda: not alive(process.pid) and not socket.parent.exists())


def test_schema_streams_that_would_overfill_the_context_together_all_finish(lab, later):
    args = real.ON_ONE_THREAD["llama-server"]
    hostler = lab.hostler(models={"m": real.miniature_variant("Qwen3-8B", "llama-server", context=1024, args=args)})
    schema = {"type": "string", "minLength": 400}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}, "max_tokens": 300}
    prompts = [[{"role": "user", "content": letter * 80}] for letter in "abcd"]
    replies = [later(hostler.chat, stream=True, messages=prompt, **fields) for prompt in prompts]
    for reply in replies:
        *_, last, done = events_of(reply.result())
        assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    assert not hostler.metric("retries_total")


@pytest.mark.parametrize("engine", ["llama-server", "llama-cpp-python"])
def test_a_worker_that_freezes_before_a_restore_is_replaced_and_the_saved_cache_is_kept(lab, engine):
    variant = real.miniature_variant("Qwen3-8B", engine, stall_timeout=1, args=real.ON_ONE_THREAD[engine])
    hostler = lab.hostler(models={"m": variant})
    fields = {"messages": [{"role": "user", "content": "word " * 100}], "max_tokens": 5}
    hostler.chat(**fields)
    for route in ("unload", "load"):
        hostler.http.post(f"/hostler/{route}", json={"model": "m"})
    os.kill(hostler.ready()[0]["pid"], signal.SIGSTOP)
    assert hostler.chat(**fields).json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 450
    assert hostler.metric("worker_exits_total", reason="hung") == 1
    assert hostler.whole_log().count("could not restore") == 1


def test_a_long_call_that_llama_server_writes_in_silence_is_no_hang(lab):
    variant = real.miniature_variant("Qwen3-8B", "llama-server", context=8192, stall_timeout=0.5, speculate="off")
    hostler = lab.hostler(models={"m": variant | {"args": real.ON_ONE_THREAD["llama-server"], "preload": True}})
    before = hostler.ready()
    # It sends nothing for a token that is only the start of a character.
    fields = {"tools": TOOLS, "logit_bias": {"226": 100}, "max_tokens": 6000}
    hostler.chat(**fields)
    assert hostler.metric("request_duration_seconds_sum") > 0.5
    assert hostler.workers() == before


def test_a_model_file_that_has_been_deleted_is_unavailable(lab):
    file = lab.folder / "m.gguf"
    file.write_bytes(Path(real.miniature("Qwen3-8B", "llama-server")).read_bytes())
    hostler = lab.hostler(models={"m": str(file)})
    for route in ("load", "unload"):
        assert hostler.http.post(f"/hostler/{route}", json={"model": "m"}).status_code == 200
    file.unlink()
    error = hostler.chat().json()["error"]
    assert (error["code"], str(file) in error["message"]) == ("model_unavailable", True)
