"""A Hostler that runs only for the length of a command, and what decides whether one is needed."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from . import CommandError
from .remote import Remote


@contextmanager
def running_or_temporary(arguments: Namespace, names: Sequence[str]) -> Iterator[Remote]:
    """Yields the endpoint at which to ask for some models.

    Without `--url` that is the running Hostler, so that no model is in memory twice. If none is running, or if a
    model is given as a file, a temporary Hostler is started.
    """
    remote = Remote(arguments)
    sources = sources_among(names)
    if arguments.url or (not sources and _is_running(remote)):
        yield remote
        return
    with temporary_hostler(arguments.config, sources) as url:
        remote.url = url
        yield remote


def _is_running(remote: Remote) -> bool:
    try:
        return bool(remote.call("GET", "/health"))
    except CommandError:
        return False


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
        # In a session of its own, it doesn't get a Ctrl-C that is meant to stop only one reply.
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, start_new_session=True) as process,
        _lifeline(process.pid) as lifeline,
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
            lifeline.kill()
            process.terminate()


def _lifeline(pid: int) -> subprocess.Popen[bytes]:
    """Starts a shell that stops a process when this one ends without doing so, as when its terminal is closed."""
    command = ["/bin/sh", "-c", 'read _; kill "$0"', str(pid)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def sources_among(names: Sequence[str]) -> list[str]:
    """Lists the names that are a model's file or folder, which a running Hostler can't be asked to serve."""
    return [name for name in names if name.endswith(".gguf") or _is_model_folder(name)]


def _is_model_folder(name: str) -> bool:
    if not name:
        return False
    has_config = os.path.isfile(f"{name}/config.json")  # noqa: PTH113 - Path.is_file can raise
    return has_config or name.startswith(("/", "./", "../"))
