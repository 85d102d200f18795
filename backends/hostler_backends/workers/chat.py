"""Prepares a chat request for a chat template, reading it as llama-server does.

If the last message is the assistant's, the model is to continue that message. A template would close it, and begin
another. So that message is kept from the template, and its text is appended to the prompt afterwards.
"""

import json

from .markup import MISTRAL_REASONING, NORMAL, REASONING, Markup, ReplyStart
from .model import Body, RequestError, unsupported

CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
"""The chat template for a model that has none."""

# A template's variables are passed as keyword arguments, beside these arguments of the function that renders it.
_RESERVED_NAMES = {"messages", "tools", "tokenize", "add_generation_prompt", "chat_template", "continue_final_message"}


class Chat:
    """A request's messages, tools and variables, in the form that templates take."""

    def __init__(self, body: Body, markup: Markup) -> None:
        self.messages = [_template_message(message) for message in body["messages"]]
        self.tools = [_template_tool(tool) for tool in body.get("tools") or ()] or None
        self.variables = {**body.get("chat_template_kwargs", {})}
        self._markup = markup

        self._continued: Body = {}  # the assistant message that the model is to continue
        last = self.messages[-1]
        if last["role"] == "assistant" and not last.get("tool_calls"):
            self._continued = self.messages.pop()

        if reserved := _RESERVED_NAMES & self.variables.keys():
            raise RequestError(
                f"`chat_template_kwargs` may set only the template's own variables, and not `{min(reserved)}`."
            )
        if self._continued and not markup.can_be_steered:
            raise unsupported("This engine can't continue an assistant message in this model's format.")
        for message in self.messages:
            _place_reasoning(message, markup)

    @property
    def is_text_only(self) -> bool:
        return all(isinstance(message["content"], str) for message in self.messages)

    def finish_prompt(self, prompt: str) -> tuple[str, ReplyStart]:
        """Takes what the template rendered, and appends the assistant message that is to be continued, if any.

        It returns the whole prompt, and where that leaves the reply.
        """
        content = self._continued.get("content", "")
        reasoning = self._continued.get("reasoning_content") or ""
        initial_state = self._markup.initial_state
        headers = self._markup.headers
        markers = self._markup.reasoning
        if not markers:
            return prompt + content, ReplyStart(initial_state, keep_leading_space=True)

        # A template may open the reasoning itself. It may also close it at once, to turn reasoning off.
        is_open = prompt.rstrip().endswith(markers.start)
        is_closed = prompt.rstrip().endswith(markers.end)

        if reasoning and not is_closed:
            if not is_open:
                prompt += markers.start + markers.after_start
            prompt += reasoning
            is_open = True
        if content:
            if is_open:
                prompt += markers.before_end + markers.end + markers.after_end + headers.message
            return prompt + headers.answer + content, ReplyStart(NORMAL, keep_leading_space=True)
        if is_open:
            return prompt, ReplyStart(REASONING, keep_leading_space=bool(reasoning))
        return prompt, ReplyStart(initial_state, may_reason=not is_closed)


def callable_tools(body: Body) -> list[Body]:
    """All the tools that the model may call.

    `loaded_tools` is Hostler's own field. The conversation describes those tools, so the template doesn't get them.
    """
    if not body.get("tools") or body.get("tool_choice") == "none":
        return []
    return [*body["tools"], *body.get("loaded_tools", ())]


def _place_reasoning(message: Body, markup: Markup) -> None:
    """Puts an earlier message's reasoning where the templates that don't read `reasoning_content` look for it."""
    reasoning = message.get("reasoning_content")
    content = message["content"]
    if not (reasoning and isinstance(reasoning, str) and isinstance(content, str)):
        return
    if markup.reasoning == MISTRAL_REASONING:
        message["content"] = MISTRAL_REASONING.start + reasoning + MISTRAL_REASONING.end + content
    elif markup.headers.call and content and "tool_calls" in message:
        # gpt-oss's template has one place for both before a call, and refuses a message that has both.
        message["thinking"] = f"{reasoning}\n\n{content}"
        message["content"] = ""
    else:
        message["thinking"] = reasoning


def _template_tool(tool: Body) -> Body:
    """Gives a tool the description that the API lets it leave out, because some templates fail without one."""
    function = tool["function"]
    return {**tool, "function": {**function, "description": function.get("description") or ""}}


def _template_message(message: Body) -> Body:
    """A copy of a message, with its content as one string unless it has a part that is not text."""
    converted = dict(message)
    content = message.get("content") or ""
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        content = "\n".join(part["text"] for part in content)
    converted["content"] = content
    # An empty `tool_calls` is left out, because some templates only test whether the key is there.
    if calls := converted.pop("tool_calls", None):
        converted["tool_calls"] = [_template_call(call) for call in calls]
    return converted


def _template_call(call: Body) -> Body:
    """A copy of an earlier tool call. OpenAI sends its arguments as JSON text, and templates take an object."""
    function = call["function"]
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            raise RequestError(
                "The `arguments` of an earlier tool call are not JSON. Correct them, or leave that call out."
            ) from None
    return {**call, "function": {**function, "arguments": arguments}}
