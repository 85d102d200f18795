"""The official SDKs run a tool loop on a hybrid and a sliding-window miniature, on each real engine."""

import json

import pytest

from support import callers, real, sdks
from support.miniatures import WINDOW

pytestmark = pytest.mark.engines

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
FORECAST = "Sun all day. " * (WINDOW // 10)  # It alone is longer than a sliding window.
MOST_TURNS = 3


@pytest.fixture(scope="module", params=real.CHAT_ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def hostler(engine, shared_lab):
    models = {name: real.miniature(name, engine, kind="callers") for name in callers.NAMES}
    defaults = {"engine": engine, "context": 4096, "args": real.ON_ONE_THREAD[engine]}
    hostler = shared_lab.hostler(models=models, defaults=defaults)
    yield hostler
    hostler.process.terminate()


def openai_loop(hostler, model, stream):
    """Runs tools until the model answers. Returns the calls, the answer, and each turn's prompt and cached tokens."""
    completions = sdks.for_openai(hostler).chat.completions
    tool = {"name": "weather", "parameters": sdks.WEATHER}
    messages = [QUESTION]
    calls = []
    usages = []
    for _ in range(MOST_TURNS):
        fields = {"model": model, "messages": messages, "tools": [{"type": "function", "function": tool}]}
        fields |= {"temperature": 0, "max_tokens": 50}
        if stream:
            with completions.stream(**fields, stream_options={"include_usage": True}) as events:
                reply = events.get_final_completion()
        else:
            reply = completions.create(**fields)
        usages.append((reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens))
        (choice,) = reply.choices
        if choice.finish_reason != "tool_calls":
            assert choice.finish_reason == "stop"
            return calls, choice.message.content, usages
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            calls.append((call.function.name, json.loads(call.function.arguments)))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": FORECAST})
    pytest.fail(f"The model never answered. It called {calls}.")


def anthropic_loop(hostler, model, stream):
    """The same as `openai_loop`, through Anthropic's SDK."""
    sdk = sdks.for_anthropic(hostler)
    messages = [QUESTION]
    calls = []
    usages = []
    for _ in range(MOST_TURNS):
        fields = {"model": model, "messages": messages, "tools": [{"name": "weather", "input_schema": sdks.WEATHER}]}
        fields |= {"extra_body": {"temperature": 0}, "max_tokens": 50}
        if stream:
            with sdk.messages.stream(**fields) as events:
                reply = events.get_final_message()
        else:
            reply = sdk.messages.create(**fields)
        cached = reply.usage.cache_read_input_tokens
        usages.append((reply.usage.input_tokens + cached, cached))
        if reply.stop_reason != "tool_use":
            assert reply.stop_reason == "end_turn"
            return calls, "".join(block.text for block in reply.content), usages
        uses = [block for block in reply.content if block.type == "tool_use"]
        calls += [(use.name, use.input) for use in uses]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": FORECAST} for use in uses]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    pytest.fail(f"The model never answered. It called {calls}.")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("loop", [openai_loop, anthropic_loop])
@pytest.mark.parametrize("model", callers.NAMES)
def test_an_sdk_runs_a_call_and_gets_the_answer(hostler, engine, model, loop, stream):
    real.load_miniature(hostler, model, engine)
    calls, answer, usages = loop(hostler, model, stream)
    assert (calls, answer) == ([("weather", {"city": "Paris"})], callers.ANSWER)
    (first_prompt, _), (second_prompt, second_cached) = usages
    assert second_prompt > first_prompt + len(FORECAST)  # Each of the result's characters is a token.
    assert second_cached >= first_prompt
