"""Finds the images in a chat, and keeps URLs out of it. Engines would fetch them, or read the files that they name."""

import re
from collections.abc import Sequence

from hostler_backends.protocol.messages import IMAGE_PARTS
from hostler_backends.protocol.request import Json

from ...errors import bad_request

_URL = re.compile(r"\s*(?!data:)(?:http|file:|[a-z][a-z0-9+.-]{0,20}://)", re.IGNORECASE)
_MEDIA_WORDS = ("url", "image", "audio", "video", "file")
_NO_FETCHING = "Hostler fetches nothing for a request. Send images and other media as base64 `data:` URLs."


def roles_with_images(messages: Sequence[Json]) -> set[str]:
    """Checks every part of every message, and returns the roles of the messages that hold images."""
    roles = set()
    for message in messages:
        content = message.get("content")
        if type(content) is not list:
            continue
        for part in content:
            _check(part)
            if part["type"] in IMAGE_PARTS:
                roles.add(message["role"])
    return roles


def _check(part: Json) -> None:
    kind = part.get("type")
    if not isinstance(kind, str) or (kind == "text" and not isinstance(part.get("text"), str)):
        raise bad_request("Each part of a message needs a `type`, and a text part its `text`.", "messages")
    if (kind in IMAGE_PARTS and not _is_inline_image(part)) or _holds_url(part):
        raise bad_request(_NO_FETCHING, "messages")


def check_for_urls(fields: Json) -> None:
    """Refuses a request's own field that holds the URL of a medium."""
    for name, value in fields.items():
        if _holds_url({name: value}):
            raise bad_request(_NO_FETCHING, name)


def check_inputs(inputs: object, field: str) -> None:
    """Refuses the URL of a medium among a request's prompts, inputs or documents, each of which may be an object."""
    for entry in inputs if isinstance(inputs, list) else [inputs]:
        if isinstance(entry, dict):
            content = entry.get("content")
            parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
            if any(map(_holds_url, [entry, *parts])):
                raise bad_request(_NO_FETCHING, field)


def is_media_field(name: str) -> bool:
    return any(word in name for word in _MEDIA_WORDS)


def _is_inline_image(part: Json) -> bool:
    image = part.get("image_url", part.get("image"))
    url = image.get("url") if isinstance(image, dict) else image
    return isinstance(url, str) and url.startswith("data:")


def _holds_url(part: Json) -> bool:
    """Searches every field whose name suggests media, because engines keep adding kinds of it."""
    unsearched = [value for key, value in part.items() if is_media_field(key)]
    while unsearched:
        value = unsearched.pop()
        if isinstance(value, dict):
            unsearched.extend(value.values())
        elif isinstance(value, list):
            unsearched.extend(value)
        elif isinstance(value, str) and _URL.match(value):
            return True
    return False
