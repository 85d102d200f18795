"""The worker over llama-cpp-python. It takes `--socket`, then `llama_cpp.Llama`'s arguments as `--name value`."""

import inspect
import json
import os
import sys
from contextlib import suppress
from threading import Lock
from typing import Any

from llama_cpp import Llama

from .llama_model import LlamaModel
from .serving import Server


def _options(words: list[str]) -> dict[str, Any]:
    known = {"socket", "chat_template", *inspect.signature(Llama).parameters}
    if len(words) % 2:
        sys.exit("llama-cpp-python's `args` come in pairs, such as [--n_threads, 8].")
    options: dict[str, Any] = {"n_gpu_layers": -1, "flash_attn": True, "verbose": False}
    options["chat_template"] = os.environ.get("HOSTLER_CHAT_TEMPLATE")
    for flag, value in zip(words[::2], words[1::2], strict=True):
        name = flag.removeprefix("--").replace("-", "_")
        if name not in known:
            sys.exit(f"llama_cpp.Llama has no argument {name!r}. Remove it from `args`.")
        options[name] = value
        with suppress(ValueError):
            options[name] = json.loads(value)
    return options


def main() -> None:
    options = _options(sys.argv[1:])
    Server(options.pop("socket"), LlamaModel(**options), turn=Lock()).serve_forever()


if __name__ == "__main__":
    main()
