"""Conversations outlive their workers."""

import base64
import shutil
import stat

import pytest

from support import parrot, real
from support.harness import wait_until

pytestmark = pytest.mark.engines


def conversation(name, turns=1):
    """A conversation's messages up to the user's last turn. Each name gives a different one."""
    said = [{"role": "user", "content": f"{name} " * 100}, {"role": "assistant", "content": "Yes."}] * turns
    return [{"role": "system", "content": "Be brief."}, *said[:-1]]


def cached(hostler, name, turns=1):
    """Sends a turn of a conversation, and returns how many of its prompt tokens came from a cache."""
    reply = hostler.chat(messages=conversation(name, turns), temperature=0).json()
    assert reply["choices"][0]["message"]["content"] == parrot.ANSWER
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def folder(lab):
    """Where the saved caches are."""
    return lab.home / ".cache/hostler/caches"


def unload(hostler):
    hostler.http.post("/hostler/unload", json={"model": "m"})


@pytest.mark.parametrize("engine", real.CHAT_ENGINES)
def test_conversations_come_back_after_an_unload_and_after_a_restart(lab, engine):
    names = "a" if engine == "llama-cpp-python" else "abc"  # it holds one
    models = {"m": real.parrot_variant(engine, context=4096)}
    hostler = lab.hostler(models=models)
    assert all(cached(hostler, name) < 50 for name in names)
    unload(hostler)
    assert all(cached(hostler, name, 2) > 200 for name in names)
    hostler.process.terminate()
    hostler.process.wait(20)
    assert len(list(folder(lab).glob("*.kv"))) == len(names)  # each has replaced its earlier self
    assert {stat.S_IMODE(each.stat().st_mode) for each in (folder(lab), *folder(lab).iterdir())} == {0o700, 0o600}
    hostler = lab.hostler(models=models)
    assert all(cached(hostler, name, 3) > 400 for name in names)


def test_a_restored_cache_gives_the_same_reply_on_a_real_model(lab):
    hostler = lab.hostler(models={"m": real.chat_variant("llama-server", context=512)})
    messages = [
        {"role": "system", "content": "My horse is called Thunder. " * 5},
        {"role": "user", "content": "What is my horse called?"},
    ]
    hostler.chat(messages=messages, max_tokens=1)
    unload(hostler)
    reply = hostler.chat(messages=messages, max_tokens=20, temperature=0).json()
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 40
    assert "Thunder" in reply["choices"][0]["message"]["content"]


def test_a_long_system_prompt_is_read_once_for_all_of_a_workers_conversations(lab):
    hostler = lab.hostler(models={"m": real.parrot_variant("llama-server", context=16384)})
    system = {"role": "system", "content": "x" * 3000}
    for name, least in (("a", 0), ("b", 3000), ("a", 3200), ("b", 3200)):
        usage = hostler.chat(messages=[system, conversation(name)[1]]).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= least


def test_conversations_that_overflow_llama_servers_pool_take_turns_through_the_disk(lab):
    hostler = lab.hostler(models={"m": real.parrot_variant("llama-server", context=2048)})
    assert [cached(hostler, name * 11) < 50 for name in "ab"] == [True, True]
    unload(hostler)
    for name in "abab":
        assert cached(hostler, name * 11) > 1200


def test_a_model_with_a_projector_saves_its_conversations_with_their_images(lab):
    real.need_current_slot_files("llama-server")
    source = f"{real.model('parrot-vision')}/{real.PARROT_GGUF}"
    hostler = lab.hostler(models={"m": {"source": source, "engine": "llama-server", "context": 8192}})
    # Bytes after the pixels make the file large, and change nothing of the picture.
    data = base64.b64encode(b"P6 2 2 255 " + bytes(2**20)).decode()
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}]}
    with_image = [image, {"role": "assistant", "content": "Yes."}, *conversation("b")[1:]]
    cached(hostler, "a")
    prompt_tokens = hostler.chat(messages=with_image).json()["usage"]["prompt_tokens"]
    assert cached(hostler, "a") > 200
    assert hostler.http.get("/hostler/requests").json()["requests"][-1]["cache_source"] == "memory"
    unload(hostler)
    assert cached(hostler, "a", 2) > 200
    usage = hostler.chat(messages=[*with_image, *conversation("b", 2)[2:]]).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= prompt_tokens - 4


def flip_a_byte(lab):
    (file,) = wait_until(lambda: list(folder(lab).glob("*.json")))
    data = bytearray(file.with_suffix(".kv").read_bytes())
    data[-100] ^= 1
    file.with_suffix(".kv").write_bytes(data)


def spoil_the_note(lab):
    wait_until(lambda: list(folder(lab).glob("*.json")))[0].write_text("{")


def make_it_unwritable(lab):
    wait_until(lambda: list(folder(lab).glob("*.json")))
    shutil.rmtree(folder(lab))
    folder(lab).touch()


def clear(lab):
    wait_until(lambda: list(folder(lab).glob("*.json")))
    assert "Deleted 1 saved" in lab.command("caches", "--clear").stdout


@pytest.mark.parametrize("harm", [flip_a_byte, spoil_the_note, make_it_unwritable, clear])
def test_a_lost_cache_costs_only_a_cold_prefill(lab, harm):
    hostler = lab.hostler(models={"m": real.parrot_variant("llama-server", context=4096)})
    cached(hostler, "a")
    unload(hostler)
    harm(lab)
    assert cached(hostler, "a", 2) < 50
    unload(hostler)
    assert hostler.metric("retries_total") == 0


def test_other_settings_have_other_caches_and_they_can_be_turned_off(lab):
    hostler = lab.hostler(models={"m": real.parrot_variant("llama-server", context=4096)})
    cached(hostler, "a")
    models = {"m": real.parrot_variant("llama-server", context=4096, kv_bits=8)}
    hostler.reconfigure(models=models)
    assert cached(hostler, "a", 2) < 50
    wait_until(lambda: list(folder(lab).glob("*.json")))
    hostler.reconfigure(models=models, saved_caches=0)
    unload(hostler)
    assert cached(hostler, "a", 3) < 50
    assert len(list(folder(lab).glob("*.kv"))) == 1
