"""Starts a Hostler if none runs, and keeps it for as long as any launched agent uses it.

It listens at the config's address, so that a second agent shares its models and its memory budget. Every launch holds
a shared lock on one file for that address. A keeper beside the Hostler waits for the exclusive lock, and then stops
it. The kernel releases a lock however its holder ends, so no Hostler is left behind by a launch that was killed.
"""

import fcntl
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from zlib import crc32

from ...state import state_folder
from .. import CommandError, Unreachable
from ..remote import Remote

_POLL_SECONDS = 0.05
_START_SECONDS = 60


@contextmanager
def shared_hostler(remote: Remote, config: Path | None, may_start: bool) -> Iterator[bool]:
    """Makes sure that a Hostler answers inside its `with` block, and yields whether it had to start one."""
    lock_path = state_folder() / "launch" / f"{crc32(ascii(remote.url).encode()):08x}.lock"
    with _open_lock(lock_path) as lock:
        # This waits while a keeper is stopping its Hostler.
        fcntl.flock(lock, fcntl.LOCK_SH)
        must_start = may_start and not _answers(remote)
        if must_start:
            _start(remote, config, lock_path)
        yield must_start


def _open_lock(path: Path) -> IO[str]:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return path.open("a")
    except OSError as error:
        fix = "Set XDG_STATE_HOME to a folder that you can write to."
        raise CommandError(f"Can't write to {path.parent}: {error.strerror}. {fix}") from None


def _answers(remote: Remote) -> bool:
    try:
        remote.call("GET", "/health")
    except Unreachable:
        return False
    return True


def _start(remote: Remote, config: Path | None, lock_path: Path) -> None:
    if remote.url.endswith(":0"):
        raise CommandError("The config's `listen` has port 0, so its address isn't known. Set a port, or give --url.")
    log_path = lock_path.with_suffix(".log")
    serve = [sys.executable, "-P", "-m", "hostler", "serve", "--log-file", str(log_path)]
    if config:
        serve += ["--config", str(config)]
    command = [sys.executable, "-I", str(Path(__file__).with_name("keeper.py")), str(lock_path), *serve]
    log_path.unlink(missing_ok=True)
    with log_path.open("a") as log:
        # In a session of its own, it gets neither the agent's Ctrl-C nor the hang-up of this terminal.
        keeper = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        has_ended = keeper.poll() is not None
        # It may have ended because another launch's Hostler took the port first, and that one serves as well.
        if _answers(remote):
            return
        if has_ended:
            reason = log_path.read_text(errors="replace").strip().removeprefix("hostler: ")
            raise CommandError(f"No Hostler is running, and one can't be started. {reason}")
        time.sleep(_POLL_SECONDS)
    raise CommandError(f"The Hostler that was started doesn't answer at {remote.url}. Its log is {log_path}.")
