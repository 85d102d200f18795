"""A Messages request as an OpenAI chat."""

import json
import re
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.request import Json

from ...errors import bad_request
from ...relay import Count
from ..body import read_as
from ..conversation import Conversation, Image, Part, function_tool, named_choice, schema_format, withdrawal
from ..dialect import Parsed
from ..translation import writer_for
from .replies import CountWriter, Message

# It differs between requests, and would defeat the cache.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_CLIENT_RUN = ("bash", "text_editor", "computer", "memory", "browser", "wait")  # only Anthropic's models know these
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
    status: Any = None
    tool: "_ToolChange | None" = None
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
    content: str | list[_Block] | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "system":  # that may hold only settings
            raise ValueError("A message needs its `content`")


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    defer_loading: bool | None = None
    strict: bool | None = None
    input_examples: list[Any] | None = None

    def as_function(self) -> Json:
        examples = f"\nExamples: {json.dumps(self.input_examples, ensure_ascii=False)}" if self.input_examples else ""
        return function_tool(self.name, f"{self.description or ''}{examples}", self.input_schema, self.strict)


class _ToolChange(Struct):
    name: str = ""
    definition: _Tool | None = None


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
    max_tokens: Annotated[int, Meta(ge=-1)] | None = None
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

    @property
    def thinks(self) -> bool:
        """In this API, thinking is asked for."""
        return self.thinking is not None and self.thinking.type != "disabled"


def read_messages(body: bytes) -> Parsed:
    request = read_as(body, _Request)
    conversation = _History(request).conversation
    chat = conversation.as_request(_fields(request))
    needs = chat.needs | {Ability.CONTINUE} if conversation.is_prefilled else chat.needs
    chat = replace(chat, needs=needs, stream=request.stream, names_stop=bool(chat.stop))
    return chat, writer_for(partial(Message, request.model, request.thinks), request.stream, request.max_tokens == 0)


def read_count(body: bytes) -> Parsed:
    request = read_as(body, _Request)
    chat = _History(request).conversation.as_request(_fields(request))
    return Count(chat), CountWriter


def _fields(request: _Request) -> Json:
    fields = {name: getattr(request, name) for name in ("model", "max_tokens", "temperature", "top_p", "top_k")}
    if request.max_tokens == 0:  # only to warm the cache
        fields["max_tokens"] = 1
    fields["stop"] = list(filter(None, request.stop_sequences)) or None
    output = request.output_config or _Output()
    if wanted := output.format or request.output_format:
        fields["response_format"] = schema_format(wanted.schema)
    fields["chat_template_kwargs"] = {"enable_thinking": request.thinks}
    if request.thinks and output.effort:
        fields["reasoning_effort"] = _EFFORTS.get(output.effort, output.effort)
    if choice := request.tool_choice:
        fields["tool_choice"] = {"any": "required", "tool": named_choice(choice.name)}.get(choice.type, choice.type)
        fields["parallel_tool_calls"] = False if choice.disable_parallel_tool_use else None
    return fields


class _History:
    def __init__(self, request: _Request) -> None:
        self.conversation = conversation = Conversation()
        if unknown := next((tool.type for tool in request.tools if (tool.type or "").startswith(_CLIENT_RUN)), None):
            fix = "Give it an `input_schema` in the place of its `type`."
            raise bad_request(f"No local model knows the tool {unknown[:50]}. {fix}", "tools")
        # Other typed tools run on Anthropic's servers. If one of them is the search, nothing can be deferred.
        own = [tool for tool in request.tools if tool.type in (None, "custom")]
        defers = not any((tool.type or "").startswith("tool_search") for tool in request.tools)
        chosen = request.tool_choice and request.tool_choice.name
        if chosen and any(tool.name == chosen for tool in request.tools if tool not in own):
            raise bad_request(f"Only Anthropic's servers can run the tool {chosen[:50]}.", "tool_choice")
        self._tools = {tool.name: tool.as_function() for tool in own}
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
            failed = block.is_error or block.status == "failed"
            conversation.result(block.tool_use_id, *(["The tool failed."] if failed else []), *parts)
        elif role == "user":
            conversation.user(*self._parts(block))
        elif block.type == "tool_use":
            conversation.call(block.id, block.name, block.input or {})
        elif block.type == "compaction":
            conversation.assistant(*map(str, self._parts(block)))
        else:
            conversation.assistant(block.text, reasoning=block.thinking)

    def _parts(self, block: _Block) -> list[Part]:
        source = block.source if isinstance(block.source, _Source) else _Source("")
        if block.type == "image":
            if source.type != "base64":
                raise bad_request("Hostler fetches nothing for a request. Send images as `base64`.", "messages")
            return [Image(f"data:{source.media_type};base64,{source.data}")]
        if block.tool and block.type == "tool_removal":
            return [withdrawal(block.tool.name)]
        if block.tool and (new := block.tool.definition):
            return [self.conversation.load(new.as_function())] if new.input_schema else []
        if (name := block.tool.name if block.tool else block.tool_name) in self._tools:
            return [self.conversation.load(self._tools[name])]
        if block.type == "document" and source.type not in ("text", "content"):
            return ["[A document is left out here, because this model can read only text.]"]
        inner = (part for each in _blocks(source.content or block.content) for part in self._parts(each))
        origin = block.source if isinstance(block.source, str) else ""  # of a search result
        return [block.title or "", origin, block.context or "", block.text or source.data or block.tool_name, *inner]


def _blocks(content: str | list[_Block] | Json | None) -> list[_Block]:
    return [_Block("text", content)] if isinstance(content, str) else content if isinstance(content, list) else []
