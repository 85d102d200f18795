"""A Messages request as an OpenAI chat."""

import re
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hostler_backends.engines.adapter import Ability

from ...errors import bad_request
from ...relay import COUNT
from ..body import read_as
from ..conversation import Conversation, Image, Part, function_tool, named_choice, schema_format
from ..dialect import Parsed
from ..translation import Json, writer_for
from .replies import CountWriter, Message

# It differs between requests, and would defeat the cache.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_CLIENT_RUN = ("bash", "text_editor", "computer", "memory")  # tools whose schemas only Anthropic's models know
_EFFORTS = {"xhigh": "high", "max": "high"}


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    is_error: bool | None = None
    title: str | None = None
    context: str | None = None
    source: "str | _Source | None" = None
    content: "str | list[_Block] | Json | None" = None


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    content: str | list[_Block] = ""


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    defer_loading: bool | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Typed(Struct):
    type: str = ""
    schema: Json | None = None


class _Output(Struct):
    effort: str | None = None
    format: _Typed | None = None


class _Request(Struct):
    model: str
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Block] = ""
    max_tokens: int | None = None
    stream: bool = False
    stop_sequences: tuple[str, ...] = ()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: tuple[_Tool, ...] = ()
    tool_choice: _ToolChoice | None = None
    thinking: _Typed | None = None
    output_config: _Output | None = None
    output_format: _Typed | None = None


def read_messages(body: bytes) -> Parsed:
    request = read_as(body, _Request)
    conversation = _History(request).conversation
    call = conversation.as_call(_fields(request))
    call.names_stop = "stop" in call.fields
    if conversation.is_prefilled:
        call.needs |= {Ability.CONTINUE}
    shows_thinking = not (request.thinking and request.thinking.type == "disabled")
    return call, writer_for(partial(Message, request.model, shows_thinking), request.stream)


def read_count(body: bytes) -> Parsed:
    request = read_as(body, _Request)
    call = _History(request).conversation.as_call(_fields(request))
    call.route = COUNT
    return call, CountWriter


def _fields(request: _Request) -> Json:
    fields = {name: getattr(request, name) for name in ("model", "max_tokens", "temperature", "top_p", "top_k")}
    fields["stop"] = list(filter(None, request.stop_sequences)) or None
    output = request.output_config or _Output()
    if wanted := output.format or request.output_format:
        fields["response_format"] = schema_format(wanted.schema)
    if request.thinking is None or request.thinking.type == "disabled":  # in this API, thinking is asked for
        fields["chat_template_kwargs"] = {"enable_thinking": False}
    elif output.effort:
        fields["reasoning_effort"] = _EFFORTS.get(output.effort, output.effort)
    if choice := request.tool_choice:
        fields["tool_choice"] = {"any": "required", "tool": named_choice(choice.name)}.get(choice.type, choice.type)
        fields["parallel_tool_calls"] = False if choice.disable_parallel_tool_use else None
    return fields


class _History:
    def __init__(self, request: _Request) -> None:
        self.conversation = conversation = Conversation()
        if unknown := next((tool.type for tool in request.tools if (tool.type or "").startswith(_CLIENT_RUN)), None):
            raise bad_request(
                f"No local model knows the tool {unknown[:50]}. Give it an `input_schema` in the place of its `type`.",
                "tools",
            )
        # Other typed tools run on Anthropic's servers. If one of them is the search, nothing can be deferred.
        own = [tool for tool in request.tools if tool.type in (None, "custom")]
        defers = not any((tool.type or "").startswith("tool_search") for tool in request.tools)
        chosen = request.tool_choice and request.tool_choice.name
        self._tools = {
            tool.name: function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in own
        }
        conversation.tools = [
            self._tools[tool.name] for tool in own if not (tool.defer_loading and defers) or tool.name == chosen
        ]
        for message in (_Message("system", request.system), *request.messages):
            for block in _blocks(message.content or ""):
                self._add(message.role, block)

    def _add(self, role: str, block: _Block) -> None:
        conversation = self.conversation
        if role == "system":
            conversation.system(
                *(_ATTRIBUTION.sub("", each) if isinstance(each, str) else each for each in self._parts(block))
            )
        elif block.type == "tool_result":
            parts = [part for each in _blocks(block.content) for part in self._parts(each)]
            conversation.result(block.tool_use_id, *(["The tool failed."] if block.is_error else []), *parts)
        elif role == "user":
            conversation.user(*self._parts(block))
        elif block.type == "tool_use":
            conversation.call(block.id, block.name, block.input or {})
        else:
            conversation.assistant(block.text, reasoning=block.thinking)

    def _parts(self, block: _Block) -> list[Part]:
        source = block.source if isinstance(block.source, _Source) else _Source("")
        if block.type == "image":
            if source.type != "base64":
                raise bad_request(
                    "Hostler fetches nothing for a request. Send an image with a `base64` source.", "messages"
                )
            return [Image(f"data:{source.media_type};base64,{source.data}")]
        if block.type == "tool_reference" and block.tool_name in self._tools:
            return [self.conversation.load(self._tools[block.tool_name])]
        if block.type == "document" and source.type not in ("text", "content"):
            return ["[A document is left out here, because this model can read only text.]"]
        inner = (part for each in _blocks(source.content or block.content) for part in self._parts(each))
        return [block.title or "", block.context or "", block.text or source.data or block.tool_name, *inner]


def _blocks(content: str | list[_Block] | Json | None) -> list[_Block]:
    return [_Block("text", content)] if isinstance(content, str) else content if isinstance(content, list) else []
