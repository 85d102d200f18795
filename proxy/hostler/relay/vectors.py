"""Gives embeddings the `dimensions` that were asked for, which no engine does."""

import base64
import math
from array import array
from typing import Any

import msgspec
from msgspec import Raw

from ..errors import bad_request


def with_dimensions(data: Raw, dimensions: int) -> Raw:
    """Takes a reply's `data`. It keeps the start of each vector, and scales that to a length of 1."""
    entries = msgspec.json.decode(data, type=list[dict[str, Any]])
    for entry in entries:
        embedding = entry["embedding"]
        if isinstance(embedding, str):
            shorter = _shortened(array("f", base64.b64decode(embedding)).tolist(), dimensions)
            entry["embedding"] = base64.b64encode(array("f", shorter)).decode()
        else:
            entry["embedding"] = _shortened(embedding, dimensions)
    return Raw(msgspec.json.encode(entries))


def _shortened(vector: list[float], dimensions: int) -> list[float]:
    if dimensions > len(vector):
        message = f"`dimensions` is {dimensions}, and this model's vectors have {len(vector)}. Ask for fewer."
        raise bad_request(message, "dimensions")
    start = vector[:dimensions]
    length = math.hypot(*start) or 1
    return [value / length for value in start]
