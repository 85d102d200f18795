"""The spellings of a request that no engine understands, turned into those that all of them do."""

import msgspec

from .adapter import Fields, decoded

_MESSAGES = msgspec.json.Decoder(list[dict[str, msgspec.Raw]])
_NULL = msgspec.Raw(b"null")


def without_nulls(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value != _NULL}


def plain_messages(fields: Fields) -> Fields:
    """With no nulls, reasoning under one name, and one system message at most, which is what all templates take."""
    if not isinstance(raw := fields.get("messages"), msgspec.Raw):
        return {}
    messages: list[Fields] = []
    for given in _MESSAGES.decode(raw):
        message = {"content": None, **without_nulls(given), "role": decoded(given, "role")}
        if "reasoning" in message:
            message.setdefault("reasoning_content", message.pop("reasoning"))
        if message["role"] not in ("system", "developer"):
            messages.append(message)
        elif messages and messages[-1]["role"] != "assistant":
            # In place, because at the top it would change the prefix.
            messages[-1]["content"] = _joined(decoded(messages[-1], "content"), decoded(message, "content"))
        else:
            messages.append({**message, "role": "user" if messages else "system"})
    return {"messages": messages}


def _joined(*contents: str | list[Fields] | None) -> str | list[Fields]:
    parts = [
        part
        for each in contents
        if each
        for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)
    ]
    return "\n\n".join(part["text"] for part in parts) if all(part["type"] == "text" for part in parts) else parts


def template_variables(fields: Fields, **more: object) -> Fields:
    """Templates decide about reasoning, and see only their own variables."""
    nested = decoded(fields, "reasoning")  # OpenRouter's spelling
    if effort := decoded(fields, "reasoning_effort") or (isinstance(nested, dict) and nested.get("effort")):
        more |= {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
    return {"chat_template_kwargs": {**more, **decoded(fields, "chat_template_kwargs", {})}} if more else {}


def narrowed_tools(fields: Fields) -> Fields:
    """Engines know only none, auto and required, so a choice of some tools offers only those."""
    choice = decoded(fields, "tool_choice")
    if not isinstance(choice, dict):
        return {}
    allowed = choice.get("allowed_tools") or {"mode": "required", "tools": [choice]}
    names = [tool["function"]["name"] for tool in allowed["tools"]]
    offered = (*decoded(fields, "tools", ()), *decoded(fields, "loaded_tools", ()))
    tools = [tool for tool in offered if tool["function"]["name"] in names]
    return {"tools": tools, "loaded_tools": [], "tool_choice": allowed["mode"]}
