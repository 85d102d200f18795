"""Downloads a model, after asking its engine whether it could run it.

The proxy runs this file as a program, so that it can stop a download and never holds huggingface-hub in memory:

    python -m hostler_backends.engines.download REPO[:QUANT] [--force]

Progress goes to standard error, and the reason for a failure to standard output.
"""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping

from ..models.hub import download
from ..models.info import Format, ModelError, ModelInfo, Task
from ..models.source import Repo
from . import able_engines, advice_after_refusal, choose_engine


def check_runnable(info: ModelInfo, env: Mapping[str, str]) -> None:
    """Raises a ModelError if no engine runs such a model, or if the one that would be chosen refuses this one.

    An engine that is not installed can't be asked, and refuses nothing.
    """
    engines = able_engines(info.format, info.task)
    if not engines:
        raise ModelError(f"It can only {info.task}, and no engine does that with this format. Use another build.")
    installed = [each for each in engines if each.installed(env)]
    # mlx-vlm is asked about a model that sees if mlx-lm refuses it.
    asked = installed if info.vision and info.format is Format.MLX else installed[:1]
    reasons = []
    for engine in asked:
        measurement = asyncio.run(engine.dry_run(info.path, env))
        if not measurement.refusal:
            return
        reasons.append(engine.explain_refusal(measurement.refusal))
    if reasons:
        raise ModelError(" ".join([*reasons, *advice_after_refusal(info, env)]))


def _formats_without_engine() -> dict[str, str]:
    """Returns the reason for each format that no installed engine runs, so that it is not downloaded in vain."""
    reasons: dict[str, str] = {}
    for kind in (Format.MLX, Format.GGUF):
        try:
            choose_engine(kind, Task.CHAT, None, os.environ)
        except ModelError as error:
            reasons[kind] = str(error)
    return reasons


def main() -> None:
    repo = Repo(*sys.argv[1].split(":"))
    check = None if "--force" in sys.argv[2:] else lambda info: check_runnable(info, os.environ)
    try:
        download(repo, _formats_without_engine(), check)
    except ModelError as error:
        print(error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)  # as a shell reports a program that Ctrl-C ended


if __name__ == "__main__":
    main()
