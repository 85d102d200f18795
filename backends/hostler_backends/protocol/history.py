"""The history normaliser: it turns a chat's messages into ones that the model's chat template accepts.

Templates are stricter than the APIs. Most take one system message, at the top, and images only from the user, and some
insist that roles alternate. A client sends its history again on every turn, so a history that is refused once is
refused for ever.

Some repairs are made for every template, and the others only for one whose rules call for them. Every repair is made
in place. Moving text to the top would change the start of the prompt, and the worker would have to read the whole
conversation again. No function here changes a message that it was given.
"""

from collections.abc import Sequence
from typing import Any

from .history_calls import repair_calls
from .messages import IMAGE_PARTS, Joining, content_of, joined, parts_of, text_part, with_reasoning_as_text
from .request import Json
from .template_rules import Shape, TemplateRules

_SYSTEM_ROLES = ("system", "developer")
_IMAGE_MOVED = "[An image, shown below.]"
_IMAGE_DROPPED = "[An image is left out here, because this model can't see images.]"
_OPENING = "[The conversation begins.]"
_ACKNOWLEDGEMENT = "Understood."
_NOTHING = "[Empty.]"


def normalize_history(messages: Sequence[Json], rules: TemplateRules) -> list[Json]:
    """Returns the messages as a template with these rules accepts them."""
    refused = rules.refused
    history = [_tidy(message) for message in messages]
    while len(history) > 1 and _is_empty_reply(history[-1]):
        # Some engines would render it as a finished turn, and the model would then write the next turn's header.
        history.pop()
    if not _is_plain_dialogue(history):
        history = _fold_system_messages(history)
        history = _move_images_out_of_tool_results(history, rules.sees_images)
        history = repair_calls(history, refused)
        history = _separate_user_messages(history, refused)
    if history and refused:
        history = _repair_opening(history, refused)
        history = _repair_contents(history, refused)
    return history


def _tidy(message: Json) -> Json:
    """Drops a message's nulls, its empty text parts and an empty list of calls, and gives its reasoning one name.

    No template reads `refusal`, so that becomes the message's text.
    """
    content = message.get("content")
    if len(message) == 2 and content and isinstance(content, str):
        return message
    tidy = {name: value for name, value in message.items() if value is not None}
    if isinstance(content, list):
        tidy["content"] = [part for part in content if part["type"] != "text" or part["text"]]
    if not tidy.get("tool_calls"):
        tidy.pop("tool_calls", None)
    if not tidy.get("content") and isinstance(tidy.get("refusal"), str):
        tidy["content"] = tidy.pop("refusal")
    if not tidy.get("content"):
        # OpenAI's API has a null beside calls. Anywhere else, engines want a string.
        keeps_null = "tool_calls" in tidy and "content" not in tidy
        tidy["content"] = None if keeps_null else ""
    if "reasoning" in tidy:
        tidy.setdefault("reasoning_content", tidy.pop("reasoning"))
    return tidy


def _is_empty_reply(message: Json) -> bool:
    if message["role"] != "assistant":
        return False
    return not (message["content"] or message.get("reasoning_content") or message.get("tool_calls"))


def _is_plain_dialogue(messages: list[Json]) -> bool:
    """Says whether the user and the assistant simply take turns, without calls, after any system message.

    Most chats are like that, and checking costs less than the repairs that they don't need.
    """
    start = 1 if messages and messages[0]["role"] == "system" else 0
    if not all(message["role"] == "user" for message in messages[start::2]):
        return False
    return all(message["role"] == "assistant" and "tool_calls" not in message for message in messages[start + 1 :: 2])


def _fold_system_messages(messages: list[Json]) -> list[Json]:
    """Leaves one system message at most, at the top. A later one becomes part of the messages around it.

    It joins the message before it, unless that is the assistant's. Then it opens the user's or the tool's next
    message, or stands as a user message if there is none.
    """
    history: list[Joining] = []
    joins_next: tuple[str, ...] = ()  # The roles that may join the last message, because system text ends it.
    for message in messages:
        role = message["role"]
        if role not in _SYSTEM_ROLES:
            if role in joins_next:
                history[-1].add(message, with_fields=True)
            else:
                history.append(Joining(message))
            joins_next = ()
        elif not history:
            history.append(Joining({**message, "role": "system"}))
        elif history[-1].role == "assistant":
            history.append(Joining({**message, "role": "user"}))
            joins_next = ("user", "tool")
        else:
            history[-1].add(message)
            if history[-1].role == "user" and not joins_next:
                joins_next = ("user",)
    return [each.message() for each in history]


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
                message = {**message, "content": [*images, *parts_of(message["content"])]}
            else:
                history.append({"role": "user", "content": images})
            images = []
        history.append(message)
    if images:
        history.append({"role": "user", "content": images})
    return history


def _with_notices(message: Json, notice: str) -> Json:
    """Returns the message with a notice in the place of each image."""
    parts = [text_part(notice) if part["type"] in IMAGE_PARTS else part for part in message["content"]]
    return {**message, "content": content_of(parts)}


def _images_in(content: Any) -> list[Json]:
    if not isinstance(content, list):
        return []
    return [part for part in content if part["type"] in IMAGE_PARTS]


def _separate_user_messages(messages: list[Json], refused: frozenset[Shape]) -> list[Json]:
    """Repairs each user message that follows something other than a reply, if the template refuses that."""
    joins_users = Shape.REPEATED_USER in refused
    answers_results = Shape.USER_AFTER_RESULT in refused
    if not (joins_users or answers_results):
        return messages
    history: list[Joining] = []
    for message in messages:
        roles = (history[-1].role if history else None, message["role"])
        if joins_users and roles == ("user", "user"):
            history[-1].add(message, with_fields=True)
            continue
        if answers_results and roles == ("tool", "user"):
            history.append(Joining({"role": "assistant", "content": _ACKNOWLEDGEMENT}))
        history.append(Joining(message))
    return [each.message() for each in history]


def _repair_opening(messages: list[Json], refused: frozenset[Shape]) -> list[Json]:
    """Has the user say the system message, or begin the conversation, if the template needs that."""
    system = messages[:1] if messages[0]["role"] == "system" else []
    rest = messages[len(system) :]
    user_begins = bool(rest) and rest[0]["role"] == "user"
    if system and Shape.SYSTEM in refused:
        if user_begins:
            return [joined(system[0], rest[0], fields_from=rest[0]), *rest[1:]]
        return [{**system[0], "role": "user"}, *rest]
    if Shape.ASSISTANT_FIRST in refused and not user_begins:
        return [*system, {"role": "user", "content": _OPENING}, *rest]
    return messages


def _repair_contents(messages: list[Json], refused: frozenset[Shape]) -> list[Json]:
    """Repairs each message by itself. A last message of the assistant's is left for the model to go on with."""
    finished = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    history = finished
    if Shape.TEXT_PARTS in refused:
        history = [_with_one_text(message) for message in history]
    if Shape.EMPTY in refused:
        history = [_filled(message) for message in history]
    if Shape.REASONING_AND_TEXT in refused:
        history = [message if "tool_calls" in message else with_reasoning_as_text(message) for message in history]
    if Shape.NO_REASONING in refused:
        history = [_with_reasoning_field(message) for message in history]
    return history + messages[len(finished) :]


def _with_one_text(message: Json) -> Json:
    if isinstance(message["content"], list):
        return {**message, "content": content_of(message["content"])}
    return message


def _filled(message: Json) -> Json:
    if message["content"] or "tool_calls" in message:
        return message
    return {**message, "content": _NOTHING}


def _with_reasoning_field(message: Json) -> Json:
    if message["role"] == "assistant":
        return {"reasoning_content": "", **message}
    return message
