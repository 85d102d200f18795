"""The history normaliser: it turns a chat's messages into ones that the model's chat template accepts.

Templates are stricter than the APIs. Most take one system message, at the top, and images only from the user, and some
insist that roles alternate. A client sends its history again on every turn, so a history that is refused once is
refused for ever.

Every repair is made in place. Moving text to the top would change the start of the prompt, and the worker would have
to read the whole conversation again. No function here changes a message that it was given.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from .request import Json

IMAGE_PARTS = ("image_url", "input_image", "image")

_SYSTEM_ROLES = ("system", "developer")
_IMAGE_MOVED = "[An image, shown below.]"
_IMAGE_DROPPED = "[An image is left out here, because this model can't see images.]"


@dataclass(frozen=True)
class TemplateRules:
    """What one variant's chat template accepts, where templates differ."""

    sees_images: bool = True
    roles_must_alternate: bool = False

    @classmethod
    def of(cls, template: str, sees_images: bool) -> "TemplateRules":
        """Reads the rules from a template, which states them in the errors that it raises."""
        return cls(sees_images, roles_must_alternate="must alternate" in template)


def normalize_history(messages: Sequence[Json], rules: TemplateRules) -> list[Json]:
    """Returns the messages as a template with these rules accepts them."""
    history = [_tidy(message) for message in messages]
    history = _fold_system_messages(history)
    history = _move_images_out_of_tool_results(history, rules.sees_images)
    if rules.roles_must_alternate:
        history = _join_repeated_roles(history)
    if len(history) > 1 and _is_empty_reply(history[-1]):
        # Some engines would render it as a finished turn, and the model would then write the next turn's header.
        history.pop()
    return history


def _tidy(message: Json) -> Json:
    """Drops a message's nulls, gives its reasoning one name, and makes its calls' arguments JSON objects."""
    if len(message) == 2 and message.get("content") is not None:
        return message
    tidy = {name: value for name, value in message.items() if value is not None}
    tidy.setdefault("content", None)
    if "reasoning" in tidy:
        tidy.setdefault("reasoning_content", tidy.pop("reasoning"))
    if "tool_calls" in tidy:
        tidy["tool_calls"] = [_with_object_arguments(call) for call in tidy["tool_calls"]]
    return tidy


def _with_object_arguments(call: Json) -> Json:
    """Wraps arguments that are not a JSON object in one, because engines refuse a history that holds any others."""
    function = call.get("function")
    if not isinstance(function, dict):
        return call
    arguments = function.get("arguments", "")
    if isinstance(arguments, dict) or _is_json_object(arguments):
        return call
    is_blank = isinstance(arguments, str) and not arguments.strip()
    wrapped = {} if is_blank or arguments is None else {"input": arguments}
    return {**call, "function": {**function, "arguments": json.dumps(wrapped, ensure_ascii=False)}}


def _is_json_object(text: object) -> bool:
    if not isinstance(text, str):
        return False
    try:
        return isinstance(msgspec.json.decode(text), dict)
    except (ValueError, RecursionError):
        return False


def _fold_system_messages(messages: list[Json]) -> list[Json]:
    """Leaves one system message at most, at the top. A later one becomes part of the messages around it.

    It joins the message before it, unless that is the assistant's. Then it opens the user's or the tool's next
    message, or stands as a user message if there is none.
    """
    history: list[Json] = []
    joins_next: tuple[str, ...] = ()  # The roles that may join the last message, because system text ends it.
    for message in messages:
        role = message["role"]
        if role not in _SYSTEM_ROLES:
            if role in joins_next:
                history[-1] = {**history[-1], **_joined(history[-1], message, fields_from=message)}
            else:
                history.append(message)
            joins_next = ()
        elif not history:
            history.append({**message, "role": "system"})
        elif history[-1]["role"] == "assistant":
            history.append({**message, "role": "user"})
            joins_next = ("user", "tool")
        else:
            history[-1] = _joined(history[-1], message, fields_from=history[-1])
            if history[-1]["role"] == "user" and not joins_next:
                joins_next = ("user",)
    return history


def _move_images_out_of_tool_results(messages: list[Json], sees_images: bool) -> list[Json]:
    """Shows the images of a run of tool results in the user message after it, since few templates show them in place.

    A model that can't see is only told that there was an image.
    """
    history: list[Json] = []
    images: list[Json] = []
    for message in messages:
        if message["role"] == "tool":
            found = _images_in(message["content"])
            if found:
                message = _with_notices(message, _IMAGE_MOVED if sees_images else _IMAGE_DROPPED)
            if sees_images:
                images += found
        elif images:
            if message["role"] == "user":
                message = {**message, "content": [*images, *_parts_of(message["content"])]}
            else:
                history.append({"role": "user", "content": images})
            images = []
        history.append(message)
    if images:
        history.append({"role": "user", "content": images})
    return history


def _with_notices(message: Json, notice: str) -> Json:
    """Returns the message with a notice in the place of each image."""
    parts = [_text_part(notice) if part["type"] in IMAGE_PARTS else part for part in message["content"]]
    return {**message, "content": _content_of(parts)}


def _join_repeated_roles(messages: list[Json]) -> list[Json]:
    """Makes one message of two that the user, or the assistant, sent in a row."""
    history = messages[:1]
    for message in messages[1:]:
        last = history[-1]
        repeats_role = message["role"] == last["role"] and message["role"] in ("user", "assistant")
        if repeats_role and not last.get("tool_calls"):
            history[-1] = {**last, **_joined(last, message, fields_from=message)}
        else:
            history.append(message)
    return history


def _is_empty_reply(message: Json) -> bool:
    if message["role"] != "assistant":
        return False
    return not (message["content"] or message.get("reasoning_content") or message.get("tool_calls"))


def _joined(first: Json, second: Json, fields_from: Json) -> Json:
    """Returns one message with the content of both, and the role and other fields of `fields_from`."""
    parts = [*_parts_of(first["content"]), *_parts_of(second["content"])]
    return {**fields_from, "content": _content_of(parts)}


def _images_in(content: Any) -> list[Json]:
    if not isinstance(content, list):
        return []
    return [part for part in content if part["type"] in IMAGE_PARTS]


def _parts_of(content: str | list[Json] | None) -> list[Json]:
    if not content:
        return []
    return [_text_part(content)] if isinstance(content, str) else content


def _content_of(parts: list[Json]) -> str | list[Json]:
    """Returns parts that are all text as one string, which every template takes."""
    if all(part["type"] == "text" for part in parts):
        return "\n\n".join(part["text"] for part in parts)
    return parts


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}
