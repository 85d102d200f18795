"""A Responses request as an OpenAI chat."""

import re
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from hostler_backends.protocol.request import Json

from ...errors import bad_request
from ..body import read_as
from ..conversation import Conversation, Image, Part, named_choice, schema_format
from ..dialect import Parsed
from ..translation import writer_for
from .replies import Response
from .tools import Tool, Toolbox, flat_name

_STATELESS = "Hostler stores no responses, so it can't take {}. Send the whole history as `input`."
_STORED = ("item_reference", "compaction", "compaction_trigger")
_MEDIA = re.compile("^input_(?!text$)|file|audio|video|image")
_ECHOED = "model instructions max_output_tokens metadata parallel_tool_calls temperature top_p top_logprobs"
_ECHOED += " tools tool_choice text reasoning"


class _Content(Struct):
    type: str = ""
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


class _Item(Struct):
    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: str | list[_Content] | None = None
    summary: list[_Content] | None = None
    call_id: str | None = None
    id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = ""  # some hosted tools' items have these names too, with other types
    input: str = ""
    action: Any = None
    execution: Any = None
    output: str | list[_Content] | Json | None = None
    tools: Any = ()
    reasoning: Any = None
    text: Any = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "reply"
    schema: Json | None = None
    description: str | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _CacheOptions(Struct):
    prewarm: bool | None = None


class _ToolChoice(Struct):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "tuple[_ToolChoice, ...]" = ()

    @property
    def names(self) -> list[str]:
        """Of the client's own tools."""
        own = (each for each in self.tools or (self,) if each.type in ("function", "custom"))
        return [flat_name(each.name, each.namespace) for each in own]


class _Request(Struct):
    model: str
    input: str | list[_Item] = ""
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Annotated[int, Meta(ge=-1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    include: tuple[str, ...] = ()
    tools: tuple[Json, ...] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = msgspec.field(default_factory=lambda: {"format": {"type": "text"}})
    reasoning: Json = msgspec.field(default_factory=lambda: {"effort": None, "summary": None})
    prompt_cache_options: _CacheOptions = msgspec.field(default_factory=_CacheOptions)
    metadata: Json | None = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False


def read_response(body: bytes) -> Parsed:
    request = read_as(body, _Request)
    for name in ("previous_response_id", "conversation", "prompt", "background"):
        if getattr(request, name):
            raise bad_request(_STATELESS.format(f"`{name}`"), name)
    if not (request.input or request.instructions):
        raise bad_request("`input` is required.", "input")
    choice = _converted(request, "tool_choice", str | _ToolChoice)
    conversation, toolbox = Conversation(), Toolbox(chosen=() if isinstance(choice, str) else choice.names)
    conversation.tools += toolbox.offer(_tools(request))
    conversation.system(request.instructions or "")
    for item in [_Item(content=request.input)] if isinstance(request.input, str) else request.input:
        if item.type in _STORED or (item.type == "message" and item.content is None):
            raise bad_request(_STATELESS.format("a reference to an item, or a compacted one"), "input")
        if item.type == "configuration_update":
            _update(request, item)
        elif item.execution != "server":
            _add(item, conversation, toolbox)
    if conversation.is_prefilled:  # here it is a finished message, and an engine would only end it again
        conversation.user("Continue.")
    echo = {name: getattr(request, name) for name in _ECHOED.split()}
    prewarms = bool(request.prompt_cache_options.prewarm)
    fields = _fields(request) | {"tool_choice": _tool_choice(choice)}
    if prewarms:
        fields["max_tokens"] = 1
    chat = replace(conversation.as_request(fields), stream=request.stream)
    return chat, writer_for(partial(Response, echo, toolbox, prewarms), request.stream, prewarms)


def _update(request: _Request, item: _Item) -> None:
    if item.tools:
        raise bad_request("Hostler takes no `tools` in a `configuration_update`. Use `additional_tools`.", "input")
    request.reasoning, request.text = item.reasoning or request.reasoning, item.text or request.text


def _tools(holder: _Request | _Item) -> Any:
    return _converted(holder, "tools", tuple[Tool, ...])


def _converted(holder: _Request | _Item, name: str, kind: Any) -> Any:
    """For the fields that the reply repeats as they came, or whose type depends on their item's."""
    try:
        return msgspec.convert(getattr(holder, name), kind)
    except msgspec.ValidationError as error:
        raise bad_request(f"`{name}` is not valid: {error}.", name) from None


def _fields(request: _Request) -> Json:
    fields = {name: getattr(request, name) for name in ("model", "temperature", "top_p")}
    if request.max_output_tokens == 0:
        raise bad_request("`max_output_tokens` must be at least 1. Leave it out for no limit.", "max_output_tokens")
    fields["max_tokens"] = request.max_output_tokens
    fields["reasoning_effort"] = _converted(request, "reasoning", _Reasoning).effort
    if request.top_logprobs or "message.output_text.logprobs" in request.include:
        fields |= {"logprobs": True, "top_logprobs": request.top_logprobs}
    if (wanted := _converted(request, "text", _Text).format) and wanted.type != "text":
        schema = schema_format(wanted.schema, wanted.name, description=wanted.description, strict=wanted.strict)
        fields["response_format"] = {"type": wanted.type} if wanted.type == "json_object" else schema
    fields["parallel_tool_calls"] = request.parallel_tool_calls
    return fields


def _tool_choice(choice: str | _ToolChoice) -> str | Json:
    if isinstance(choice, str):
        return choice
    own, lists = [named_choice(name) for name in choice.names], choice.type == "allowed_tools"
    if own:
        return {"type": choice.type, choice.type: {"mode": choice.mode, "tools": own}} if lists else own[0]
    if lists and choice.mode == "auto":
        return "none"
    raise bad_request(
        "`tool_choice` requires a tool that only OpenAI's servers can run. Name a function.", "tool_choice"
    )


def _add(item: _Item, conversation: Conversation, toolbox: Toolbox) -> None:
    """Items of other types, such as a hosted tool's calls, have no meaning here."""
    call_id, name = item.call_id or item.id or "", flat_name(item.name or "", item.namespace)
    match item.type, item.role:
        case "agent_message", _:
            conversation.user(*_parts(item.content))
        case "message", "assistant":
            conversation.assistant(*_texts(item.content))
        case "message", role:
            (conversation.user if role == "user" else conversation.system)(*_parts(item.content))
        case "reasoning", _:
            conversation.assistant(reasoning="\n\n".join(_texts(item.content or item.summary)))
        case "function_call" | "custom_tool_call", _:
            conversation.call(call_id, name, item.arguments if item.type == "function_call" else {"input": item.input})
        case "local_shell_call" | "tool_search_call", _:
            conversation.call(call_id, item.type.removesuffix("_call"), item.action or item.arguments)
        case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output", _:
            conversation.result(call_id, *_parts(item.output))
        case "tool_search_output", _:
            conversation.result(call_id, *map(conversation.load, toolbox.add(_tools(item))))
        case "additional_tools", _ if conversation.has_begun:
            conversation.system(*map(conversation.load, toolbox.add(_tools(item))))
        case "additional_tools", _:
            conversation.tools += toolbox.offer(_tools(item))


def _parts(content: str | list[_Content] | Json | None) -> list[Part]:
    if not isinstance(content, list):
        return [msgspec.json.encode(content).decode() if isinstance(content, dict) else content or ""]
    for part in content:
        if _MEDIA.search(part.type) and not (part.text or part.image_url):
            message = f"Hostler can't read this `{part.type[:50]}`. Send text, or an image as a `data:` URL."
            raise bad_request(message, "input")
    return [Image(part.image_url) if part.image_url else part.text or part.refusal for part in content]


def _texts(content: str | list[_Content] | None) -> list[str]:
    return [part for part in _parts(content) if isinstance(part, str)]
