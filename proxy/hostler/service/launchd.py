"""Hostler as a launchd job, on macOS."""

import os
import plistlib
import re
import time
from pathlib import Path

from ..config import ConfigError
from .launch import Launch
from .manager import Manager, run

_LABEL = "local.hostler"
_STOP_TIMEOUT_SECONDS = 120

# The job's own facts in the output of `launchctl print`. Lines that are indented further describe other things.
_FACT = re.compile(r"^\t(state|pid|last exit code) = (.+)$", re.MULTILINE)


class Launchd(Manager):
    """Writes the job's property list, and controls the job with `launchctl`."""

    @property
    def file(self) -> Path:
        folder = Path("/Library/LaunchDaemons") if self.system else self.home / "Library/LaunchAgents"
        return folder / f"{_LABEL}.plist"

    @property
    def log(self) -> str:
        return str(self._log_file)

    def required_files(self) -> list[Path]:
        return [self._log_file]

    def render(self, launch: Launch) -> str:
        job = {
            "Label": _LABEL,
            # launchd rotates no logs, so Hostler is told which file to rotate.
            "ProgramArguments": [*launch.command, "--log-file", self.log],
            "EnvironmentVariables": dict(launch.environment),
            "RunAtLoad": True,
            "KeepAlive": True,
            # launchd throttles any other type of process to a fraction of its speed.
            "ProcessType": "Interactive",
            "ExitTimeOut": launch.stop_seconds,
            "StandardOutPath": self.log,
            "StandardErrorPath": self.log,
        }
        if launch.user:
            job["UserName"] = launch.user
        return plistlib.dumps(job, sort_keys=False).decode()

    def start(self) -> None:
        self.stop()
        run("launchctl", "enable", self._target)
        run("launchctl", "bootstrap", self._domain, str(self.file))

    def restart(self) -> None:
        self.stop()
        try:
            run("launchctl", "bootstrap", self._domain, str(self.file))
        except ConfigError as error:
            raise ConfigError(f"{error} If the job is disabled, `hostler service install` enables it.") from None

    def stop(self) -> None:
        """Unloads the job, and waits until it has gone.

        `bootout` returns while Hostler is still draining, and the job can't be loaded again until that has ended.
        launchd kills a job that outlasts its ExitTimeOut.
        """
        if self._describe():
            run("launchctl", "bootout", self._target, may_fail=True)
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        while self._describe():
            if time.monotonic() > deadline:
                raise ConfigError(f"launchd still has {_LABEL}. See `launchctl print {self._target}`.")
            time.sleep(0.2)

    def state(self) -> tuple[bool, str]:
        facts = dict(_FACT.findall(self._describe()))
        if not facts:
            return False, "not loaded"
        parts = [value if name == "state" else f"{name} {value}" for name, value in facts.items()]
        return facts.get("state") == "running", ", ".join(parts)

    @property
    def _log_file(self) -> Path:
        return self.home / "Library/Logs/hostler.log"

    @property
    def _domain(self) -> str:
        return "system" if self.system else f"gui/{os.getuid()}"

    @property
    def _target(self) -> str:
        """The job's name in `launchctl`'s commands."""
        return f"{self._domain}/{_LABEL}"

    def _describe(self) -> str:
        """Returns launchd's description of the job, which is empty if the job is not loaded."""
        return run("launchctl", "print", self._target, may_fail=True)
