"""Keeps URLs out of a message's parts. Engines would fetch them, or read the files that they name."""

import re
from typing import Any

from hostler_backends.engines.adapter import Ability

from ...errors import bad_request

_IMAGE_TYPES = ("image_url", "input_image", "image")
_URL = re.compile(r"\s*(?!data:)(?:http|file:|[a-z][a-z0-9+.-]{0,20}://)", re.IGNORECASE)


def check_parts(parts: list[dict[str, Any]]) -> set[Ability]:
    needs = set()
    for part in parts:
        kind = part.get("type")
        if not isinstance(kind, str) or (kind == "text" and not isinstance(part.get("text"), str)):
            raise bad_request("Each part of a message needs a `type`, and a text part its `text`.", "messages")
        if kind in _IMAGE_TYPES:
            image = part.get("image_url", part.get("image"))
            url = image.get("url") if isinstance(image, dict) else image
            fetches = not (isinstance(url, str) and url.startswith("data:"))
            needs.add(Ability.IMAGES)
        else:
            fetches = False
        if fetches or _holds_url(part):
            message = "Hostler fetches nothing for a request. Send images and other media as base64 `data:` URLs."
            raise bad_request(message, "messages")
    return needs


def _holds_url(part: dict[str, Any]) -> bool:
    """Engines keep adding kinds of media, so every field that may name some is searched."""
    values = [
        value for key, value in part.items() if any(word in key for word in ("url", "image", "audio", "video", "file"))
    ]
    while values:
        value = values.pop()
        if isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, str) and _URL.match(value):
            return True
    return False
