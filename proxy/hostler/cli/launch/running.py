"""Runs an agent in the foreground, as if the shell had started it."""

import signal
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from .. import CommandError
from .setup import NO_KEY, Blank, Setup, Word

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
_KILLED = 128  # Shells add a signal's number to this, for the status of a program that the signal ended.


def run_agent(setup: Setup, shell_environment: Mapping[str, str], url: str, key: str) -> int:
    """Runs the agent to its end, and returns its exit status."""
    with tempfile.TemporaryDirectory(prefix="hostler-launch-") as folder:
        file = Path(folder, "setup.json")
        file.write_text(setup.file)
        blanks = {Blank.KEY: key or NO_KEY, Blank.FILE: str(file)}

        def filled(word: Word) -> str:
            return blanks[word] if isinstance(word, Blank) else word

        environment = {**shell_environment, **_proxy_exemption(shell_environment, url)}
        environment |= {name: filled(value) for name, value in setup.environment.items()}
        command = [filled(word) for group in setup.command for word in group]
        return _run_in_foreground(command, environment)


def _proxy_exemption(environment: Mapping[str, str], url: str) -> dict[str, str]:
    """Returns the variables that keep an agent's requests for Hostler away from a proxy, if one is set."""
    if not any(name.lower() in _PROXY_VARIABLES for name in environment):
        return {}
    exempt = environment.get("no_proxy") or environment.get("NO_PROXY")
    if exempt == "*":
        return {}
    hosts = ",".join(filter(None, [exempt, urlsplit(url).hostname]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _run_in_foreground(command: list[str], environment: Mapping[str, str]) -> int:
    # The terminal sends these to the agent too, which decides what they mean. An ignored signal would be inherited.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, lambda number, frame: None)
    try:
        process = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise CommandError(f"Can't run {command[0]}: {error.strerror}. Install it again.") from None
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: process.send_signal(number))
    status = process.wait()
    return status if status >= 0 else _KILLED - status
