"""The worker over mlx-lm. It takes `--socket` and its limits, then any of `mlx_lm.server`'s own arguments."""

import argparse
import os
import sys
from functools import partial
from threading import Thread
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm import server

from .mlx_model import MlxModel
from .mlx_seams import Generator, missing_seams
from .serving import Server


def serve(options: argparse.Namespace, host: str, port: int, provider: Any) -> None:
    mx.set_cache_limit(options.buffer_cache)
    generator = Generator(provider, options.kept_bytes, options.shared_step_size)
    Thread(target=Server(options.socket, MlxModel(generator, options.context)).serve_forever, daemon=True).start()
    generator.join()
    sys.exit("mlx-lm's generation thread has ended.")


def main() -> None:
    if gone := missing_seams():
        sys.exit(f"mlx-lm {mlx_lm.__version__} lacks {', '.join(gone)}. Install 'mlx-lm>=0.32.2,<0.33'.")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--socket", required=True)
    for limit in ("--context", "--buffer-cache", "--kept-bytes", "--shared-step-size"):
        parser.add_argument(limit, type=int, required=True)
    options, sys.argv[1:] = parser.parse_known_args()
    if template := os.environ.get("HOSTLER_CHAT_TEMPLATE"):
        sys.argv.insert(1, f"--chat-template={template}")
    server.run = partial(serve, options)  # its main() parses its arguments and then calls this
    server.main()


if __name__ == "__main__":
    main()
