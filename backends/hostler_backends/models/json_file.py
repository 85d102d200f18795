"""Reads the JSON files that come with models, such as configs and manifests."""

import json  # unlike msgspec, it reads the `Infinity` that some configs hold
import os
from pathlib import Path

from .info import ModelError

MAX_JSON_BYTES = 32 * 2**20


def read_json(path: Path) -> dict[str, object]:
    """The JSON object in a file. A file that is absent counts as an empty object."""
    try:
        if not path.is_file():
            return {}
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            value = json.loads(file.read(min(size, MAX_JSON_BYTES)))
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Download it again.") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} is not a JSON object. Download it again.")
    return value
