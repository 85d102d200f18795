"""How to talk to llama-server, whether Hostler started it or it is attached."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..protocol.reader import LlamaServerReader
from ..protocol.request import AUDIO, GENERATING, Json, Kind, Request
from ..protocol.template_rules import TemplateRules
from ..schemas import wanted_schema
from .adapter import Adapter, Cause
from .llama_server_audio import spell_audio
from .llama_server_limits import ServerFacts, bound_fields, check_tokens
from .llama_server_schemas import reply_schema, tool_definitions
from .simplify import simplify

# Some builds answer 500 for each of these, and only the words tell them from a failure of the server's own.
_CAUSES = {
    "is too large to process": Cause.TOO_LONG,
    "failed to process TTS prompt": Cause.TOO_LONG,
    "output that does not match the expected": Cause.BAD_OUTPUT,
    "Failed to parse input at pos": Cause.BAD_OUTPUT,  # This is how older builds say it.
    "Failed to parse": Cause.BAD_REQUEST,
    "input is not supported": Cause.BAD_REQUEST,
    "Unexpected empty grammar stack": Cause.BAD_REQUEST,
    "Jinja Exception": Cause.BAD_REQUEST,
    "json.exception": Cause.BAD_REQUEST,
    "JSON schema conversion failed": Cause.BAD_REQUEST,
    "unsupported content[].type": Cause.BAD_REQUEST,
    "While executing ": Cause.BAD_REQUEST,  # This is how it says where a template failed.
    " at row ": Cause.BAD_REQUEST,  # This is how older builds say it.
    "Only one completion choice": Cause.UNSUPPORTED,
    "prefill is incompatible with enable_thinking": Cause.UNSUPPORTED,
}


@dataclass(frozen=True, kw_only=True)
class LlamaServerAdapter(Adapter):
    """The adapter for an attached llama-server, and the base of the one for a llama-server that Hostler starts."""

    reader = LlamaServerReader
    counts_each_token = True
    renders_prompts = True

    def cause(self, error: Mapping[str, Any]) -> Cause | None:
        cause = super().cause(error)
        if cause:
            # It refuses a prompt that is too long in other words, and ends a reply that is.
            return Cause.POOL_FULL if cause is Cause.CONTEXT_FULL else cause
        message = str(error.get("message"))
        return next((cause for words, cause in _CAUSES.items() if words in message), None)

    def _prepare(self, request: Request) -> Request:
        return simplify(request, TemplateRules(refused=self.refused_shapes))

    def _to_body(self, request: Request) -> Json:
        body = super()._to_body(request)
        if request.kind in AUDIO:
            return spell_audio(request, body)
        if request.kind is Kind.DETOKENIZE:
            check_tokens(body["tokens"], self._facts)
        if request.kind not in GENERATING:
            return body
        bound_fields(body, self._facts)
        # Its progress reports tell a long prompt from a hang.
        body["return_progress"] = True
        if request.stream or request.names_stop:
            # Running counts give the usage of a reply that is resumed, or that Hostler ends at a stop string.
            body["timings_per_token"] = True
        _spell_response_format(request, body, self._facts.is_old_build)
        _spell_logprobs(request, body)
        if request.tools:
            _spell_tools(request, body)
        return body

    @cached_property
    def _facts(self) -> ServerFacts:
        return ServerFacts()


def _spell_response_format(request: Request, body: Json, is_old_build: bool) -> None:
    schema = wanted_schema(request.response_format or {})
    if schema is None:
        return
    if request.kind is Kind.CHAT:
        body["response_format"] = {"type": "json_object", "schema": reply_schema(schema, is_old_build)}
    else:
        # A text completion ignores `response_format`.
        body.setdefault("json_schema", reply_schema(schema, is_old_build))


def _spell_logprobs(request: Request, body: Json) -> None:
    """Asks for at least one alternative, because with 0 it reports no logprobs at all, and by default it gives 20."""
    if request.logprobs is True:
        body["top_logprobs"] = request.top_logprobs or 1
    elif request.logprobs is not False and request.logprobs == 0:
        body["logprobs"] = 1


def _spell_tools(request: Request, body: Json) -> None:
    body.setdefault("parallel_tool_calls", True)
    body["tools"] = tool_definitions(request.tools)
    if request.loaded_tools:
        # Its grammar allows only calls to what is in `tools`. The template is shown the list without the loaded
        # tools, so that the start of the prompt doesn't change when one is loaded.
        body["chat_template_kwargs"] = {"tools": body["tools"], **(request.chat_template_kwargs or {})}
        body["tools"] = [*body["tools"], *tool_definitions(request.loaded_tools)]
