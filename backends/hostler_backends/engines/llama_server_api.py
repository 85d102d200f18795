"""How llama-server talks, whoever started it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .adapter import Adapter, Cause, Fields, decoded
from .phrasing import narrowed_tools, template_variables

# It answers 500 for all of these, and only the words tell them from a failure of its own.
_CAUSES = {
    "Context size has been exceeded": Cause.CROWDED,
    "is too large to process": Cause.TOO_LONG,
    "Failed to parse input at pos": Cause.BAD_OUTPUT,
    "Failed to parse": Cause.BAD_REQUEST,
    "input is not supported": Cause.BAD_REQUEST,
    "Jinja Exception": Cause.BAD_REQUEST,
    "json.exception": Cause.BAD_REQUEST,
}
_LONGEST_REPEAT = 1000  # its grammars refuse about twice as many
_BOUNDS = ("maxLength", "minLength", "maxItems", "minItems")
_MAY_NEED_RELAXING = re.compile(rb'"(?:pattern|m(?:ax|in)(?:Length|Items))"')


@dataclass(frozen=True, kw_only=True)
class LlamaServerApi(Adapter):
    usage_per_choice = True
    counts_as_it_goes = True
    may_echo = True  # it differs between builds

    def phrase(self, fields: Fields) -> Fields:
        return in_its_terms({**fields, "model": self.model, **narrowed_tools(fields), **template_variables(fields)})

    def cause(self, error: Mapping[str, Any]) -> Cause | None:
        message = str(error.get("message"))
        return super().cause(error) or next((cause for words, cause in _CAUSES.items() if words in message), None)


def in_its_terms(fields: Fields) -> Fields:
    if fields.get("stream"):  # the first tells a long prompt from a hang, the second keeps a resumed reply's usage
        fields |= {"return_progress": True, "timings_per_token": True}
    wanted = decoded(fields, "response_format", {})
    if wanted.get("type", "text") != "text" and not (wanted.get("json_schema") or wanted).get("schema"):
        fields["response_format"] = {"type": "json_object", "schema": {"type": "object"}}  # else it follows nothing
    if decoded(fields, "logprobs") is True:
        fields["top_logprobs"] = decoded(fields, "top_logprobs") or 1  # at 0 it reports none, and by default 20
    elif decoded(fields, "logprobs") is not False and decoded(fields, "logprobs") == 0:
        fields["logprobs"] = 1
    loaded = decoded(fields, "loaded_tools")
    fields.pop("loaded_tools", None)
    if "tools" in fields:
        fields.setdefault("parallel_tool_calls", True)
        if loaded or isinstance(fields["tools"], list) or _MAY_NEED_RELAXING.search(fields["tools"]):
            fields["tools"] = _relaxed(decoded(fields, "tools"))
        if loaded:  # its grammar allows only what is in `tools`, and its template can be shown less
            fields |= template_variables(fields, tools=fields["tools"])
            fields["tools"] = [*fields["tools"], *_relaxed(loaded)]
    return fields


def _relaxed(schema: Any) -> Any:
    """Without the bounds and patterns that would make it refuse a whole request for one tool."""
    if isinstance(schema, list):
        return [_relaxed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {key: _relaxed(value) for key, value in schema.items() if not _too_hard(key, value)}


def _too_hard(key: str, value: Any) -> bool:
    if key == "pattern" and isinstance(value, str):
        return not re.fullmatch(r"\^[^\\]*\$", value) or "(?" in value
    return key in _BOUNDS and isinstance(value, int | float) and value > _LONGEST_REPEAT
