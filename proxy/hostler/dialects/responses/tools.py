"""Translates the Responses API's tools to a chat's plain functions, and finds which tool a call was meant for."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct

from hostler_backends.protocol.request import Json

from ...errors import bad_request
from ..conversation import function_tool

_TOOL_SEARCH = "tool_search"
# The tools that a client runs, but whose schemas only OpenAI's models know.
_BUILT_IN_CLIENT_TOOLS = ("local_shell", "shell", "apply_patch", "computer", "computer_use_preview")
# A custom tool takes free text. As a function, it has that text as its one argument.
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Tool(Struct):
    """An entry of `tools`, of any type. A namespace holds further tools."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    execution: str | None = None
    defer_loading: bool | None = None
    format: Json | None = None
    tools: "tuple[Tool, ...]" = ()

    @property
    def is_client_search(self) -> bool:
        """Whether it is a tool search that the client runs, with which the model finds deferred tools."""
        return self.type == _TOOL_SEARCH and self.execution == "client"


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client knows it, which is how a call of it must be reported."""

    name: str
    namespace: str | None = None
    is_custom: bool = False
    is_search: bool = False


class Toolbox:
    """Translates one request's tools to functions, and remembers which tool each function stands for."""

    def __init__(self, chosen_names: Collection[str]) -> None:
        self._chosen_names = chosen_names  # The functions that `tool_choice` names. They are never deferred.
        self._client_tools: dict[str, ClientTool] = {}  # By function name.

    def offer(self, tools: Sequence[Tool]) -> Iterator[Json]:
        """Yields the functions for the start of the prompt.

        If the client has a tool search of its own, deferred tools are left out until that finds them.
        """
        return self.add(tools, skips_deferred=any(tool.is_client_search for tool in tools))

    def add(self, tools: Sequence[Tool], namespace: str | None = None, skips_deferred: bool = False) -> Iterator[Json]:
        """Yields a function for each tool. Those that OpenAI hosts are skipped, because nothing here could run them."""
        for tool in tools:
            name = flat_name(tool.name, namespace)
            if skips_deferred and tool.defer_loading and name not in self._chosen_names:
                continue
            if tool.type == "namespace":
                yield from self.add(tool.tools, tool.name, skips_deferred)
            elif tool.type in ("function", "custom"):
                is_custom = tool.type == "custom"
                self._client_tools[name] = ClientTool(tool.name, namespace, is_custom=is_custom)
                parameters = _CUSTOM_PARAMETERS if is_custom else tool.parameters
                yield function_tool(name, _description(tool), parameters, tool.strict)
            elif tool.is_client_search:
                self._client_tools[_TOOL_SEARCH] = ClientTool(_TOOL_SEARCH, is_search=True)
                yield function_tool(_TOOL_SEARCH, tool.description, tool.parameters)
            elif tool.type in _BUILT_IN_CLIENT_TOOLS or tool.execution == "client":
                raise bad_request(f"No local model knows the tool {tool.type}. Offer it as a `function`.", "tools")

    def client_tool(self, function_name: str) -> ClientTool:
        """Returns the tool that a function stands for. A name that was never offered is taken for a plain function."""
        return self._client_tools.get(function_name) or ClientTool(function_name)


def flat_name(name: str, namespace: str | None) -> str:
    """Returns a tool's name as a function. A chat has no namespaces, so the namespace becomes a prefix."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _description(tool: Tool) -> str | None:
    """Returns a tool's description, followed by its grammar if it has one. The model is only asked to follow that."""
    grammar = (tool.format or {}).get("definition")
    if grammar:
        return f"{tool.description or ''}\n`input` must follow this grammar:\n{grammar}".lstrip()
    return tool.description
