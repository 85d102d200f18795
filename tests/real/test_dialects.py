"""The other dialects on real engines, and their prompt caching on llama-server."""

import base64
import shutil
import subprocess

import pytest

from support import parrot, real, sdks
from support.harness import HELLO, free_port, listening, stop, wait_until
from support.sdks import WEATHER

pytestmark = pytest.mark.engines

SYSTEM = "You are an agent that reports the weather. " * 5
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def messages_turn(hostler, turn):
    """Sends one turn of an agent's session to /v1/messages, and returns its prompt and cached tokens."""
    history = []
    for n in range(turn + 1):
        used = [
            {"type": "thinking", "thinking": "Hm", "signature": ""},
            {"type": "tool_use", "id": f"t{n}", "name": "weather", "input": {"city": "Rome"}},
        ]
        result = {
            "type": "tool_result",
            "tool_use_id": f"t{n}",
            "content": [{"type": "text", "text": f"{n} degrees"}, PICTURE],
        }
        note = f"Note {n}." if n < turn else [{"type": "text", "text": f"Note {n}."}]
        history += [
            {"role": "assistant", "content": used},
            {"role": "user", "content": [result]},
            {"role": "system", "content": note},
        ]
    system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={turn * 7919}", SYSTEM)]
    usage = (
        sdks.for_anthropic(hostler)
        .messages.create(
            model="m",
            max_tokens=1,
            system=system,
            messages=[{"role": "user", "content": "Go."}, *history],
            tools=[{"name": "weather", "input_schema": WEATHER}],
        )
        .usage
    )
    return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


def responses_turn(hostler, turn):
    """The same as `messages_turn`, for /v1/responses."""
    items = [{"role": "developer", "content": SYSTEM}, {"role": "user", "content": "Go."}]
    for n in range(turn + 1):
        items += [
            {"type": "function_call", "call_id": f"t{n}", "name": "weather", "arguments": '{"city": "Rome"}'},
            {"type": "function_call_output", "call_id": f"t{n}", "output": f"{n} degrees"},
            {"role": "developer", "content": f"Note {n}."},
        ]
    tools = [{"type": "function", "name": "weather", "parameters": WEATHER}]
    usage = sdks.for_openai(hostler).responses.create(model="m", input=items, tools=tools, max_output_tokens=1).usage
    return usage.input_tokens, usage.input_tokens_details.cached_tokens


def ollama_turn(hostler, turn):
    """The same as `messages_turn`, for /api/chat. It has no count of cached tokens, so the metric gives that."""
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Go."}]
    for n in range(turn + 1):
        call = {"function": {"name": "weather", "arguments": {"city": "Rome"}}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": f"{n} degrees"},
            {"role": "system", "content": f"Note {n}."},
        ]
    cached, served = (hostler.metric(name) or 0 for name in ("cached_prompt_tokens_total", "requests_total"))
    reply = sdks.for_ollama(hostler).chat("m", messages, tools=sdks.TOOLS, options={"num_predict": 1})
    assert hostler.metric("requests_total") == served + 1
    return reply.prompt_eval_count, hostler.metric("cached_prompt_tokens_total") - cached


@pytest.fixture(scope="module")
def hostler(shared_lab):
    return shared_lab.hostler(models={"m": real.chat_variant("llama-server", context=4096)})


@pytest.mark.parametrize("take_turn", [messages_turn, responses_turn, ollama_turn])
def test_ten_turns_keep_the_prompt_cache(hostler, take_turn):
    turns = [take_turn(hostler, turn) for turn in range(10)]
    shares = [cached / earlier for (earlier, _), (_, cached) in zip(turns, turns[1:], strict=False)]  # noqa: RUF007
    print(f"least share of the previous prompt that was cached: {min(shares):.3f}")
    assert min(shares) >= 0.9
    assert turns[-1][0] > turns[0][0] + 400  # the calls and their results are really in the prompt


def test_an_image_goes_to_the_variant_that_sees_in_each_dialect(lab):
    seeing = {"source": f"{real.model('parrot-vision')}/{real.PARROT_GGUF}", "engine": real.need("llama-server")}
    hostler = lab.hostler(
        models={"m": {"context": 1024, "variants": [real.parrot_variant("llama-cpp-python"), seeing]}}
    )
    data = base64.b64encode(b"P6 2 2 255 " + bytes(range(12))).decode()
    url = f"data:image/png;base64,{data}"
    source = {"type": "base64", "media_type": "image/png", "data": data}
    text_only = hostler.chat(messages=[{"role": "user", "content": ""}]).json()["usage"]["prompt_tokens"]
    for path, name, message in (
        ("/v1/chat/completions", "messages", {"content": [{"type": "image_url", "image_url": {"url": url}}]}),
        ("/v1/messages", "messages", {"content": [{"type": "image", "source": source}]}),
        ("/v1/responses", "input", {"content": [{"type": "input_image", "image_url": url}]}),
        ("/api/chat", "messages", {"images": [data]}),
    ):
        before = hostler.metric("prompt_tokens_total")
        reply = hostler.http.post(path, json={"model": "m", name: [{"role": "user", **message}], "stream": False})
        assert parrot.ANSWER in reply.text
        assert hostler.metric("prompt_tokens_total") - before > text_only
    assert "vision" in sdks.for_ollama(hostler).show("m").capabilities


def test_a_real_ollama_is_attached(lab):
    if not shutil.which("ollama"):
        real.lacking("ollama is not on PATH")
    port = free_port()
    env = lab.env | {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    lab.stack.callback(stop, subprocess.Popen(["ollama", "serve"], env=env))
    wait_until(lambda: listening(port))
    (lab.folder / "Modelfile").write_text(f"FROM {real.model(real.Q8)}\n")
    subprocess.run(["ollama", "create", "smol"], cwd=lab.folder, env=env, check=True, capture_output=True)
    hostler = lab.hostler(servers={"box": f"http://127.0.0.1:{port}"})
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in hostler.chat("smol", messages=question, temperature=0, max_tokens=12).text
    with sdks.for_anthropic(hostler).messages.stream(model="smol", messages=HELLO, max_tokens=3) as stream:
        assert stream.get_final_message().usage.output_tokens == 3
    responses = sdks.for_openai(hostler).responses
    options = {"num_predict": 3, "temperature": 0}
    assert responses.create(model="smol", input="Hi", max_output_tokens=3, temperature=0).output_text
    assert sdks.for_ollama(hostler).chat("smol:latest", HELLO, options=options, think=False).eval_count == 3


def test_capabilities(lab):
    models = {"p": real.parrot_variant("llama-server"), "e": real.model(real.EMBEDDER)}
    sdk = sdks.for_ollama(lab.hostler(models=models))
    assert (sdk.show("p").capabilities, sdk.show("e").capabilities) == (
        ["completion", "tools", "thinking"],
        ["embedding"],
    )
    assert len(sdk.embed("e", ["a", "b"]).embeddings[1]) == 384
