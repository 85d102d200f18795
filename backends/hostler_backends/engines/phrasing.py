"""The spellings of a request that no engine understands, turned into those that all of them do."""

import msgspec

from .adapter import Fields, decoded

_MESSAGES = msgspec.json.Decoder(list[dict[str, msgspec.Raw]])
_NULL = msgspec.Raw(b"null")


def without_nulls(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value != _NULL}


def plain_messages(fields: Fields) -> Fields:
    """They are decoded only if they may hold a null, or reasoning under its other name."""
    raw = fields.get("messages")
    if not isinstance(raw, msgspec.Raw) or not any(word in bytes(raw) for word in (b"null", b'"reasoning"')):
        return {}
    messages = [{"content": None, **without_nulls(each)} for each in _MESSAGES.decode(raw)]
    for message in messages:
        if "reasoning" in message:
            message.setdefault("reasoning_content", message.pop("reasoning"))
    return {"messages": messages}


def template_variables(fields: Fields, **more: object) -> Fields:
    """Templates decide about reasoning, and see only their own variables."""
    if effort := decoded(fields, "reasoning_effort"):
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
