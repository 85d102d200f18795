"""Function, custom and namespace tools as a chat's plain functions, and back."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct

from hostler_backends.protocol.request import Json

from ...errors import bad_request
from ..conversation import function_tool

SEARCH = "tool_search"
# Only OpenAI's models know the schemas of these.
_CLIENT_RUN = ("local_shell", "shell", "apply_patch", "computer", "computer_use_preview")
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    execution: str | None = None
    defer_loading: bool | None = None
    format: Json | None = None
    tools: "tuple[Tool, ...]" = ()


@dataclass(frozen=True)
class Origin:
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    custom: bool = False
    searches: bool = False


class Toolbox:
    def __init__(self, chosen: Collection[str]) -> None:
        self._chosen = chosen  # by `tool_choice`, and so never deferred
        self._origins: dict[str, Origin] = {}

    def offer(self, tools: Sequence[Tool]) -> Iterator[Json]:
        """For the prompt's head. With the client's own search, a deferred tool comes when that finds it."""
        return self.add(tools, defers=any(tool.type == SEARCH and tool.execution == "client" for tool in tools))

    def add(self, tools: Sequence[Tool], namespace: str | None = None, defers: bool = False) -> Iterator[Json]:
        """Hosted tools are skipped: nothing here could run them."""
        for tool in tools:
            name, custom = flat_name(tool.name, namespace), tool.type == "custom"
            if defers and tool.defer_loading and name not in self._chosen:
                continue
            if tool.type == "namespace":
                yield from self.add(tool.tools, tool.name, defers)
            elif custom or tool.type == "function":
                self._origins[name] = Origin(tool.name, namespace, custom)
                yield function_tool(name, _description(tool), _TEXT_INPUT if custom else tool.parameters, tool.strict)
            elif tool.type == SEARCH and tool.execution == "client":
                self._origins[SEARCH] = Origin(SEARCH, searches=True)
                yield function_tool(SEARCH, tool.description, tool.parameters)
            elif tool.type in _CLIENT_RUN or tool.execution == "client":
                raise bad_request(f"No local model knows the tool {tool.type}. Offer it as a `function`.", "tools")

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin(name)


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _description(tool: Tool) -> str | None:
    if grammar := (tool.format or {}).get("definition"):
        return f"{tool.description or ''}\n`input` must follow this grammar:\n{grammar}".lstrip()
    return tool.description
