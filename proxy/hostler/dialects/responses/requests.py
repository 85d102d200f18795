"""Reads the body of a Responses request, and translates it to an OpenAI chat."""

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
from ..writers import writer_for
from .replies import ResponseTranslation
from .tools import Tool, Toolbox, flat_name

_NOTHING_STORED = "Hostler stores no responses, so it can't take {}. Send the whole history as `input`."
# These fields and item types rely on what OpenAI's servers store.
_STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt", "background")
_STATEFUL_ITEMS = ("item_reference", "compaction", "compaction_trigger")
# Matches the type of a content part that is media: any `input_` but `input_text`, or one that names a medium.
_MEDIA_TYPE = re.compile("^input_(?!text$)|file|audio|video|image")
# A response repeats these fields of its request.
_ECHOED_FIELDS = (
    "model",
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "top_p",
    "top_logprobs",
    "tools",
    "tool_choice",
    "text",
    "reasoning",
)


class _Content(Struct):
    """A content part of any type."""

    type: str = ""
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


class _Item(Struct):
    """An item of `input`, of any type. It has the members of all the types that Hostler reads.

    Some are typed `Any`, because the items of hosted tools have members of the same names but of other types.
    """

    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: str | list[_Content] | None = None
    summary: list[_Content] | None = None
    call_id: str | None = None
    id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = ""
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
    """A `tool_choice` that names one tool, or that lists the allowed ones in `tools`."""

    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "tuple[_ToolChoice, ...]" = ()

    @property
    def function_names(self) -> list[str]:
        """The flat names of the function and custom tools that it names. Hosted tools are left out."""
        named = self.tools or (self,)
        return [flat_name(tool.name, tool.namespace) for tool in named if tool.type in ("function", "custom")]


class _Body(Struct):
    """The body of /v1/responses. The objects that the reply repeats stay plain JSON, so that they keep every member."""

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
    service_tier: str | None = None


def read_response(data: bytes) -> Parsed:
    body = read_as(data, _Body)
    for name in _STATEFUL_FIELDS:
        if getattr(body, name):
            raise bad_request(_NOTHING_STORED.format(f"`{name}`"), name)
    if not (body.input or body.instructions):
        raise bad_request("`input` is required.", "input")

    tool_choice = _convert(body.tool_choice, str | _ToolChoice, "tool_choice")
    toolbox = Toolbox(chosen_names=() if isinstance(tool_choice, str) else tool_choice.function_names)
    # This comes before the settings are read, because an item of the input may change them.
    conversation = _conversation(body, toolbox)
    fields = _chat_fields(body)
    fields["tool_choice"] = _chat_tool_choice(tool_choice)
    only_warms_cache = bool(body.prompt_cache_options.prewarm)
    if only_warms_cache:
        # A worker must be asked for at least one token, which the writer then drops.
        fields["max_tokens"] = 1
    request = replace(conversation.as_request(fields), stream=body.stream)

    echoed_fields = {name: getattr(body, name) for name in _ECHOED_FIELDS}
    new_translation = partial(ResponseTranslation, echoed_fields, toolbox, only_warms_cache)
    return request, writer_for(new_translation, body.stream, drops_output=only_warms_cache)


def _chat_fields(body: _Body) -> Json:
    """Returns the body's settings under the names that they have in a chat. None stands for one that is not set."""
    if body.max_output_tokens == 0:
        raise bad_request("`max_output_tokens` must be at least 1. Leave it out for no limit.", "max_output_tokens")
    fields: Json = {
        "model": body.model,
        "service_tier": "flex" if body.service_tier == "flex" else None,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "max_tokens": body.max_output_tokens,
        "reasoning_effort": _convert(body.reasoning, _Reasoning, "reasoning").effort,
    }
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        fields["logprobs"] = True
        fields["top_logprobs"] = body.top_logprobs
    text_format = _convert(body.text, _Text, "text").format
    if text_format and text_format.type != "text":
        fields["response_format"] = _chat_response_format(text_format)
    fields["parallel_tool_calls"] = body.parallel_tool_calls
    return fields


def _chat_response_format(text_format: _Format) -> Json:
    if text_format.type == "json_object":
        return {"type": "json_object"}
    return schema_format(
        text_format.schema, text_format.name, description=text_format.description, strict=text_format.strict
    )


def _chat_tool_choice(tool_choice: str | _ToolChoice) -> str | Json:
    if isinstance(tool_choice, str):
        return tool_choice
    functions = [named_choice(name) for name in tool_choice.function_names]
    if tool_choice.type == "allowed_tools":
        if functions:
            return {"type": "allowed_tools", "allowed_tools": {"mode": tool_choice.mode, "tools": functions}}
        if tool_choice.mode == "auto":
            # Only hosted tools are allowed, and no call is required.
            return "none"
    elif functions:
        return functions[0]
    message = "`tool_choice` requires a tool that only OpenAI's servers can run. Name a function."
    raise bad_request(message, "tool_choice")


def _conversation(body: _Body, toolbox: Toolbox) -> Conversation:
    """Translates the body's tools, instructions and input. A `configuration_update` item changes the body itself."""
    conversation = Conversation()
    tools = _read_tools(body.tools)
    if tools and all(tool.type.startswith("web_search") for tool in tools):
        # The client would take the model's own words for the results of a search.
        raise bad_request("Only OpenAI's servers can search the web.", "tools")
    conversation.tools += toolbox.offer(tools)
    conversation.system(body.instructions or "")
    items = [_Item(content=body.input)] if isinstance(body.input, str) else body.input
    for item in items:
        # A reference may leave out its type, and then looks like a message without content.
        if item.type in _STATEFUL_ITEMS or (item.type == "message" and item.content is None):
            raise bad_request(_NOTHING_STORED.format("a reference to an item, or a compacted one"), "input")
        if item.type == "configuration_update":
            _update_settings(body, item)
        elif item.execution != "server":
            _add_item(item, conversation, toolbox)
    if conversation.is_prefilled:
        # In this API a trailing assistant message is a finished one. An engine would continue it, and only end it.
        conversation.user("Continue.")
    return conversation


def _update_settings(body: _Body, update: _Item) -> None:
    if update.tools:
        raise bad_request("Hostler takes no `tools` in a `configuration_update`. Use `additional_tools`.", "input")
    body.reasoning = update.reasoning or body.reasoning
    body.text = update.text or body.text


def _add_item(item: _Item, conversation: Conversation, toolbox: Toolbox) -> None:
    """Adds one item of the input. Items of other types, such as a hosted tool's calls, are left out."""
    call_id = item.call_id or item.id or ""
    function_name = flat_name(item.name or "", item.namespace)
    match item.type:
        case "message":
            _add_message(item, conversation)
        case "agent_message":
            conversation.user(*_parts(item.content))
        case "reasoning":
            conversation.assistant(reasoning="\n\n".join(_texts(item.content or item.summary)))
        case "function_call":
            conversation.call(call_id, function_name, item.arguments)
        case "custom_tool_call":
            conversation.call(call_id, function_name, {"input": item.input})
        case "local_shell_call" | "tool_search_call":
            conversation.call(call_id, item.type.removesuffix("_call"), item.action or item.arguments)
        case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output":
            conversation.result(call_id, *_parts(item.output))
        case "tool_search_output":
            conversation.result(call_id, *_load_tools(item, conversation, toolbox))
        case "additional_tools" if conversation.has_begun:
            # Adding them to `tools` now would change the start of the prompt, and lose its cache.
            conversation.system(*_load_tools(item, conversation, toolbox))
        case "additional_tools":
            conversation.tools += toolbox.offer(_read_tools(item.tools))


def _add_message(item: _Item, conversation: Conversation) -> None:
    if item.role == "assistant":
        conversation.assistant(*_texts(item.content))
    elif item.role == "user":
        conversation.user(*_parts(item.content))
    else:
        conversation.system(*_parts(item.content))


def _load_tools(item: _Item, conversation: Conversation, toolbox: Toolbox) -> list[str]:
    """Makes an item's tools callable in mid-conversation, and returns the texts that describe them."""
    return [conversation.load(function) for function in toolbox.add(_read_tools(item.tools))]


def _parts(content: str | list[_Content] | Json | None) -> list[Part]:
    """Returns the texts and images of a message's content or a tool's output. An object becomes its JSON text."""
    if isinstance(content, list):
        return [_part(entry) for entry in content]
    if isinstance(content, dict):
        return [msgspec.json.encode(content).decode()]
    return [content or ""]


def _part(content: _Content) -> Part:
    if content.image_url:
        return Image(content.image_url)
    if not content.text and _MEDIA_TYPE.search(content.type):
        message = f"Hostler can't read this `{content.type[:50]}`. Send text, or an image as a `data:` URL."
        raise bad_request(message, "input")
    return content.text or content.refusal


def _texts(content: str | list[_Content] | None) -> list[str]:
    return [part for part in _parts(content) if isinstance(part, str)]


def _read_tools(tools: object) -> tuple[Tool, ...]:
    return tuple(_convert(tools, tuple[Tool, ...], "tools"))


def _convert(value: object, kind: Any, field_name: str) -> Any:
    """Converts a field that was decoded as plain JSON to its type, or refuses the request."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise bad_request(f"`{field_name}` is not valid: {error}.", field_name) from None
