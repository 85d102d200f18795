"""How a request is put to an engine, where no real model here would show a mistake."""

import json
import re

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler.dialects import ROUTES
from hostler_backends.engines.adapter import Adapter, Cause
from hostler_backends.engines.llama_server_adapter import LlamaServerAdapter
from hostler_backends.engines.llama_server_patterns import fitted_pattern
from hostler_backends.engines.tool_template import with_tools


def sent(adapter, path, **fields):
    """The body that a worker with this adapter gets for a client's request."""
    request, _ = ROUTES[path].read(json.dumps({"model": "m", **fields}).encode())
    return json.loads(msgspec.json.encode(adapter(model="m").to_engine_request(request)))


@pytest.mark.parametrize(
    ("template", "taught"),
    [
        ("{{ messages }}", True),
        ("{% if 'tools' in message %}{{ message['tools'] }}{{ message.tools }}{% endif %}", True),  # as Phi-4's
        ("{% if tools %}{{ tools }}{% endif %}", False),
        ("", False),
    ],
)
def test_only_a_template_that_would_drop_tools_is_taught_them(template, taught):
    assert (with_tools(template) is not None) == taught


def test_a_text_completions_unchecked_fields_pass_as_they_are():
    fields = {"prompt": "Hi", "tools": [{"type": "x"}], "json_schema": {}, "response_format": {"type": "json_object"}}
    fields["tool_choice"] = {"type": "auto"}
    assert sent(LlamaServerAdapter, "/v1/completions", **fields).items() >= fields.items()


@pytest.mark.parametrize(
    "message",
    ["The model produced output that does not match the expected peg-native format", "Failed to parse input at pos 2"],
)
def test_each_builds_words_for_output_that_it_cannot_parse_are_known(message):
    assert LlamaServerAdapter(model="m").cause({"code": 500, "message": message}) is Cause.BAD_OUTPUT


PATTERNS = ["^K.*", "ing$", r"\d", "^a|b$", r"^(?:x\-|y\/)+?$", r"^[^-a]\S\W\D$", r"^[\w.\]-]{2,3}$", r'^"\\\n\.$']
PATTERNS += ["^[ -~]+$", r"^[\s\S]$", r"^(?P<name>é+)\u00e8\x41$", "^{a}]$", r"^[^\W\d]\$\^$"]


@given(st.sampled_from(PATTERNS), st.data())
def test_what_a_fitted_pattern_allows_is_a_json_string_that_matches_the_clients_pattern(pattern, data):
    text = data.draw(st.from_regex(fitted_pattern(pattern), fullmatch=True))
    assert re.search(pattern, json.loads(f'"{text}"'), re.ASCII)


@given(st.sampled_from(PATTERNS), st.data())
def test_a_fitted_pattern_allows_what_the_clients_pattern_does(pattern, data):
    text = data.draw(
        st.from_regex(
            re.compile(pattern, re.ASCII), alphabet=st.characters(min_codepoint=0x20) | st.just("\n"), fullmatch=True
        )
    )
    assert re.fullmatch(fitted_pattern(pattern), json.dumps(text, ensure_ascii=False)[1:-1])


def test_a_pattern_without_an_anchor_leaves_that_end_open():
    assert re.fullmatch(fitted_pattern("^K"), "Kyoto")
    assert re.fullmatch(fitted_pattern("yo"), "Kyoto")


@pytest.mark.parametrize(
    "pattern", ["a(?=b)", r"(a)\1", r"\bword", "(^a|b)", "a{2000}", r"\p{L}", "(?i)a", "[a", "a\\"]
)
def test_a_pattern_that_no_grammar_expresses_is_not_fitted(pattern):
    assert fitted_pattern(pattern) is None


LATE_SYSTEM = [{"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}]
FOLDED = [{"role": "user", "content": "Hi\n\nBe brief."}]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses", "/api/chat"])
def test_every_dialects_history_is_normalised_alike(path):
    history = {"input" if path == "/v1/responses" else "messages": LATE_SYSTEM}
    assert sent(LlamaServerAdapter, path, **history)["messages"] == FOLDED


def test_an_unknown_server_gets_an_openai_history_as_it_was_written_and_a_translated_one_normalised():
    assert sent(Adapter, "/v1/chat/completions", messages=LATE_SYSTEM)["messages"] == LATE_SYSTEM
    assert sent(Adapter, "/api/chat", messages=LATE_SYSTEM)["messages"] == FOLDED


def test_a_client_cannot_set_what_is_hostlers_own_and_its_fields_of_those_names_ride_along():
    fields = {"translated": True, "kind": "x", "needs": 1, "other": {}, "resumed": [], "keep_alive": "5m"}
    body = sent(Adapter, "/v1/chat/completions", messages=LATE_SYSTEM, **fields)
    assert body.items() >= fields.items()
    assert body["messages"] == LATE_SYSTEM
