"""Builds an OpenAI chat from another API's history, which comes as blocks or items and not as whole messages.

It only translates. What a chat template would refuse is mended later, by the history normaliser.
"""

import json
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from hostler_backends.protocol.chunks import read_members
from hostler_backends.protocol.fields import CHAT
from hostler_backends.protocol.request import Json, Request

from .openai.checks import check_fields
from .openai.requests import chat_request


@dataclass(frozen=True)
class Image:
    url: str


Part = str | Image


@dataclass
class _Turn:
    """One message in the making."""

    role: str
    parts: list[Part] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str = ""

    def as_message(self) -> Json:
        message: Json = {"role": self.role, "content": _content(self.parts)}
        if self.role == "tool":
            message["tool_call_id"] = self.call_id
        reasoning = "\n\n".join(text for text in self.reasoning if text)
        if reasoning:
            message["reasoning_content"] = reasoning
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class Conversation:
    """A chat that is added to piece by piece. Pieces that one role adds in a row become one message."""

    def __init__(self) -> None:
        self.tools: list[Json] = []
        self.has_begun = False  # Whether the assistant has spoken.
        self._loaded_tools: dict[str, Json] = {}
        self._turns: list[_Turn] = []

    @property
    def is_prefilled(self) -> bool:
        """Whether it ends in the assistant's own words, which a model would go on from."""
        if not self._turns:
            return False
        last = self._turns[-1]
        return last.role == "assistant" and not last.calls and any((*last.parts, *last.reasoning))

    def system(self, *parts: Part) -> None:
        if any(parts):
            self._turn("system").parts += parts

    def user(self, *parts: Part) -> None:
        self._turn("user").parts += parts

    def assistant(self, *parts: str, reasoning: str = "") -> None:
        turn = self._turn("assistant")
        turn.parts += parts
        turn.reasoning.append(reasoning)

    def call(self, call_id: str, name: str, arguments: object) -> None:
        """Adds a tool call by the assistant."""
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": name, "arguments": arguments}
        self._turn("assistant").calls.append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str, *parts: Part) -> None:
        """Adds a tool's result."""
        self._turns.append(_Turn("tool", list(parts), call_id=call_id))

    def load(self, tool: Json) -> str:
        """Makes a tool callable without changing the start of the prompt. It returns the text that describes it."""
        self._loaded_tools[tool["function"]["name"]] = tool
        return f"This tool can now be called: {json.dumps(tool['function'], ensure_ascii=False)}"

    def as_request(self, fields: Json) -> Request:
        """Returns the chat as a request with these further fields, checked as a client's own chat would be."""
        members = read_members(msgspec.json.encode(without_unset(fields) | self._tool_fields()))
        values = check_fields(members, CHAT)
        if self._turns:
            values["messages"] = [turn.as_message() for turn in self._turns]
        return replace(chat_request(members, values), translated=True)

    def _tool_fields(self) -> Json:
        last_of_each_name = {tool["function"]["name"]: tool for tool in self.tools}
        tools = list(last_of_each_name.values())
        loaded = [tool for name, tool in self._loaded_tools.items() if tool != last_of_each_name.get(name)]
        if not tools:
            return {"tools": loaded}
        return {"tools": tools, "loaded_tools": loaded}

    def _turn(self, role: str) -> _Turn:
        """Returns the last turn if it is this role's, and otherwise a new one."""
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
            self.has_begun = self.has_begun or role == "assistant"
        return self._turns[-1]


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None = None) -> Json:
    """Returns an entry of a chat's `tools`."""
    function: Json = {"name": name, "description": description or "", "parameters": parameters or {"type": "object"}}
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def named_choice(name: str) -> Json:
    """Returns the `tool_choice` that forces one tool."""
    return {"type": "function", "function": {"name": name}}


def schema_format(schema: Json | None, name: str = "reply", **more: object) -> Json:
    """Returns the `response_format` that asks for a schema."""
    return {"type": "json_schema", "json_schema": {"name": name, "schema": schema, **without_unset(more)}}


def withdrawal(tool: str) -> str:
    """Returns the text that withdraws a tool. Taking it out of `tools` would change the start of the prompt."""
    return f"The tool {tool} can no longer be called."


def without_unset(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _content(parts: list[Part]) -> str | list[Json]:
    """Returns a message's `content`. Text alone is one string, however the client cut it into blocks."""
    parts = [part for part in parts if part]
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n\n".join(texts)
    return [_content_part(part) for part in parts]


def _content_part(part: Part) -> Json:
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    return {"type": "text", "text": part}
