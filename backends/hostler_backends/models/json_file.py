"""Reads the JSON files that come with models, such as configs and manifests."""

import json  # unlike msgspec, it reads the `Infinity` that some configs hold
import os
from pathlib import Path

from .info import ModelError

MAX_JSON_BYTES = 32 * 2**20


class _BadJson(Exception):
    """What is wrong with a file, in words that follow its path."""


def read_json(path: Path) -> dict[str, object]:
    """The JSON object in a file. A file that is absent counts as an empty object."""
    try:
        return _read_object(path)
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}.") from None
    except _BadJson as error:
        raise ModelError(f"{path} {error}. Download it again.") from None


def read_optional_json(path: Path, loss: str) -> tuple[dict[str, object], tuple[str, ...]]:
    """The JSON object in a file that a model can do without, and a notice if the file is damaged.

    A damaged file counts as an empty object. `loss` says what the model then lacks.
    """
    try:
        return _read_object(path), ()
    except OSError as error:
        problem = f"can't be read ({error.strerror})"
    except _BadJson as error:
        problem = str(error)
    return {}, (f"{path} {problem}, so {loss} are not used. Mend the file, or download it again.",)


def _read_object(path: Path) -> dict[str, object]:
    if not path.is_file():
        return {}
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        data = file.read(min(size, MAX_JSON_BYTES))
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise _BadJson(f"is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise _BadJson("is not a JSON object")
    return value
