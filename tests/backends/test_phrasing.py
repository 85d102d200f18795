"""How a request is put to an engine, where no real model here would show a mistake."""

import pytest

from hostler_backends.engines.llama_server_api import in_its_terms
from hostler_backends.engines.tool_template import with_tools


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
    assert in_its_terms(dict(fields)) == fields
