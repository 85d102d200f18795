"""Rewrites the spellings of a request that no engine understands into ones that all of them do."""

from msgspec.structs import replace

from ..protocol.history import normalize_history
from ..protocol.request import Kind, Request
from ..protocol.template_rules import TemplateRules


def simplify(request: Request, rules: TemplateRules) -> Request:
    """Returns a chat with a history that its template accepts, a simple tool choice, and its template's variables."""
    if request.kind is not Kind.CHAT:
        return request
    messages = normalize_history(request.messages, rules)
    # A history that needed no repair stays as it is, with the JSON that it came as.
    if messages != request.messages:
        request = replace(request, messages=messages)
    return _with_reasoning_variable(_with_simple_tool_choice(request))


def _with_simple_tool_choice(request: Request) -> Request:
    """Offers only the chosen tools, because engines know no `tool_choice` but none, auto and required."""
    choice = request.tool_choice
    if not isinstance(choice, dict):
        return request
    allowed = choice.get("allowed_tools") or {"mode": "required", "tools": [choice]}
    names = {tool["function"]["name"] for tool in allowed["tools"]}
    tools = [tool for tool in (*request.tools, *request.loaded_tools) if tool["function"]["name"] in names]
    return replace(request, tools=tools, loaded_tools=(), tool_choice=allowed["mode"])


def _with_reasoning_variable(request: Request) -> Request:
    """Passes the reasoning effort to the template, which decides about reasoning and sees only its own variables."""
    effort = request.reasoning_effort
    if not effort and isinstance(request.reasoning, dict):
        effort = request.reasoning.get("effort")
    if not effort:
        return request
    variable = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
    return replace(request, chat_template_kwargs={**variable, **(request.chat_template_kwargs or {})})
