"""Reads the system prompt and the parameters that a Modelfile gave one of Ollama's models."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..models.json_file import read_json
from ..protocol.fields import OLLAMA_OPTIONS, InvalidField
from ..protocol.preset import Preset, check_setting
from ..protocol.request import Json


def read_preset(blobs: Mapping[str, Path]) -> Preset:
    """Takes a manifest's blobs by their kind. It raises OSError or ModelError if one of its own can't be read."""
    system = blobs["system"].read_text(encoding="utf-8", errors="replace") if "system" in blobs else ""
    parameters = read_json(blobs["params"]) if "params" in blobs else {}
    named = {name: value for name, value in parameters.items() if name in OLLAMA_OPTIONS}
    limit = parameters.get("num_predict")
    if isinstance(limit, int) and limit > 0:
        named["max_tokens"] = limit
    request: Json = {}
    for name, value in named.items():
        # Ollama takes some values that a request may not have, and one of those must not make every request fail.
        with suppress(InvalidField):
            check_setting(name, value)
            request[name] = value
    return Preset(request=request, system=system or None)
