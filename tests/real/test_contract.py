"""One suite, unchanged, against each real engine, through the official SDK."""

import json
import os
import re
import signal
import socket

import openai
import pytest

from hostler_backends.engines.engine import SAMPLING
from support import real, sdks
from support.harness import events_of, text_of, wait_until
from support.parrot import take
from support.real import END_OF_REPLY, QUESTION, QUESTION_TOKENS

pytestmark = pytest.mark.engines

ENGINES = [*real.CHAT_ENGINES, *real.OTHER_BUILDS]
CONTEXT = 256  # llama-server has no smaller one
COUNTING = "1, 2, 3, 4,"
STRAY_BYTE = "122"  # 0xAC, which can't begin a character
QUOTE = "18"  # The token for ", which a model that is biased to it writes wherever the grammar lets it.
CLOSING_BRACE = "109"
TOO_HARD = {"type": "string", "pattern": r"^\d+(?=x)$"}  # no engine has lookaheads


@pytest.fixture(scope="module", params=ENGINES)
def hostler(request, shared_lab):
    hostler = shared_lab.hostler(models={"m": real.chat_variant(request.param, context=CONTEXT, preload=True)})
    hostler.engine = request.param
    hostler.sdk = sdks.for_openai(hostler)
    yield hostler
    hostler.process.terminate()


def ask(hostler, **fields):
    return hostler.sdk.chat.completions.create(**{"model": "m", "messages": QUESTION, "temperature": 0, **fields})


def complete(hostler, prompt=COUNTING, **fields):
    reply = hostler.http.post("/v1/completions", json={"model": "m", "prompt": prompt, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0], reply.json()["usage"]


def test_the_worker_is_a_child_process_of_the_named_engine(hostler):
    (worker,) = wait_until(lambda: hostler.workers("ready"), 120)
    assert hostler.engine.startswith(worker["engine"])
    assert worker["pid"] != hostler.process.pid
    assert hostler.metric("generation_tokens_total") is None  # the readiness probe doesn't count


def test_a_whole_reply_has_real_text_and_true_usage(hostler):
    reply = ask(hostler, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content
    assert reply.model == "m"
    assert reply.usage.prompt_tokens == QUESTION_TOKENS
    assert reply.usage.total_tokens == QUESTION_TOKENS + reply.usage.completion_tokens


def test_a_stream_adds_up_and_ends_with_usage(hostler):
    options = {"temperature": 0, "max_tokens": 12, "stream_options": {"include_usage": True}}
    with hostler.sdk.chat.completions.stream(model="m", messages=QUESTION, **options) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        message = stream.current_completion_snapshot.choices[0].message
    assert message.role == "assistant"
    assert "Paris" in message.content
    assert {chunk.model for chunk in chunks} == {"m"}
    assert [chunk.usage is not None for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert chunks[-1].usage.prompt_tokens == QUESTION_TOKENS


@pytest.mark.parametrize("options", [{}, {"stream_options": {}}])
def test_a_stream_has_no_usage_unless_asked(hostler, options):
    *chunks, last = events_of(hostler.chat(messages=QUESTION, max_tokens=2, temperature=0, stream=True, **options))
    assert last == "[DONE]"
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_the_token_limit_is_exact(hostler, name):
    reply = ask(hostler, **{name: 3})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


def test_a_repeated_prompt_is_reported_as_cached(hostler):
    ask(hostler, max_tokens=1)
    assert (
        QUESTION_TOKENS - 2 <= ask(hostler, max_tokens=1).usage.prompt_tokens_details.cached_tokens <= QUESTION_TOKENS
    )


def test_a_prompt_that_equals_a_cached_conversation_is_served(hostler):
    first, _ = complete(hostler, "a b c d", max_tokens=2, temperature=0)
    _, usage = complete(hostler, "a b c d" + first["text"], max_tokens=1, temperature=0)
    assert usage["completion_tokens"] == 1
    assert hostler.metric("worker_starts_total") == 1


def test_a_completion_continues_its_prompt_and_stops_at_a_stop_string(hostler):
    choice, _ = complete(hostler, max_tokens=12, temperature=0, stop="7")
    assert choice["text"].strip() == "5, 6,"
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_is_a_400(hostler, stream):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(hostler, messages=[{"role": "user", "content": "word " * CONTEXT}], stream=stream)
    assert refused.value.code == "context_length_exceeded"


def test_output_that_is_not_utf8_does_not_cost_the_worker(hostler):
    (before,) = wait_until(lambda: hostler.workers("ready"), 120)
    reply = hostler.chat(messages=QUESTION, max_tokens=3, temperature=0, logit_bias={STRAY_BYTE: 100})
    if hostler.engine == "llama-server-9222":
        assert (reply.status_code, reply.json()["error"]["code"]) == (502, "bad_output")
    else:
        assert set(text_of(reply)) <= {"\ufffd"}
    assert [worker["pid"] for worker in hostler.workers("ready")] == [before["pid"]]


@pytest.mark.parametrize("engine", ENGINES)
def test_without_a_usable_limit_a_reply_fills_the_context(lab, engine):
    # MLX on a CPU needs most of a minute to read such a prompt with SmolLM2. The parrot has a token for each letter.
    hostler = lab.hostler(models={"m": real.parrot_variant(engine, context=CONTEXT)})
    for limit in ({}, {"max_tokens": 10**12}):
        choice, usage = complete(
            hostler, "x" * (CONTEXT - 20), temperature=0, logit_bias=take("count forever"), **limit
        )
        assert choice["finish_reason"] == "length"
        assert usage["total_tokens"] == CONTEXT
        assert usage["completion_tokens"] == 20  # more than the 16 of OpenAI's completions


def test_null_means_not_set(hostler):
    names = "max_completion_tokens temperature top_p top_k min_p stop seed n stream stream_options tools tool_choice"
    names += " response_format logprobs top_logprobs logit_bias presence_penalty frequency_penalty user"
    names += " repetition_penalty repeat_penalty chat_template_kwargs xtc_probability"
    earlier = {"role": "assistant", "content": "Hi", "tool_calls": None, "refusal": None, "name": None}
    messages = [QUESTION[0], {"role": "user", "content": "Hi"}, earlier, QUESTION[1]]
    reply = hostler.chat(messages=messages, max_tokens=2, **dict.fromkeys(names.split()))
    assert reply.status_code == 200, reply.text
    assert reply.json()["usage"]["completion_tokens"] >= 1


def test_omitted_sampling_values_are_the_common_ones(hostler):
    def sample(seed, **fields):
        return complete(hostler, "My", max_tokens=5, seed=seed, **fields)[0]["text"]

    sample(0)  # from here on the prompt is cached, so that every run computes alike
    omitted = [sample(seed) for seed in (1, 2, 3)]
    assert omitted == [sample(seed, **SAMPLING) for seed in (1, 2, 3)]
    assert len(set(omitted)) > 1  # mlx-lm's own default is greedy


def test_top_p_is_taken_of_what_top_k_leaves(hostler):
    fields = {"max_tokens": 1, "temperature": 2, "top_k": 2, "top_p": 0.5}
    assert len({complete(hostler, "My", seed=seed, **fields)[0]["text"] for seed in range(8)}) == 1


@pytest.mark.parametrize("fields", [{"temperature": 1e-6}, {"temperature": 0, "repetition_penalty": 0}], ids=str)
def test_a_value_at_the_edge_of_its_range_is_greedy_text(hostler, fields):
    assert complete(hostler, max_tokens=5, **fields)[0]["text"] == " 5, 6"


def test_a_penalty_counts_the_prompts_tokens(hostler):
    prompt = " red blue" * 4 + " red"
    texts = [complete(hostler, prompt, max_tokens=1, temperature=0, frequency_penalty=p)[0]["text"] for p in (0, 2)]
    assert [text in (" red", " blue") for text in texts] == [True, False]


def test_a_text_completion_follows_a_schema(hostler):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"enum": ["Lyon"]}}}
    choice, _ = complete(hostler, "The capital of France is", max_tokens=9, temperature=0, response_format=wanted)
    assert json.loads(choice["text"]) == "Lyon"


def test_no_field_makes_the_engine_load_another_model(hostler):
    fields = dict.fromkeys(("adapters", "draft_model", "model_path", "hf_repo"), "/no/such/model")
    assert text_of(hostler.chat(messages=QUESTION, max_tokens=1, temperature=0, **fields))


def test_no_field_makes_the_engine_fetch_a_url(hostler):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        url = f"http://127.0.0.1:{trap.getsockname()[1]}/cat.png"
        for part in ({"type": "image_url", "image_url": {"url": url}}, {"type": "image", "image": url}):
            assert hostler.chat(messages=[{"role": "user", "content": [part]}]).status_code == 400
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 10**6},
        {"top_k": -1, "seed": -5},
        {"stop": [""]},
        {"logit_bias": {"99999999": 1}},
        {"chat_template_kwargs": {"tokenize": False}},
        {"chat_template_kwargs": 5},
        {"tools": [{"type": "function"}]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}}},
        {"messages": [{"role": "user", "content": [{"type": "nonsense"}]}]},
        {"messages": [QUESTION[0], {"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}]},
    ],
    ids=str,
)
def test_an_odd_request_is_served_or_refused_and_harms_nothing(hostler, fields):
    reply = hostler.chat(**{"messages": QUESTION, "max_tokens": 1, **fields})
    assert reply.status_code in (200, 400), reply.text
    assert [worker["state"] for worker in hostler.workers()] == ["ready"]
    assert hostler.metric("worker_starts_total") == 1


def test_a_schema_that_the_engine_cannot_follow_is_named_and_harms_nothing(hostler):
    wanted = {"type": "json_schema", "json_schema": {"schema": TOO_HARD}}
    for _ in range(3):
        error = hostler.chat(messages=QUESTION, temperature=0, max_tokens=40, response_format=wanted).json()["error"]
        assert "schema" in error["message"] or "response_format" in error["message"]
    assert [worker["state"] for worker in hostler.workers()] == ["ready"]
    assert hostler.metric("worker_starts_total") == 1


def test_a_json_object_and_a_schema_are_followed(hostler):
    # The current llama-server lets dozens of spaces come before the object, and this model writes them all.
    reply = ask(hostler, response_format={"type": "json_object"}, max_tokens=100, logit_bias={CLOSING_BRACE: 100})
    assert json.loads(reply.choices[0].message.content) == {}
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string", "pattern": r"^Lyon\d$"}},
        "required": ["city"],
        "additionalProperties": False,
    }
    reply = ask(hostler, response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": schema}})
    assert re.fullmatch(r"Lyon\d", json.loads(reply.choices[0].message.content)["city"])


@pytest.mark.parametrize("pattern", ["^K.*", r"^(?:K\-|Q\/)[^a-y-]\S$|^Z[\w.-]+?$", r'^K"\\\n$', r"^é+[!-/]{2}\$$"])
def test_a_pattern_is_obeyed_and_the_string_still_ends(hostler, pattern):
    schema = {"type": "string", "pattern": pattern}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    fields = {"max_tokens": 12, "temperature": 0, "logit_bias": {QUOTE: 100}, "response_format": wanted}
    choice, _ = complete(hostler, "The capital of France is", **fields)
    assert re.search(pattern, json.loads(choice["text"]))


def test_a_model_whose_template_knows_no_tools_is_shown_them_and_can_be_made_to_call_one(hostler):
    tools = [{"type": "function", "function": {"name": "clock", "parameters": sdks.TOOLS[1]["function"]["parameters"]}}]
    reply = ask(
        hostler,
        tools=tools,
        tool_choice={"type": "function", "function": {"name": "clock"}},
        parallel_tool_calls=False,
        max_tokens=40,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("clock", {})
    assert reply.usage.prompt_tokens > QUESTION_TOKENS + 40


def test_the_other_dialects_get_real_text(hostler):
    system = QUESTION[0]["content"]
    question = QUESTION[1]["content"]
    with sdks.for_anthropic(hostler).messages.stream(
        model="m", system=system, messages=QUESTION[1:], max_tokens=9, extra_body={"temperature": 0}
    ) as stream:
        assert "Paris" in stream.get_final_text()
    reply = hostler.sdk.responses.create(
        model="m", instructions=system, input=question, temperature=0, max_output_tokens=9
    )
    assert "Paris" in reply.output_text
    assert reply.usage.input_tokens == QUESTION_TOKENS
    lines = sdks.for_ollama(hostler).chat("m", QUESTION, options={"temperature": 0, "num_predict": 9}, stream=True)
    assert "Paris" in "".join(line.message.content for line in lines)


def test_concurrent_requests_are_all_served(hostler, later):
    replies = [later(complete, hostler, f"{n}, {n + 1}, {n + 2},", max_tokens=2, temperature=0) for n in range(1, 7)]
    assert [reply.result()[0]["text"].strip() for reply in replies] == [str(n + 3) for n in range(1, 7)]


def test_a_reply_survives_its_engines_death(hostler):
    (worker,) = hostler.workers()
    counting = [*QUESTION[:1], {"role": "user", "content": "Count."}, {"role": "assistant", "content": COUNTING}]
    request = {"messages": counting, "max_tokens": 30, "logit_bias": {END_OF_REPLY: -100}}
    unbroken = ask(hostler, **request)
    stream = ask(hostler, **request, stream=True, stream_options={"include_usage": True})
    chunks = [next(stream) for _ in range(3)]
    os.kill(worker["pid"], signal.SIGKILL)
    *chunks, last = [*chunks, *stream]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks).startswith(" 5, 6, 7, 8, 9, 10, 11,")
    assert (len({chunk.id for chunk in (*chunks, last)}), chunks[-1].choices[0].finish_reason) == (1, "length")
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (unbroken.usage.prompt_tokens, 30)
    assert hostler.metric("resumes_total") == 1
