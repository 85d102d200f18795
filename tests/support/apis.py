"""One greedy chat in any of the four APIs, streamed or whole, with its reply in terms that are the same for all.

A history is the user's texts and the replies in turn. A text that follows a call is that call's result.
"""

import json
from dataclasses import dataclass, field

from support.sdks import TOOLS

APIS = ("chat", "responses", "messages", "ollama")
_FUNCTION = TOOLS[0]["function"]


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)  # Each is a name and its arguments.
    has_ended: bool = False  # It has the event that ends a whole reply.
    error: str | None = None


async def ask(http, api, model, history, limit, streams, with_tools):
    path, fields, read = _WAYS[api](_steps(history), limit, with_tools)
    response = await http.post(path, json={"model": model, "stream": streams, **fields})
    lines = [line.removeprefix("data: ") for line in response.text.split("\n")]
    reply = Reply()
    for event in (json.loads(line) for line in lines if line.startswith("{")):
        error = event.get("error") or event.get("response", {}).get("error")
        if error:
            reply.error = error if isinstance(error, str) else error["message"]
        else:
            read(event, reply)
    return reply


def _steps(history):
    """Yields each step's kind, its call's id, and its text or call."""
    for number, step in enumerate(history):
        if isinstance(step, str):
            yield ("result" if number and history[number - 1].calls else "user"), f"call{number - 1}", step
        elif step.calls:
            yield "call", f"call{number}", step.calls[0]
        else:
            yield "assistant", None, step.text


def _openai_messages(steps, spell_arguments):
    messages = []
    for kind, call_id, value in steps:
        if kind == "call":
            function = {"name": value[0], "arguments": spell_arguments(value[1])}
            messages.append({"role": "assistant", "tool_calls": [{"id": call_id, "function": function}]})
        elif kind == "result":
            messages.append({"role": "tool", "tool_call_id": call_id, "content": value})
        else:
            messages.append({"role": kind, "content": value})
    return messages


def _chat(steps, limit, with_tools):
    def read(event, reply):
        for choice in event["choices"]:
            message = choice.get("delta") or choice.get("message") or {}
            reply.text += message.get("content") or ""
            for call in message.get("tool_calls", ()):
                reply.calls.append((call["function"]["name"], json.loads(call["function"]["arguments"])))
            reply.has_ended = bool(choice["finish_reason"])

    fields = {"messages": _openai_messages(steps, json.dumps), "max_tokens": limit, "temperature": 0}
    return "/v1/chat/completions", {**fields, "tools": TOOLS[:1] if with_tools else []}, read


def _ollama(steps, limit, with_tools):
    def read(event, reply):
        reply.text += event["message"]["content"]
        for call in event["message"].get("tool_calls", ()):
            reply.calls.append((call["function"]["name"], call["function"]["arguments"]))
        reply.has_ended = event["done"]

    fields = {"messages": _openai_messages(steps, dict), "options": {"num_predict": limit, "temperature": 0}}
    return "/api/chat", {**fields, "tools": TOOLS[:1] if with_tools else []}, read


def _responses(steps, limit, with_tools):
    def read(event, reply):
        is_whole_reply = "output" in event
        if event.get("type") == "response.output_text.delta":
            reply.text += event["delta"]
        items = [event["item"]] if event.get("type") == "response.output_item.done" else event.get("output", ())
        for item in items:
            if item["type"] == "function_call":
                reply.calls.append((item["name"], json.loads(item["arguments"])))
            elif is_whole_reply and item["type"] == "message":
                reply.text += item["content"][0]["text"]
        reply.has_ended = is_whole_reply or event["type"] in ("response.completed", "response.incomplete")

    items = []
    for kind, call_id, value in steps:
        if kind == "call":
            call = {"call_id": call_id, "name": value[0], "arguments": json.dumps(value[1])}
            items.append({"type": "function_call", **call})
        elif kind == "result":
            items.append({"type": "function_call_output", "call_id": call_id, "output": value})
        else:
            items.append({"role": kind, "content": value})
    tools = [{"type": "function", **_FUNCTION}] if with_tools else []
    return "/v1/responses", {"input": items, "tools": tools, "max_output_tokens": limit, "temperature": 0}, read


def _messages(steps, limit, with_tools):
    names = []

    def read(event, reply):
        delta = event.get("delta", {})
        reply.text += delta.get("text", "")
        names.append(event.get("content_block", {}).get("name"))
        if "partial_json" in delta:
            reply.calls.append((names[-2], json.loads(delta["partial_json"])))
        for block in event.get("content", ()):
            reply.text += block.get("text", "")
            if block["type"] == "tool_use":
                reply.calls.append((block["name"], block["input"]))
        reply.has_ended = event["type"] in ("message", "message_stop")

    messages = []
    for kind, call_id, value in steps:
        if kind == "call":
            block = {"type": "tool_use", "id": call_id, "name": value[0], "input": value[1]}
            messages.append({"role": "assistant", "content": [block]})
        elif kind == "result":
            block = {"type": "tool_result", "tool_use_id": call_id, "content": value}
            messages.append({"role": "user", "content": [block]})
        else:
            messages.append({"role": kind, "content": value})
    tools = [{"name": _FUNCTION["name"], "input_schema": _FUNCTION["parameters"]}] if with_tools else []
    return "/v1/messages", {"messages": messages, "tools": tools, "max_tokens": limit, "temperature": 0}, read


_WAYS = {"chat": _chat, "responses": _responses, "messages": _messages, "ollama": _ollama}
