"""Speculation on the real engines changes no reply, and leaves usage, resume and saved caches right."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import real
from support.agent_session import prose
from support.harness import config_text, text_of

pytestmark = pytest.mark.engines

LLAMA = "Llama-3.1-8B"
HYBRID = "Qwen3.5-27B"
CHAT = [{"role": "user", "content": prose("chat", 300)}]
TOKENS = 160


def variant(family, engine, speculate, **settings):
    """A miniature that speculates with a kind, or with another miniature as its draft."""
    real.need_current_slot_files(engine)
    if speculate not in ("auto", "off", "mtp"):
        speculate = real.miniature(speculate, engine)
    args = real.IN_FLOAT32[engine] + real.ON_ONE_THREAD[engine]
    return real.miniature_variant(family, engine, speculate=speculate, args=args, **{"context": 4096, **settings})


def ask(hostler, model="m", messages=CHAT, max_tokens=TOKENS, **fields):
    return hostler.chat(model, messages=messages, max_tokens=max_tokens, **{"temperature": 0, **fields})


# A model that drafts for itself guesses every token, and another family's guesses are nearly all wrong.
@pytest.mark.parametrize(
    ("family", "engine", "speculate"),
    [
        (LLAMA, "llama-server", "auto"),
        (HYBRID, "llama-server", "auto"),
        ("gemma-3-4b", "llama-server", "auto"),
        (HYBRID, "llama-server", "mtp"),
        (LLAMA, "llama-server", LLAMA),
        (LLAMA, "mlx-lm", LLAMA),
        (LLAMA, "mlx-lm", "Qwen3-8B"),
    ],
)
def test_a_reply_is_the_same_when_drafted_restored_and_resumed(lab, family, engine, speculate):
    hostler = lab.hostler(models={"m": variant(family, engine, speculate), "plain": variant(family, engine, "off")})
    tokens = TOKENS if engine == "llama-server" else 24
    plain = ask(hostler, "plain", max_tokens=tokens)

    # N-grams have nothing to draft from until the worker has written this reply once.
    replies = [ask(hostler, max_tokens=tokens) for _ in range(2)]
    for reply in replies:
        assert text_of(reply) == text_of(plain)
        assert reply.json()["usage"]["completion_tokens"] == tokens
    if engine == "llama-server":
        assert replies[-1].json()["timings"]["draft_n"] > 0
    assert hostler.metric("generation_tokens_total", model="m") == 2 * tokens

    hostler.http.post("/hostler/unload", json={"model": "m"})
    turn = [*CHAT, {"role": "assistant", "content": text_of(plain)}, {"role": "user", "content": "Go on."}]
    restored = ask(hostler, messages=turn, max_tokens=tokens)
    assert text_of(restored) == text_of(ask(hostler, "plain", turn, tokens))
    assert restored.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 300

    (worker,) = [each for each in hostler.workers("ready") if each["model"] == "m"]
    assert worker["speculate"] != "off"
    text = ""
    with hostler.stream("m", messages=CHAT, max_tokens=8 * tokens, temperature=0) as stream:
        for line in stream.iter_lines():
            if line.startswith("data: {") and (piece := json.loads(line[6:])["choices"][0]["delta"].get("content")):
                if not text:
                    os.kill(worker["pid"], signal.SIGKILL)
                text += piece
    assert text == text_of(ask(hostler, "plain", max_tokens=8 * tokens))
    hostler.logs(" resumes=1 ")


def test_many_slots_draft_at_once_in_a_pool_that_they_fill(lab):
    hostler = lab.hostler(models={"m": variant(LLAMA, "llama-server", "auto", parallel=16, context=2048)})
    messages = [{"role": "user", "content": "Hello"}]
    alone = text_of(ask(hostler, messages=messages))
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda _: ask(hostler, messages=messages), range(16)))
    assert {text_of(reply) for reply in replies} == {alone}
    assert hostler.metric("worker_starts_total") == 1


def test_drafted_tokens_have_their_logprobs(lab):
    hostler = lab.hostler(models={"m": variant(LLAMA, "llama-server", "auto")})
    first, drafted = (ask(hostler, logprobs=True).json() for _ in range(2))
    logprobs = [[each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]] for reply in (first, drafted)]
    assert drafted["timings"]["draft_n_accepted"] > 0
    assert logprobs[1] == pytest.approx(logprobs[0], abs=0.01)


def test_a_draft_on_mlx_changes_neither_a_seeds_reply_nor_a_schemas(lab):
    models = {"m": variant(LLAMA, "mlx-lm", "Qwen3-8B"), "plain": variant(LLAMA, "mlx-lm", "off")}
    hostler = lab.hostler(models=models)
    schema = {"type": "object", "properties": {"a": {"enum": ["x", "y"]}}, "required": ["a"]}
    for fields in (
        {"seed": 7, "temperature": 1, "frequency_penalty": 1},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
    ):
        drafted, plain = (text_of(ask(hostler, model, CHAT, 16, **fields)) for model in models)
        assert drafted == plain


def test_tuning_tries_each_kind_and_a_running_hostler_takes_the_winner(lab):
    models = {"m": variant(HYBRID, "llama-server", "auto", env={"TEXT": "$${NOT_A_VARIABLE}"})}
    hostler = lab.hostler(models=models)
    ask(hostler, max_tokens=1)
    (lab.folder / "config.yaml").write_text(config_text(models=models, listen=hostler.url))
    quick = ("--rounds", 1, "--output-tokens", 16, "--prompt-tokens", 1)
    done = lab.command("bench", "m", "--tune", "--config", "config.yaml", "--json", *quick)
    assert done.returncode == 0, done.stderr
    (tuning,) = json.loads(done.stdout)["tunings"]
    assert [trial["speculate"] for trial in tuning["trials"]] == ["off", "ngram", "mtp"]
    for trial in tuning["trials"]:
        assert list(trial["tokens_per_second"]) == ["edit x1", "edit x4", "prose x1", "prose x4"]
    assert hostler.workers("ready") == []
    assert hostler.status()["models"][0]["variants"][0]["speculate"] == tuning["speculate"]
    stored = json.loads((lab.home / ".local/state/hostler/bench.json").read_text())
    assert stored["tunings"] == {tuning["key"]: tuning}


def test_tuning_says_why_a_variant_has_nothing_to_try(lab):
    done = lab.command("bench", Path(real.miniature(HYBRID, "mlx-lm")), "--tune")
    assert done.returncode == 1
    assert "mlx-lm has no way to speculate with it" in done.stderr
