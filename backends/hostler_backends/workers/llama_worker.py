"""The worker program over llama-cpp-python.

It takes `--socket PATH`, and any argument of `llama_cpp.Llama` as `--name value`.
"""

import inspect
import json
import os
import sys
from threading import Lock
from typing import Any

from llama_cpp import Llama

from .llama_model import LlamaModel
from .serving import Server

_ALL_LAYERS = -1


def _parse_options(arguments: list[str]) -> dict[str, Any]:
    """The command line as keyword arguments. It exits with a message if an argument is wrong."""
    if len(arguments) % 2:
        sys.exit("llama-cpp-python's `args` come in pairs, such as [--n_threads, 8].")
    # Llama silently ignores the arguments that it doesn't know, so they are checked here.
    known = {"socket", "chat_template", *inspect.signature(Llama).parameters}
    options: dict[str, Any] = {
        "n_gpu_layers": _ALL_LAYERS,
        "flash_attn": True,
        "verbose": False,
        "chat_template": os.environ.get("HOSTLER_CHAT_TEMPLATE"),
    }
    for flag, value in zip(arguments[::2], arguments[1::2], strict=True):
        name = flag.removeprefix("--").replace("-", "_")
        if name not in known:
            sys.exit(f"llama_cpp.Llama has no argument {name!r}. Remove it from `args`.")
        options[name] = _parse_value(value)
    return options


def _parse_value(text: str) -> Any:
    """A value that is valid JSON, such as `8` or `true`, is read as JSON. Any other is a string."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def main() -> None:
    options = _parse_options(sys.argv[1:])
    socket_path = options.pop("socket")
    model = LlamaModel(**options)
    Server(socket_path, model, lock=Lock()).serve_forever()


if __name__ == "__main__":
    main()
