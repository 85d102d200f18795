"""Reads the body of an Anthropic Messages request, and translates it to an OpenAI chat."""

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
from ...upstream.activity import estimate_tokens
from ..body import read_as
from ..conversation import Conversation, Image, Part, function_tool, named_choice, schema_format, withdrawal
from ..dialect import Parsed
from ..openai.replies import CountWriter
from ..writers import writer_for
from .replies import MessageTranslation

# Claude Code begins its system prompt with this line. It differs between requests, and would defeat the prompt cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n*")
# The types of the tools that a client runs, but whose schemas only Anthropic's models know. A date follows each.
_BUILT_IN_CLIENT_TOOLS = ("bash", "text_editor", "computer", "memory", "browser", "wait")
_EFFORTS = {"xhigh": "high", "max": "high"}  # The efforts that are lowered to one that local models know.


class _Block(Struct):
    """A content block of any type. It has the members of all the types that Hostler reads."""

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
    """The `source` of an image or a document."""

    type: str
    media_type: str = ""
    data: str = ""
    content: str | list[_Block] = ""


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block] | None = None

    def __post_init__(self) -> None:
        # A system message may hold nothing but settings.
        if self.content is None and self.role != "system":
            raise ValueError("A message needs its `content`")


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    defer_loading: bool | None = None
    strict: bool | None = None
    input_examples: list[Any] | None = None

    @property
    def is_custom(self) -> bool:
        """Whether the client defines it with a schema. Any other tool is one of Anthropic's own."""
        return self.type in (None, "custom")

    def as_function(self) -> Json:
        """Returns it as an entry of a chat's `tools`, which has no place for examples but the description."""
        description = self.description or ""
        if self.input_examples:
            description += f"\nExamples: {json.dumps(self.input_examples, ensure_ascii=False)}"
        return function_tool(self.name, description, self.input_schema, self.strict)


class _ToolChange(Struct):
    """The `tool` of a block that adds or removes a tool in mid-conversation."""

    name: str = ""
    definition: _Tool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Typed(Struct):
    """A setting that has a `type`: `thinking`, or an output format, which also has a `schema`."""

    type: str = ""
    schema: Json | None = None


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Typed | None = None


class _Body(Struct):
    """The body of /v1/messages and of count_tokens."""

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
    output_config: _OutputConfig | None = None
    output_format: _Typed | None = None

    @property
    def thinks(self) -> bool:
        """Whether the model is to think. In this API it does so only when asked."""
        return self.thinking is not None and self.thinking.type != "disabled"

    @property
    def only_warms_cache(self) -> bool:
        """Whether the client wants the prompt cached, and no output."""
        return self.max_tokens == 0


def read_messages(data: bytes) -> Parsed:
    body = read_as(data, _Body)
    conversation = _conversation(body)
    request = conversation.as_request(_chat_fields(body))
    needs = request.needs
    if conversation.is_prefilled:
        needs |= {Ability.CONTINUE}
    request = replace(request, needs=needs, stream=body.stream, names_stop=bool(request.stop))
    new_translation = partial(MessageTranslation, body.model, body.thinks, estimate_tokens(data))
    return request, writer_for(new_translation, body.stream, drops_output=body.only_warms_cache)


def read_count(data: bytes) -> Parsed:
    body = read_as(data, _Body)
    request = _conversation(body).as_request(_chat_fields(body))
    return Count(request), CountWriter


def _chat_fields(body: _Body) -> Json:
    """Returns the body's settings under OpenAI's names. None stands for one that is not set."""
    fields: Json = {
        "model": body.model,
        # A worker must be asked for at least one token, which the writer then drops.
        "max_tokens": 1 if body.only_warms_cache else body.max_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "top_k": body.top_k,
        "stop": [text for text in body.stop_sequences if text] or None,
    }
    output = body.output_config or _OutputConfig()
    output_format = output.format or body.output_format
    if output_format:
        fields["response_format"] = schema_format(output_format.schema)
    fields["chat_template_kwargs"] = {"enable_thinking": body.thinks}
    if body.thinks and output.effort:
        fields["reasoning_effort"] = _EFFORTS.get(output.effort, output.effort)
    if body.tool_choice:
        fields["tool_choice"] = _chat_tool_choice(body.tool_choice)
        if body.tool_choice.disable_parallel_tool_use:
            fields["parallel_tool_calls"] = False
    return fields


def _chat_tool_choice(tool_choice: _ToolChoice) -> str | Json:
    if tool_choice.type == "tool":
        return named_choice(tool_choice.name)
    if tool_choice.type == "any":
        return "required"
    return tool_choice.type


def _conversation(body: _Body) -> Conversation:
    """Translates the body's tools, system prompt and messages."""
    forced_name = body.tool_choice.name if body.tool_choice else None
    _check_tools(body.tools, forced_name)
    # The other tools run on Anthropic's servers, and are left out.
    custom_tools = [tool for tool in body.tools if tool.is_custom]
    functions = {tool.name: tool.as_function() for tool in custom_tools}
    # If it is Anthropic's search that would find the deferred tools, nothing here could, so none is deferred.
    has_hosted_search = any(tool.type and tool.type.startswith("tool_search") for tool in body.tools)

    conversation = Conversation()
    for tool in custom_tools:
        is_deferred = tool.defer_loading and not has_hosted_search and tool.name != forced_name
        if not is_deferred:
            conversation.tools.append(functions[tool.name])
    reader = _BlockReader(conversation, functions)
    for message in (_Message("system", body.system), *body.messages):
        for block in _blocks(message.content or ""):
            reader.add(message.role, block)
    return conversation


def _check_tools(tools: tuple[_Tool, ...], forced_name: str | None) -> None:
    """Refuses a request that relies on one of Anthropic's own tools."""
    for tool in tools:
        if tool.type and tool.type.startswith(_BUILT_IN_CLIENT_TOOLS):
            fix = "Give it an `input_schema` in the place of its `type`."
            raise bad_request(f"No local model knows the tool {tool.type[:50]}. {fix}", "tools")
    hosted_names = [tool.name for tool in tools if not tool.is_custom]
    if tools and len(hosted_names) == len(tools):
        # The client would take the model's own words for the tool's results.
        raise bad_request(f"Only Anthropic's servers can run the tool {hosted_names[0][:50]}.", "tools")
    if forced_name and forced_name in hosted_names:
        raise bad_request(f"Only Anthropic's servers can run the tool {forced_name[:50]}.", "tool_choice")


class _BlockReader:
    """Adds content blocks to a conversation."""

    def __init__(self, conversation: Conversation, functions: dict[str, Json]) -> None:
        self._conversation = conversation
        self._functions = functions  # The request's tools by name, including the deferred ones that a block may load.

    def add(self, role: str, block: _Block) -> None:
        conversation = self._conversation
        if role == "system":
            conversation.system(*map(_without_billing_header, self._parts(block)))
        elif block.type == "tool_result":
            parts = self._parts_of_content(block.content)
            if block.is_error or block.status == "failed":
                parts.insert(0, "The tool failed.")
            conversation.result(block.tool_use_id, *parts)
        elif role == "user":
            conversation.user(*self._parts(block))
        elif block.type == "tool_use":
            conversation.call(block.id, block.name, block.input or {})
        elif block.type == "compaction":
            conversation.assistant(*map(str, self._parts(block)))
        else:
            conversation.assistant(block.text, reasoning=block.thinking)

    def _parts(self, block: _Block) -> list[Part]:
        """Returns the texts and images of a block, some of which may be empty. A block that names a tool loads it."""
        source = block.source if isinstance(block.source, _Source) else _Source(type="")
        if block.type == "image":
            if source.type != "base64":
                raise bad_request("Hostler fetches nothing for a request. Send images as `base64`.", "messages")
            return [Image(f"data:{source.media_type};base64,{source.data}")]

        if block.tool and block.type == "tool_removal":
            return [withdrawal(block.tool.name)]
        if block.tool and block.tool.definition:
            if not block.tool.definition.input_schema:
                # It is one of Anthropic's own tools.
                return []
            return [self._conversation.load(block.tool.definition.as_function())]
        tool_name = block.tool.name if block.tool else block.tool_name
        if tool_name in self._functions:
            return [self._conversation.load(self._functions[tool_name])]

        if block.type == "document" and source.type not in ("text", "content"):
            return ["[A document is left out here, because this model can read only text.]"]
        # Any other block gives whatever text it has. A search result's `source` is a string, such as its URL.
        citation = block.source if isinstance(block.source, str) else ""
        text = block.text or source.data or block.tool_name
        nested_parts = self._parts_of_content(source.content or block.content)
        return [block.title or "", citation, block.context or "", text, *nested_parts]

    def _parts_of_content(self, content: str | list[_Block] | Json | None) -> list[Part]:
        parts = []
        for block in _blocks(content):
            parts += self._parts(block)
        return parts


def _without_billing_header(part: Part) -> Part:
    return _BILLING_HEADER.sub("", part) if isinstance(part, str) else part


def _blocks(content: str | list[_Block] | Json | None) -> list[_Block]:
    """Returns a `content` as blocks. A string is one text block, and an object gives none."""
    if isinstance(content, str):
        return [_Block(type="text", text=content)]
    if isinstance(content, list):
        return content
    return []
