"""The worker program over mlx-lm.

It takes `--socket PATH` and the limits that `_parse_options` lists, and any of `mlx_lm.server`'s own arguments.
"""

import argparse
import os
import sys
from functools import partial
from threading import Thread
from typing import Any

import mlx_lm
from mlx_lm import server

from .mlx_config import tolerate_damaged_generation_config
from .mlx_memory import add_memory_options, limit_memory
from .mlx_model import MlxModel
from .mlx_pool import PoolLimits
from .mlx_seams import GenerationThread, missing_seams
from .serving import Server


def _parse_options() -> tuple[argparse.Namespace, list[str]]:
    """The worker's own options, and the rest of the command line, which is for mlx-lm."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--socket", required=True)
    parser.add_argument("--context", type=int, required=True, help="most tokens of a prompt and its reply together")
    add_memory_options(parser)
    parser.add_argument("--cache-bytes", type=int, required=True, help="most bytes of running and kept KV caches")
    parser.add_argument("--checkpoints", type=int, required=True, help="most checkpoints of one conversation")
    parser.add_argument("--shared-step-size", type=int, required=True, help="prefill step while other requests decode")
    return parser.parse_known_args()


def _serve(options: argparse.Namespace, host: str, port: int, provider: Any) -> None:
    """Takes the place of `mlx_lm.server.run`, and serves on the socket instead of the host and the port."""
    step_size = provider.cli_args.prefill_step_size
    limits = PoolLimits(
        tokens=options.context,
        requests=provider.cli_args.decode_concurrency,
        step_size=step_size,
        shared_step_size=min(options.shared_step_size, step_size),
    )
    generation_thread = GenerationThread(provider, limits, options.cache_bytes)
    http_server = Server(options.socket, MlxModel(generation_thread, options.context, options.checkpoints))
    Thread(target=http_server.serve_forever, daemon=True).start()
    # mlx-lm only logs the death of its generation thread. The worker exits then, so that Hostler starts a new one.
    generation_thread.join()
    sys.exit("mlx-lm's generation thread has ended.")


def main() -> None:
    if missing := missing_seams():
        sys.exit(f"mlx-lm {mlx_lm.__version__} lacks {', '.join(missing)}. Install 'mlx-lm>=0.32.2,<0.33'.")
    tolerate_damaged_generation_config()
    options, mlx_arguments = _parse_options()
    if template := os.environ.get("HOSTLER_CHAT_TEMPLATE"):
        mlx_arguments.insert(0, f"--chat-template={template}")
    limit_memory(options)
    # mlx-lm's main() parses sys.argv, and then calls its run().
    sys.argv[1:] = mlx_arguments
    server.run = partial(_serve, options)
    server.main()


if __name__ == "__main__":
    main()
