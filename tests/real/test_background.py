"""Background replies on real engines are paused with their caches, and say what they would have said."""

import pytest

from support import real
from support.harness import text_of, wait_until

pytestmark = pytest.mark.engines

STORY = [{"role": "user", "content": "Tell me about the horse. " * 20}]
TOKENS = 1200


@pytest.mark.parametrize("engine", real.CHAT_ENGINES)
def test_a_paused_reply_is_restored_and_whole(lab, later, engine):
    args = [*real.ON_ONE_THREAD[engine], *real.IN_FLOAT32[engine]]
    variant = real.miniature_variant("Llama-3.1-8B", engine, context=2048, speculate="off", args=args, parallel=1)
    hostler = lab.hostler(models={"m": variant})
    fields = {"messages": STORY, "temperature": 0, "max_tokens": TOKENS}
    reply = later(hostler.chat, **fields, service_tier="flex")
    wait_until(
        lambda: any(each["output_chunks"] > 50 for each in hostler.http.get("/hostler/requests").json()["running"])
    )
    assert hostler.chat(max_tokens=4).is_success
    assert reply.result().json()["usage"]["completion_tokens"] == TOKENS
    record = hostler.requests()[-1]
    assert [each["outcome"] for each in record["attempts"]] == ["paused", "ok"]
    assert record["attempts"][1]["cached_tokens"] >= record["prompt_tokens"] + 49
    assert text_of(reply.result()) == text_of(hostler.chat(**fields))


def test_a_reply_that_fills_the_shared_context_makes_room(lab, later):
    args = [*real.ON_ONE_THREAD["llama-server"], *real.IN_FLOAT32["llama-server"]]
    hostler = lab.hostler(models={"m": real.miniature_variant("Llama-3.1-8B", "llama-server", context=2048, args=args)})
    # From this, Hostler learns how many tokens a prompt's bytes make.
    hostler.chat(messages=STORY, max_tokens=1)
    reply = later(hostler.chat, messages=STORY, temperature=0, max_tokens=TOKENS, service_tier="flex")
    wait_until(lambda: any(each["output_chunks"] for each in hostler.http.get("/hostler/requests").json()["running"]))
    assert hostler.chat(messages=[{"role": "user", "content": "x" * 1600}], max_tokens=4).is_success
    assert reply.result().json()["usage"]["completion_tokens"] == TOKENS
    assert [each["outcome"] for each in hostler.requests()[-1]["attempts"]] == ["paused", "ok"]
