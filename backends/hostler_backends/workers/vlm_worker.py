"""The worker program over mlx-vlm. It serves one model that sees, embeds, reranks or transcribes."""

import argparse
import os
from functools import partial
from pathlib import Path
from threading import Lock

from ..models.info import Task
from .handler import SocketServer
from .mlx_memory import add_memory_options, limit_memory
from .serving import Server
from .vlm_encoders import EmbeddingModel, RerankModel
from .vlm_model import VisionLimits, VisionModel
from .vlm_serving import EncoderHandler, WhisperHandler
from .vlm_whisper import WhisperModel


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--socket", required=True)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--task", type=Task, required=True)
    parser.add_argument("--context", type=int, required=True, help="most tokens of a prompt and its reply together")
    add_memory_options(parser)
    parser.add_argument("--kept-bytes", type=int, required=True, help="most bytes of the prefix cache")
    parser.add_argument("--checkpoints", type=int, required=True, help="most checkpoints in the prefix cache")
    parser.add_argument("--prefill-step-size", type=int, required=True)
    parser.add_argument("--chat-template", default=os.environ.get("HOSTLER_CHAT_TEMPLATE"))
    return parser.parse_args()


def _load(options: argparse.Namespace) -> SocketServer:
    """Loads the model, and only then listens, so that any answer shows it to be ready."""
    if options.task is Task.TRANSCRIBE:
        return SocketServer(options.socket, partial(WhisperHandler, WhisperModel(options.model)))
    if options.task is Task.EMBED:
        return SocketServer(options.socket, partial(EncoderHandler, EmbeddingModel(options.model, options.context)))
    if options.task is Task.RERANK:
        return SocketServer(options.socket, partial(EncoderHandler, RerankModel(options.model, options.context)))
    limits = VisionLimits(options.context, options.prefill_step_size, options.kept_bytes, options.checkpoints)
    return Server(options.socket, VisionModel(options.model, limits, options.chat_template), lock=Lock())


def main() -> None:
    options = _parse_options()
    limit_memory(options)
    _load(options).serve_forever()


if __name__ == "__main__":
    main()
