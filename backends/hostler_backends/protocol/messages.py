"""Joins and splits the content of chat messages, which is a string or a list of parts."""

from .request import Json

IMAGE_PARTS = ("image_url", "input_image", "image")


def joined(first: Json, second: Json, fields_from: Json) -> Json:
    """Returns one message with the content of both, and the role and other fields of `fields_from`."""
    parts = [*parts_of(first["content"]), *parts_of(second["content"])]
    return {**fields_from, "content": content_of(parts)}


def joined_replies(first: Json, second: Json) -> Json:
    """Returns one assistant message with the reasoning, the content and the calls of both."""
    reply = joined(first, second, fields_from={**first, **second})
    if first.get("reasoning_content") and second.get("reasoning_content"):
        reply["reasoning_content"] = f"{first['reasoning_content']}\n\n{second['reasoning_content']}"
    if first.get("tool_calls") and second.get("tool_calls"):
        reply["tool_calls"] = [*first["tool_calls"], *second["tool_calls"]]
    return reply


def with_reasoning_as_text(reply: Json) -> Json:
    """Returns a reply that has both reasoning and text with the reasoning at the top of its text."""
    if not (reply["content"] and reply.get("reasoning_content")):
        return reply
    reasoning = {"content": str(reply["reasoning_content"])}
    return joined(reasoning, reply, fields_from=without(reply, "reasoning_content"))


def parts_of(content: str | list[Json] | None) -> list[Json]:
    if not content:
        return []
    return [text_part(content)] if isinstance(content, str) else content


def content_of(parts: list[Json]) -> str | list[Json]:
    """Returns parts that are all text as one string, which every template takes."""
    if all(part["type"] == "text" for part in parts):
        return "\n\n".join(part["text"] for part in parts)
    return parts


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def without(message: Json, *names: str) -> Json:
    return {name: value for name, value in message.items() if name not in names}
