"""Random histories of conversations, edits, swaps and kills: every greedy reply is that of a cold run."""

import os
import random
import signal

import pytest
from hypothesis import settings

from support import real
from support.agent_session import prose
from support.families import FAMILIES
from support.harness import text_of, wait_until

pytestmark = pytest.mark.engines

IS_FUZZING = not settings().derandomize
# One family of each kind of cache, or all of them with `make fuzz`.
KINDS = ["Llama-3.1-8B", "gemma-3-4b", "Qwen3.5-35B-A3B", "Nemotron-3-Nano-30B-A3B", "GLM-4.7-Flash"]
STEPS = 24
REPLY_TOKENS = 6
# Two of these conversations fill the context, and there are more of them than slots.
CONTEXT = 1024
LONGEST = 600
SYSTEM_PROMPTS = [prose("first", 200), prose("second", 30)]


def cold_llama_server(hostler):
    """The replies of a second worker, which is told to reuse nothing."""
    options = {"max_tokens": REPLY_TOKENS, "temperature": 0, "cache_prompt": False}
    return lambda messages: text_of(hostler.chat("cold", messages=messages, **options))


def cold_mlx(folder):
    """The replies of mlx-lm itself, with none of Hostler's code."""
    import mlx_lm

    model, tokenizer = mlx_lm.load(folder)

    def reply(messages):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return mlx_lm.generate(model, tokenizer, prompt, max_tokens=REPLY_TOKENS)

    return reply


def next_prompt(chance, conversations):
    """Returns the messages of a new conversation, or of a change to one. Each of those ends with a reply."""
    said = {"role": "user", "content": prose(chance.random(), chance.choice([5, 40, 150]))}
    if not conversations or chance.random() < 0.15:
        return [{"role": "system", "content": chance.choice(SYSTEM_PROMPTS)}, said]
    earlier = chance.choice(conversations[-4:])
    change = chance.choice(["turn", "turn", "other reply", "again", "edit"])
    if change == "edit" or len(str(earlier)) > LONGEST:
        return [*earlier[: chance.randrange(1, len(earlier), 2)], said]
    if change == "again":
        return earlier[:-1]
    if change == "other reply":
        return [*earlier[:-1], {"role": "assistant", "content": "Done."}, said]
    return [*earlier, said]


@pytest.mark.hypothesis
@pytest.mark.parametrize("engine", ["llama-server", "mlx-lm"])
@pytest.mark.parametrize("family", FAMILIES if IS_FUZZING else KINDS)
def test_a_cache_never_changes_a_reply(lab, family, engine):
    real.need_current_slot_files(engine)
    seed = random.randrange(2**32) if IS_FUZZING else family
    chance = random.Random(seed)
    args = real.IN_FLOAT32[engine] + real.ON_ONE_THREAD[engine]
    variant = real.miniature_variant(family, engine, context=CONTEXT, parallel=2, args=args)
    hostler = lab.hostler(models={"m": variant, "cold": {**variant, "context": CONTEXT + 1, "kv_bits": 16}})
    cold = cold_mlx(variant["source"]) if engine == "mlx-lm" else cold_llama_server(hostler)
    swap_at, kill_at = chance.sample(range(4, STEPS - 2), 2)
    conversations = []
    for step in range(STEPS):
        if step == swap_at:
            hostler.http.post("/hostler/unload", json={"model": "m"})
        if step == kill_at:
            os.kill(next(each["pid"] for each in hostler.workers() if each["model"] == "m"), signal.SIGKILL)
            wait_until(lambda: hostler.metric("worker_failures_total"))
        messages = next_prompt(chance, conversations)
        reply = text_of(hostler.chat(messages=messages, max_tokens=REPLY_TOKENS, temperature=0))
        assert reply == cold(messages), f"seed {seed}, step {step}"
        conversations.append([*messages, {"role": "assistant", "content": reply}])
    records = [each for each in hostler.http.get("/hostler/requests").json()["requests"] if each["model"] == "m"]
    assert sum(each["cached_tokens"] for each in records) > sum(each["prompt_tokens"] for each in records) / 4
    assert "disk" in {each["cache_source"] for each in records} or IS_FUZZING
