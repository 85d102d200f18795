"""A chat request in the form that templates take, read as llama-server reads it."""

import json

from .markup import NORMAL, REASONING, Markup, Opening
from .model import Body, Refusal, unsupported

CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
"""For a model that has no template."""

_NOT_VARIABLES = {"messages", "tools", "tokenize", "add_generation_prompt", "chat_template", "continue_final_message"}


class Chat:
    def __init__(self, body: Body, markup: Markup) -> None:
        self.messages = [_message(message) for message in body["messages"]]
        self.tools = body.get("tools") or None
        self.variables = {**body.get("chat_template_kwargs", {})}
        self._markup = markup
        last = self.messages[-1]
        self._begun = self.messages.pop() if last["role"] == "assistant" and not last.get("tool_calls") else {}
        if taken := _NOT_VARIABLES & self.variables.keys():
            raise Refusal(f"`chat_template_kwargs` may set only the template's own variables, and not `{min(taken)}`.")
        if calls_tools(body) and not markup.call:
            raise unsupported("This engine can't read this model's tool calls. Run it on llama-server.")
        if self._begun and markup.first_part:
            raise unsupported("This engine can't continue an assistant message in this model's format.")

    def complete(self, rendered: str) -> tuple[str, Opening]:
        """Adds a trailing assistant message to the prompt for the others, so that the model goes on with it."""
        content, reasoning = self._begun.get("content", ""), self._begun.get("reasoning_content") or ""
        if not self._markup.think:
            return rendered + content, Opening(self._markup.first_part or NORMAL, begun=True)
        start, end = self._markup.think
        thinking, thought = rendered.rstrip().endswith(start), rendered.rstrip().endswith(end)
        if reasoning and not thought:
            rendered, thinking = rendered + ("" if thinking else f"{start}\n") + reasoning, True
        if content:
            return rendered + (f"\n{end}\n\n" if thinking else "") + content, Opening(begun=True)
        if thinking:
            return rendered, Opening(REASONING, begun=bool(reasoning))
        return rendered, Opening(self._markup.first_part or NORMAL, may_think=not thought)


def calls_tools(body: Body) -> bool:
    return bool(body.get("tools")) and body.get("tool_choice") != "none"


def callable_tools(body: Body) -> list[Body]:
    return [*body.get("tools", ()), *body.get("loaded_tools", ())]


def _message(given: Body) -> Body:
    message = dict(given)
    parts = given.get("content") or ""
    if isinstance(parts, list) and all(part["type"] == "text" for part in parts):
        parts = "\n".join(part["text"] for part in parts)
    message["content"] = parts
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_call(call) for call in calls]
    return message


def _call(call: Body) -> Body:
    function = call["function"]
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        raise Refusal(
            "The `arguments` of an earlier tool call are not JSON. Correct them, or leave that call out."
        ) from None
    return {**call, "function": {**function, "arguments": arguments}}
