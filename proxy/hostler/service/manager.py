"""The interface that launchd and systemd are both used through."""

import subprocess
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from ..config import ConfigError
from .launch import Launch


@dataclass(frozen=True)
class Manager(ABC):
    """A service manager, for either one user's Hostler service or the system-wide one."""

    system: bool  # The service is system-wide, so it starts at boot and not at login.
    home: Path  # the home folder of the user whom the service runs as

    @property
    @abstractmethod
    def file(self) -> Path:
        """The file that defines the service. The service is installed if it exists."""

    @property
    @abstractmethod
    def log(self) -> str:
        """Where a user finds the service's log: a path, or a command."""

    @abstractmethod
    def render(self, launch: Launch) -> str:
        """Returns the text of the service's file."""

    @abstractmethod
    def start(self) -> None:
        """Starts the service now and at each boot or login. If it is running, it is restarted."""

    @abstractmethod
    def restart(self) -> None:
        """Starts the service anew, and leaves it enabled or disabled as it was."""

    @abstractmethod
    def stop(self) -> None:
        """Stops the service, and unloads or disables it."""

    @abstractmethod
    def state(self) -> tuple[bool, str]:
        """Returns whether the service is running, and the manager's description of its state."""

    def required_files(self) -> list[Path]:
        """Returns the files that must exist, and belong to the service's user, before the service starts."""
        return []


def run(*command: str, may_fail: bool = False) -> str:
    """Runs a service manager's command, and returns its output. With `may_fail`, a failure returns no output."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError:
        message = f"{command[0]} was not found. Name this machine's manager with --manager, or use --print."
        raise ConfigError(message) from None
    if result.returncode == 0:
        return result.stdout
    if may_fail:
        return ""
    raise ConfigError(f"`{' '.join(command)}` failed: {result.stderr.strip() or result.returncode}")
