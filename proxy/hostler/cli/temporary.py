"""A Hostler that runs only for the length of a command, and what decides whether one is needed."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from . import CommandError


@contextmanager
def temporary_hostler(config: Path | None, sources: Sequence[str] = ()) -> Iterator[str]:
    """Runs `hostler serve` on a free port, and yields its URL."""
    command = [sys.executable, "-P", "-m", "hostler", "serve", "--listen", "127.0.0.1:0"]
    if config:
        command += ["--config", str(config)]
    command += ["--", *sources]
    # SIGTERM now raises KeyboardInterrupt, so that it stops the temporary Hostler too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            assert process.stdout is not None
            url = re.search(r"http://\S+(?=/v1)", process.stdout.readline())
            if url is None:
                process.wait()
                log.seek(0)
                raise CommandError(log.read().strip().removeprefix("hostler: "))
            yield url[0]
        finally:
            process.terminate()


def sources_among(names: Sequence[str]) -> list[str]:
    """Lists the names that are a model's file or folder, which a running Hostler can't be asked to serve."""
    return [name for name in names if name.endswith(".gguf") or _is_model_folder(name)]


def _is_model_folder(name: str) -> bool:
    if not name:
        return False
    has_config = os.path.isfile(f"{name}/config.json")  # noqa: PTH113 - Path.is_file can raise
    return has_config or name.startswith(("/", "./", "../"))
