"""Applies a model's `request`, `force` and `system` to a request, whichever API it came by."""

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from hostler_backends.protocol import fields
from hostler_backends.protocol.abilities import CONTINUING, Ability
from hostler_backends.protocol.chunks import read_members
from hostler_backends.protocol.preset import Preset, overlay
from hostler_backends.protocol.request import Json, Kind, Request

from .openai.checks import check_fields
from .openai.requests import chat_request, completion_request

_NULL = Raw(b"null")
_NOT_FROM_FIELDS = CONTINUING | {Ability.TOKENIZE}  # A dialect adds these needs.
# In a text completion these mean nothing, or something else.
_ONLY_OF_CHAT = (fields.CHAT.keys() - fields.COMPLETION.keys()) | {"logprobs", "top_logprobs"}


def with_preset(request: Request, preset: Preset) -> Request:
    """Returns the request as if the client had sent the preset's values, so that it is routed by them too."""
    if request.kind in (Kind.CHAT, Kind.TEMPLATE):
        read_again = _chat(request, preset)
    elif request.kind is Kind.COMPLETION:
        preset = Preset(_for_text(preset.request), _for_text(preset.force))
        # Only a chat's variables have been checked, and a text completion has no use for them.
        other = {name: value for name, value in request.other.items() if name != "chat_template_kwargs"}
        members = read_members(msgspec.json.encode(_fields(replace(request, other=other), preset)))
        read_again = completion_request(members, check_fields(members, fields.COMPLETION))
    elif request.kind in (Kind.EMBEDDINGS, Kind.RERANK):
        return _with_service_tier(request, preset)
    else:
        return request
    return replace(
        read_again,
        kind=request.kind,
        needs=read_again.needs | (request.needs & _NOT_FROM_FIELDS),
        size=request.size,
        attachments=request.attachments,
        stream=request.stream,
        translated=request.translated,
        truncates=request.truncates,
        names_stop=request.names_stop,
        keep_alive=request.keep_alive,
    )


def _with_service_tier(request: Request, preset: Preset) -> Request:
    """Applies the one setting that means something where nothing is generated."""
    tier = preset.force.get("service_tier") or request.other.get("service_tier") or preset.request.get("service_tier")
    if tier is None:
        return request
    return replace(request, other={**request.other, "service_tier": Raw(msgspec.json.encode(tier))})


def _chat(request: Request, preset: Preset) -> Request:
    # The messages are most of a request, and need not be read again.
    members = read_members(msgspec.json.encode(_fields(replace(request, messages=()), preset)))
    values = check_fields(members, fields.CHAT)
    values["loaded_tools"] = request.loaded_tools
    values["messages"] = request.messages
    if preset.system and not any(message["role"] in ("system", "developer") for message in request.messages):
        values["messages"] = [{"role": "system", "content": preset.system}, *request.messages]
    return chat_request(members, values)


def _fields(request: Request, preset: Preset) -> Json:
    sent = {name: value for name, value in request.as_json().items() if value != _NULL}
    return overlay(overlay(preset.request, sent), preset.force) | {"model": request.model}


def _for_text(settings: Json) -> Json:
    return {name: value for name, value in settings.items() if name not in _ONLY_OF_CHAT}
