"""No value in a request aborts a real engine, swells its memory, or costs it a strike."""

import json
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings

from support import mutations, real
from support.harness import HELLO

pytestmark = pytest.mark.engines

CONTEXT = 4096
MAX_GROWTH_MIB = 150
HUGE = 200_000_000
PENALTIES = {"dry_multiplier": 1, "repeat_penalty": 1.1}

# Each of these ended some build of llama-server, or grew it by hundreds of megabytes, when it was sent as it is.
FIELDS = [
    *({name: HUGE, **PENALTIES} for name in ("repeat_last_n", "dry_penalty_last_n", "n_probs", "n_cmpl", "mirostat")),
    {"mirostat": -1},
    {"samplers": "d" * 10**6, **PENALTIES},
    {"dry_sequence_breakers": list(map(str, range(10**5))), **PENALTIES},
    {"reasoning_budget_tokens": 0, "reasoning_budget_message": "x" * 4 * 10**6},
    {"json_schema": {"type": "string", "pattern": f"^a{{{HUGE}}}$"}},
    {"messages": [{"role": "user", "content": "many words " * 10**4}]},
    {"messages": [{"role": "user", "content": "many words " * 6 * 10**5}]},
]
GRAMMARS = [
    f'root ::= "a"{{{HUGE}}}',
    'root ::= "a"{5,2}',
    'root ::= ("a"*)*',
    "root ::= <[99999999]>",
    r"root ::= [^\x00-\U0010FFFF]",
    'root ::= a+\na ::= "a" | ""',
    'root ::= (("a"{0,900}){0,900}){0,900}',
    "root ::= " + "(" * 10**5 + '"a"' + ")" * 10**5,
    "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(20_000)) + 'r20000 ::= "a"',
    "root ::= r0\n" + "".join(f'r{n} ::= r{n + 1} "x" | r{n + 1} "y"\n' for n in range(26)) + 'r26 ::= "a"',
]
SCHEMAS = [
    {"type": "string", "minLength": 5, "maxLength": 2},
    {"type": "integer", "minimum": 5, "maximum": 1},
    {"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2},
    {"type": "string", "pattern": "^a{5,2}$"},
    {"type": "string", "pattern": "^(a*)*$"},
    {"type": "string", "pattern": "^" + "(" * 4000 + "a" + ")" * 4000 + "$"},
    {"type": "object", "properties": {"p" * 200_000: {}}, "additionalProperties": True},
    {"type": "object", "properties": {f"p{n}": {} for n in range(5000)}},
    {"enum": list(range(200_000))},
    {"allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"$ref": "#/$defs/a"}}},
    {"allOf": [{"$ref": "#/properties/a"}]},
]
HOSTILE = [
    *FIELDS,
    *({"grammar": grammar} for grammar in GRAMMARS),
    *({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}} for schema in SCHEMAS),
    *(
        {
            "tools": [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": schema}}}}],
            "tool_choice": "required",
        }
        for schema in SCHEMAS
    ),
]


@pytest.fixture(scope="module", params=[*real.CHAT_ENGINES, *real.OTHER_BUILDS])
def hostler(request, shared_lab):
    is_other_build = request.param in real.OTHER_BUILDS
    engine = "llama-server" if is_other_build else request.param
    variant = real.parrot_variant(engine, context=CONTEXT, args=real.ON_ONE_THREAD[engine], preload=True)
    if is_other_build:
        variant["env"] = real.older_llama_server(request.param)
    hostler = shared_lab.hostler(models={"m": variant})
    yield hostler
    hostler.process.terminate()


def peak_mib(pid):
    if sys.platform != "linux":
        return 0
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def test_values_that_would_size_an_allocation_or_abort_the_engine(hostler):
    (before,) = hostler.ready()
    assert hostler.chat(max_tokens=6, response_format={"type": "json_object"}).status_code == 200
    for fields in HOSTILE:
        peak = peak_mib(before["pid"])
        reply = hostler.http.post(
            "/v1/chat/completions", json={"model": "m", "messages": HELLO, "max_tokens": 6, **fields}, timeout=30
        )
        case = json.dumps(fields)[:200]
        assert reply.status_code in (200, 400), (case, reply.text)
        assert hostler.workers() == [before], case
        assert peak_mib(before["pid"]) - peak < MAX_GROWTH_MIB, case


@settings(max_examples=max(settings.default.max_examples * 3 // 2, 150))
@given(request=mutations.requests())
def test_a_mutated_request_is_never_the_workers_fault(hostler, request):
    mutations.check(hostler, *request)


def test_llama_cpps_own_grammars_are_taken(hostler):
    grammars = sorted(real.llama_cpp_source().glob("grammars/*.gbnf"))
    is_llama_server = hostler.ready()[0]["engine"] == "llama-server"
    assert grammars
    for file in grammars:
        assert hostler.chat(grammar=file.read_text(), max_tokens=1).status_code == (200 if is_llama_server else 400)


@pytest.mark.parametrize(
    ("path", "words"), [("/v1/chat/completions", "context_length_exceeded"), ("/v1/messages", "prompt is too long: ")]
)
@pytest.mark.parametrize("text", ["word " * 10**6, "data:a/b;base64," + "A" * 10**7], ids=["words", "base64"])
def test_a_prompt_that_cannot_possibly_fit_starts_no_worker(lab, path, words, text):
    hostler = lab.hostler(models={"m": real.parrot_variant("llama-server", context=CONTEXT)})
    reply = hostler.http.post(path, json={"model": "m", "messages": [{"role": "user", "content": text}]})
    assert (reply.status_code, words in reply.text, hostler.workers()) == (400, True, [])
