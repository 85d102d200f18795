"""A Responses request as an OpenAI chat."""

from functools import partial
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ...errors import bad_request
from ..body import read_as
from ..conversation import Conversation, Image, Part, named_choice, schema_format
from ..dialect import Parsed
from ..translation import Json, writer_for
from .replies import Response
from .tools import Tool, Toolbox, flat_name

_STATELESS = "Hostler stores no responses, so it can't take {}. Send the whole history as `input`."
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "top_p",
    "tool_choice",
)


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
    arguments: str | Json = ""
    input: str = ""
    action: Json | None = None
    output: str | list[_Content] | Json | None = None
    tools: tuple[Tool, ...] = ()


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "reply"
    schema: Json | None = None


class _Text(Struct):
    format: _Format | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _ToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "tuple[_ToolChoice, ...]" = ()


class _Request(Struct):
    model: str
    input: str | list[_Item] = ""
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    include: tuple[str, ...] = ()
    tools: tuple[Json, ...] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text | None = None
    reasoning: _Reasoning | None = None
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
    conversation, toolbox = Conversation(), Toolbox()
    conversation.tools += toolbox.add(_converted(request, "tools", tuple[Tool, ...]))
    conversation.system(request.instructions or "")
    for item in [_Item(content=request.input)] if isinstance(request.input, str) else request.input:
        if item.type in ("item_reference", "compaction") or (item.type == "message" and item.content is None):
            raise bad_request(_STATELESS.format("a reference to an item, or a compacted one"), "input")
        _add(item, conversation, toolbox)
    if conversation.is_prefilled:  # here it is a finished message, and an engine would only end it again
        conversation.user("Continue.")
    echo = {"model": request.model, "tools": request.tools, **{name: getattr(request, name) for name in _ECHOED}}
    call = conversation.as_call(_fields(request))
    return call, writer_for(partial(Response, echo, toolbox), request.stream)


def _converted(request: _Request, name: str, kind: Any) -> Any:
    """For the fields that the reply repeats as they came."""
    try:
        return msgspec.convert(getattr(request, name), kind)
    except msgspec.ValidationError as error:
        raise bad_request(f"`{name}` is not valid: {error}.", name) from None


def _fields(request: _Request) -> Json:
    fields = {name: getattr(request, name) for name in ("model", "temperature", "top_p")}
    fields |= {
        "max_tokens": request.max_output_tokens,
        "reasoning_effort": request.reasoning and request.reasoning.effort,
    }
    if request.top_logprobs or "message.output_text.logprobs" in request.include:
        fields |= {"logprobs": True, "top_logprobs": request.top_logprobs}
    if (wanted := request.text and request.text.format) and wanted.type != "text":
        plain = wanted.type == "json_object"
        fields["response_format"] = {"type": wanted.type} if plain else schema_format(wanted.schema, wanted.name)
    fields["tool_choice"] = _tool_choice(_converted(request, "tool_choice", str | _ToolChoice))
    fields["parallel_tool_calls"] = request.parallel_tool_calls
    return fields


def _tool_choice(choice: str | _ToolChoice) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.type == "allowed_tools":
        return {"type": choice.type, choice.type: {"mode": choice.mode, "tools": list(map(_tool_choice, choice.tools))}}
    return named_choice(flat_name(choice.name, choice.namespace))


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
            conversation.result(call_id, *map(conversation.load, toolbox.add(item.tools)))
        case "additional_tools", _ if conversation.has_begun:
            conversation.system(*map(conversation.load, toolbox.add(item.tools)))
        case "additional_tools", _:
            conversation.tools += toolbox.add(item.tools)


def _parts(content: str | list[_Content] | Json | None) -> list[Part]:
    if not isinstance(content, list):
        return [msgspec.json.encode(content).decode() if isinstance(content, dict) else content or ""]
    for part in content:
        if part.type in ("input_file", "input_audio") or (part.type == "input_image" and not part.image_url):
            raise bad_request(
                f"Hostler can't read this `{part.type}`. Send text, or an image as a `data:` URL.", "input"
            )
    return [Image(part.image_url) if part.image_url else part.text or part.refusal for part in content]


def _texts(content: str | list[_Content] | None) -> list[str]:
    return [part for part in _parts(content) if isinstance(part, str)]
