"""Sound requests for every route, each with a few of its values replaced, added or removed."""

import copy
import json

from hypothesis import strategies as st

from hostler.dialects import ROUTES

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 9}}, "required": ["city"]}
_FUNCTION = {"name": "weather", "description": "Tells it", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
_HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "Sun"},
]
_ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "x"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Sun"}]},
    ],
    "tools": [{"name": "weather", "input_schema": _SCHEMA}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled"},
    "stop_sequences": ["four"],
    "max_tokens": 20,
}
_OPTIONS = {"num_predict": 20, "temperature": 0, "stop": ["four"], "seed": 1}
_JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "r", "schema": _SCHEMA}}
_FORM_PATH = "/v1/audio/transcriptions"
_BODIES = [
    ("/v1/chat/completions", {"messages": _HISTORY, "tools": _TOOLS, "tool_choice": "auto", "max_tokens": 20}),
    ("/v1/chat/completions", {"messages": _HISTORY[:2], "response_format": _JSON_FORMAT, "max_tokens": 20}),
    ("/v1/chat/completions/input_tokens", {"messages": _HISTORY, "tools": _TOOLS}),
    ("/v1/completions", {"prompt": "One", "max_tokens": 20, "logprobs": 1}),
    ("/v1/embeddings", {"input": ["a", "b"]}),
    ("/v1/rerank", {"query": "a", "documents": ["b", "c"]}),
    ("/infill", {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "c"}], "n_predict": 20}),
    ("/tokenize", {"content": "One", "add_special": True, "with_pieces": True}),
    ("/detokenize", {"tokens": [70, 71]}),
    ("/apply-template", {"messages": _HISTORY, "tools": _TOOLS}),
    ("/v1/audio/speech", {"input": "Hi", "voice": "alloy", "speed": 1}),
    (_FORM_PATH, {"language": "en", "temperature": 0, "response_format": "json"}),
    ("/v1/messages", _ANTHROPIC),
    ("/v1/messages/count_tokens", _ANTHROPIC),
    (
        "/v1/responses",
        {
            "instructions": "Be brief.",
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
                {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "a", "output": "Sun"},
            ],
            "tools": [{"type": "function", **_FUNCTION}],
            "reasoning": {"effort": "low"},
            "max_output_tokens": 20,
        },
    ),
    ("/api/chat", {"messages": [{"role": "user", "content": "Hi"}], "tools": _TOOLS, "options": _OPTIONS}),
    ("/api/generate", {"prompt": "Hi", "format": _SCHEMA, "options": _OPTIONS}),
    ("/api/embed", {"input": ["a"]}),
    ("/api/embeddings", {"prompt": "a"}),
    ("/api/show", {}),
    ("/hostler/load", {}),
]
assert {path for path, _ in _BODIES} >= ROUTES.keys(), "a route has no sound request here"

# Fields of any API or engine, which a client may send to the wrong route or with the wrong type.
_NAMES = """
    add_generation_prompt cache_prompt chat_format chat_template_kwargs content continue_final_message dimensions
    dry_multiplier echo encoding_format format frequency_penalty function grammar id id_slot ignore_eos images input
    json_schema logit_bias logprobs lora messages min_p mirostat n n_keep n_probs name parallel_tool_calls prompt raw
    reasoning reasoning_content reasoning_effort reasoning_format repeat_last_n repeat_penalty repetition_penalty
    response_format return_progress role samplers seed stop stream stream_options suffix temperature text think
    tool_calls tool_choice tools top_k top_logprobs top_n top_p type typical_p verbose xtc_probability
""".split()  # noqa: SIM905
_TOO_LARGE = "a number too large for a float"
_VALUES = [
    *(None, True, False, 0, 1, 2, -1, 0.5, 2**31, -(2**63), 10**30, 1e300, 1e-300, _TOO_LARGE),
    *("", " ", "auto", "none", "required", "float", "parsed", "user", "assistant", "\0", "\ud83d", "{{ x }}", "{"),
    *([], [[]], [1], [None], ["a", 1], [{}], {}, {"a": 1}, {"type": "auto"}, {"type": []}, {"function": {}}),
    {"$ref": "#"},
    _TOOLS,
]


def _containers(value):
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _containers(inner)


@st.composite
def requests(draw):
    """Draws a path and a body."""
    path, sound = draw(st.sampled_from(_BODIES))
    body = json.loads(json.dumps({**sound, "stream": draw(st.booleans())}))
    for _ in range(draw(st.integers(1, 3))):
        container = body if draw(st.booleans()) else draw(st.sampled_from(list(_containers(body))))
        keys = list(container) if isinstance(container, dict) else list(range(len(container)))
        value = copy.deepcopy(draw(st.sampled_from(_VALUES)))
        action = draw(st.sampled_from(["add", "replace", "remove"])) if keys else "add"
        if action == "remove":
            del container[draw(st.sampled_from(keys))]
        elif action == "replace":
            container[draw(st.sampled_from(keys))] = value
        elif isinstance(container, dict):
            container[draw(st.sampled_from(_NAMES))] = value
        else:
            container.append(value)
    return path, json.dumps({**body, "model": "m"}).replace(f'"{_TOO_LARGE}"', "1e999")


def check(hostler, path, body):
    """Sends a request, and fails if it gets a server's error or is counted against the worker."""
    (before,) = hostler.ready()
    if path == _FORM_PATH:
        fields = {name: ascii(value).strip("'") for name, value in json.loads(body).items()}
        reply = hostler.http.post(path, data=fields, files={"file": ("a.wav", b"sound")})
    else:
        reply = hostler.http.post(path, content=body)
    records = hostler.http.get("/hostler/requests").json()["requests"]
    is_bad_output = records and records[-1]["error"] == "bad_output"  # The model wrote what can't be parsed.
    assert reply.status_code < 500 or is_bad_output, reply.text
    assert not records or records[-1]["error"] not in ("worker_failed", "internal_error"), reply.text
    assert [(worker["pid"], worker["state"]) for worker in hostler.workers()] == [(before["pid"], "ready")]
