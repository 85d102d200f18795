"""Keeps API keys out of messages."""

import os
import re
from collections.abc import Iterable

_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_LEAST_SECRET_LENGTH = 6  # A variable such as KEYTIMEOUT=1 holds no secret.
_USUAL_KEY_SHAPES = (
    r"(?:sk-|hf_)[\w-]+",
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    r"(?=[a-z]*\d)[a-z0-9]{24,}",
)
# Beside a slash, such a word is part of a path.
_LOOKS_LIKE_KEY = re.compile(rf"(?<![\w/-])(?:{'|'.join(_USUAL_KEY_SHAPES)})(?![\w/-])", re.IGNORECASE)


def without_keys(text: str, keys: Iterable[str]) -> str:
    """Returns the text with each of these keys hidden, in any case."""
    for key in sorted(keys, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(key)}(?![A-Za-z0-9])", "[key]", text, flags=re.IGNORECASE)
    return text


def without_possible_keys(text: str) -> str:
    """Hides whatever may be a key in an error about the config, where a misplaced key is not known to be one."""
    in_variables = [
        value
        for name, value in os.environ.items()
        if _SECRET_VARIABLE.search(name) and len(value) >= _LEAST_SECRET_LENGTH
    ]
    return _LOOKS_LIKE_KEY.sub("[key]", without_keys(text, in_variables))
