"""Joins and splits the content of chat messages, which is a string or a list of parts."""

from .request import Json

IMAGE_PARTS = ("image_url", "input_image", "image")


def joined(first: Json, second: Json, fields_from: Json) -> Json:
    """Returns one message with the content of both, and the role and other fields of `fields_from`."""
    parts = [*parts_of(first["content"]), *parts_of(second["content"])]
    return {**fields_from, "content": content_of(parts)}


class Joining:
    """Messages that are being joined into one. Joining them pair by pair would copy the text again for each."""

    def __init__(self, first: Json) -> None:
        self._fields = first
        self._contents = [first["content"]]

    @property
    def role(self) -> str:
        return str(self._fields["role"])

    def add(self, message: Json, with_fields: bool = False) -> None:
        """Appends a message's content. With `with_fields`, its role and other fields replace those so far."""
        if len(self._contents) == 1:
            self._fields = dict(self._fields)
        self._contents.append(message["content"])
        if with_fields:
            self._fields.update(message)

    def message(self) -> Json:
        if len(self._contents) == 1:
            return self._fields
        parts = [part for content in self._contents for part in parts_of(content)]
        return {**self._fields, "content": content_of(parts)}


def joined_replies(replies: list[Json]) -> Json:
    """Returns one assistant message with the reasoning, the content and the calls of all of these."""
    joining = Joining(replies[0])
    for reply in replies[1:]:
        joining.add(reply, with_fields=True)
    whole = joining.message()
    reasoning = [str(reply["reasoning_content"]) for reply in replies if reply.get("reasoning_content")]
    if len(reasoning) > 1:
        whole["reasoning_content"] = "\n\n".join(reasoning)
    if len(replies) > 1 and "tool_calls" in whole:
        whole["tool_calls"] = [call for reply in replies for call in reply.get("tool_calls", ())]
    return whole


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
