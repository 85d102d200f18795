"""How a request is put to an engine, where no real model here would show a mistake."""

import json

import msgspec
import pytest

from hostler.dialects import ROUTES
from hostler_backends.engines.adapter import Adapter
from hostler_backends.engines.llama_server_adapter import LlamaServerAdapter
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
