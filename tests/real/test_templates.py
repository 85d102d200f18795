"""Ordinary histories work on real chat templates, on the real engines. `--all-templates` tests every shipped one."""

import json
import re
from pathlib import Path

import pytest

from hostler_backends.protocol.history import normalize_history
from hostler_backends.protocol.template_rules import TemplateRules
from support import histories, real, templates
from support.harness import free_port
from support.histories import ANSWER, ASK, CORPUS, IMAGE, said, words_in

pytestmark = pytest.mark.engines

CHAT = "/v1/chat/completions"
GEMMA_2 = "google-gemma-2-2b-it"
GPT_OSS = "openai-gpt-oss-120b"
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
MISTRAL_SMALL = "Mistral-Small-3.2-24B-Instruct-2506"
QWEN = "Qwen3.5-4B"
FAMILIES = [
    GEMMA_2,
    GPT_OSS,
    MINISTRAL,
    MISTRAL_SMALL,
    QWEN,
    "GLM-4.7-Flash",
    "LFM2.5-Instruct",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "google-gemma-4-31B-it",
    "meta-llama-Llama-3.1-8B-Instruct",
    "unsloth-mistral-Devstral-Small-2507",
]

# docs/templates.md has the reason for each of these.
FOR_SPEECH = [
    "MiniMaxAI-MiniMax-Music3-tts",
    "Zyphra-ZONOS3-Mini-tts",
    "hexgrad-Kokoro-82M-tts",
    "n4ze3m-tiny-voca-tts",
]
FAILING = ["google-translategemma-4b-it"]
FAILING_IN_PYTHON = [
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "fireworks-ai-llama-3-firefunction-v2",
    "llama-cpp-deepseek-r1",
]
FAILING_HISTORIES = {GPT_OSS: {"text beside an earlier call"}}
FRAGILE = "{% for m in messages %}{{ m.content }}{% if m.content == 'Break.' %}{{ m.no.such() }}{% endif %}{% endfor %}"


def pytest_generate_tests(metafunc):
    if metafunc.function is not test_a_template_takes_every_history_in_every_api:
        return
    cases = [(name, "llama-server") for name in FAMILIES]
    cases += [(name, "llama-cpp-python") for name in (GEMMA_2, GPT_OSS, MINISTRAL, QWEN)]
    if metafunc.config.getoption("--all-templates"):
        names = sorted({*FAMILIES, *templates.shipped_names()} - {*FOR_SPEECH})
        cases = [(name, engine) for name in names for engine in real.CHAT_ENGINES]
    metafunc.parametrize(("name", "engine"), cases)


async def test_a_template_takes_every_history_in_every_api(name, engine):
    failures = {}
    async with templates.worker_with(name, engine) as worker:
        for title, history in CORPUS.items():
            for path, body in histories.requests(title).items():
                prompt = await templates.prompt_for(worker, path, body)
                prints_parts = re.search(r"type\W+text\W+text\W+X|X\w\d\W+type\W+text", prompt)
                if prints_parts or not words_in(history) <= words_in(prompt):
                    failures[title] = (path, prompt[-300:])
    if name in FAILING or (name in FAILING_IN_PYTHON and engine != "llama-server"):
        assert failures, "It works now. Take it off the list, here and in docs/templates.md."
    else:
        assert failures.keys() == FAILING_HISTORIES.get(name, set()), failures


def test_the_manual_lists_each_template_that_fails():
    manual = (Path(__file__).parents[2] / "docs/templates.md").read_text()
    names = [*FOR_SPEECH, *FAILING, *FAILING_IN_PYTHON, *FAILING_HISTORIES]
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("name", [GEMMA_2, MINISTRAL])
async def test_a_turns_prompt_begins_with_the_last_ones(name):
    history = []
    last_prompt = ""
    async with templates.worker_with(name, "llama-server") as worker:
        for turn in CORPUS.values():
            if turn[-1]["role"] == "assistant":
                continue
            history += turn
            prompt = await templates.prompt_for(worker, CHAT, {"messages": history})
            assert prompt.startswith(last_prompt)
            assert words_in(prompt) == words_in(history)
            last_prompt = prompt
            history.append(ANSWER)


@pytest.mark.parametrize("engine", ["llama-server", "llama-cpp-python"])
async def test_an_empty_last_reply_leaves_the_prompt_as_it_is_without_it(engine):
    async with templates.worker_with(QWEN, engine) as worker:
        plain = await templates.prompt_for(worker, CHAT, {"messages": [ASK]})
        assert words_in(plain) == words_in(ASK)
        assert await templates.prompt_for(worker, CHAT, {"messages": CORPUS["an empty reply last"]}) == plain


@pytest.mark.parametrize("engine", real.CHAT_ENGINES)
async def test_a_tool_needs_no_description(engine):
    tool = {"type": "function", "function": {"name": "Xt1", "parameters": {"type": "object", "properties": {}}}}
    async with templates.worker_with(GPT_OSS, engine) as worker:
        assert "Xt1" in await templates.prompt_for(worker, CHAT, {"messages": [ASK], "tools": [tool]})


@pytest.mark.parametrize("engine", real.CHAT_ENGINES)
async def test_a_taught_template_describes_the_tools_when_a_call_begins_the_history(engine):
    body = histories.requests("a call and its result")[CHAT] | {"messages": histories.STEP}
    async with templates.worker_with("microsoft-Phi-3.5-mini-instruct", engine) as worker:
        assert "Tells the time." in await templates.prompt_for(worker, CHAT, body)


def test_a_template_that_fails_on_a_request_is_no_failure_of_the_worker(lab):
    hostler = lab.hostler(models={"m": real.parrot_variant("llama-server", args=["--chat-template", FRAGILE])})
    reply = hostler.chat(messages=[said("user", "Break.")], max_tokens=1)
    assert reply.status_code == 400, reply.text


async def test_a_strict_template_takes_a_tools_image_for_a_model_that_sees():
    async with templates.worker_with(MINISTRAL, "llama-server") as worker:
        rules = TemplateRules(sees_images=True, refused=worker.adapter.refused_shapes)
        messages = json.dumps(normalize_history(CORPUS["an image in a result"], rules))
        # The parrot has no projector. With one, llama-server puts a text in the image's place in the same way.
        messages = messages.replace(json.dumps(IMAGE), json.dumps(*histories.parts("Xi1")))
        assert "[INST]Xi1[/INST]" in await templates.render(worker, {"messages": json.loads(messages)})


MINISTRAL_REFUSED = [
    "a user message after a result",
    "two user messages",
    "a greeting first",
    "a system message in mid-history",
    "an image in a result",
]
ENGINES_REFUSED = ["broken arguments", "null call ids", "two assistant messages last"]


def assert_all_are_answered(hostler, titles):
    for title in titles:
        for path, body in histories.requests(title).items():
            reply = hostler.http.post(path, json={"model": "m", **body})
            assert reply.status_code == 200, (title, path, reply.text)


@pytest.mark.parametrize(
    ("name", "engine", "titles"),
    [
        (MINISTRAL, "llama-server", MINISTRAL_REFUSED),
        (MISTRAL_SMALL, "llama-server", ["a call and its result"]),
        (QWEN, "llama-server", ["a call without a user message"]),
        *((GEMMA_2, engine, ["a system message", *ENGINES_REFUSED]) for engine in real.CHAT_ENGINES),
    ],
)
def test_hostler_probes_a_worker_that_it_starts_and_the_model_answers(lab, name, engine, titles):
    hostler = lab.hostler(models={"m": templates.parrot_with(name, engine)})
    assert_all_are_answered(hostler, titles)
    assert hostler.whole_log().count("for its chat template, Hostler rewrites") == 1


def test_an_attached_llama_server_is_probed_and_again_when_it_comes_back_with_another_template(lab):
    port = free_port()
    with templates.llama_server_with(QWEN, port):
        hostler = lab.hostler(servers={"box": f"http://127.0.0.1:{port}"})
        assert_all_are_answered(hostler, ["a call without a user message"])
    with templates.llama_server_with(MINISTRAL, port):
        hostler.chat(messages=[said("user", "a"), said("user", "b")], max_tokens=1)
        assert_all_are_answered(hostler, MINISTRAL_REFUSED[:2])
